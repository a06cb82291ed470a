"""Elementary symmetric polynomials e_k of non-negative numbers, without overflow.

The recurrence e_k ← e_k + λ e_(k-1) is carried by the ratios r_k = e_k / e_(k-1), which stay
within the range of the numbers themselves. Nothing is subtracted.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .batching import WORKSPACE
from .wide import Wide


class Polynomials(NamedTuple):
    """e_0 ... e_K, each with an error of about doubt · exp(log_scale)."""

    mantissa: Array
    log_scale: Array
    doubt: Array

    @property
    def wide(self) -> Wide:
        return Wide(self.mantissa, self.log_scale)


def _after_one(x: Array) -> Array:
    return jnp.concatenate([jnp.ones(1), x[:-1]])


def _join(ratios: Array, value: Array) -> tuple[Array, Array]:
    """The ratios r_1 ... r_K once ``value`` has joined, and 1 / (r_k + value) from before."""
    total = ratios + value
    reciprocal = 1 / jnp.where(total > 0, total, 1.0)
    return total * _after_one(ratios * reciprocal), reciprocal


def log_prefix_table(values: Array, max_size: int) -> Array:
    """The (n + 1, max_size + 1) table of log e_k(values[:m]); -inf where e_k is zero."""

    def step(ratios: Array, value: Array) -> tuple[Array, Array]:
        ratios, _ = _join(ratios, value)
        return ratios, ratios

    start = jnp.zeros(max(max_size, 1))
    ratios = jnp.concatenate([start[None], lax.scan(step, start, values)[1]])
    return jnp.pad(jnp.cumsum(jnp.log(ratios[:, :max_size]), axis=1), ((0, 0), (1, 0)))


def elementary_symmetric(values: Array, noise: Array, max_size: int) -> Polynomials:
    """e_k(values) for k up to ``max_size`` <= n, where each value may be off by its ``noise``.

    The scale is e_k of the upper bounds. The mantissa follows the plain recurrence, which is
    multilinear, so its derivatives of every order are free of cancellation, at zeros too.
    """
    if max_size == 0:
        return Polynomials(1 + jnp.zeros(1) * values.sum(), jnp.zeros(1), jnp.zeros(1))
    upper = lax.stop_gradient(values + noise)
    possible = jnp.arange(max_size + 1) <= jnp.sum(upper > 0)
    unit = jnp.where(upper.max() > 0, upper.max(), 1.0)
    values, upper = values / unit, upper / unit
    upper = jnp.where(upper > 0, upper, 1e-20 * jnp.min(upper, where=upper > 0, initial=1.0))

    def step(
        state: tuple[Array, Array], x: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], None]:
        ratios, mantissa = state
        joined, reciprocal = _join(ratios, x[1])
        return (joined, (ratios * mantissa + x[0] * _after_one(mantissa)) * reciprocal), None

    state = (jnp.zeros(max_size), jnp.zeros(max_size))
    done = 0
    if len(values) * max_size > WORKSPACE // 4:
        # The gradient would store 3 n x K numbers. Recomputing in blocks stores about √n x K.
        side = math.isqrt(len(values))
        done = side * side
        blocks = (values[:done].reshape(side, side), upper[:done].reshape(side, side))
        state, _ = lax.scan(jax.checkpoint(lambda s, x: lax.scan(step, s, x)), state, blocks)
    (ratios, mantissa), _ = lax.scan(step, state, (values[done:], upper[done:]))

    mantissa = jnp.concatenate([jnp.ones(1), mantissa])
    log_scale = jnp.pad(jnp.cumsum(jnp.log(ratios) + jnp.log(unit)), (1, 0))
    doubt = jnp.where(possible, jnp.abs(1 - lax.stop_gradient(mantissa)), 0.0)
    return Polynomials(mantissa, log_scale, doubt)
