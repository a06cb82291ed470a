"""Elementary symmetric polynomials e_k of non-negative numbers, without overflow."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def _next_ratios(ratios: Array, value: Array) -> Array:
    """Update r_k = e_k / e_(k-1), for k = 1..K, when one more number joins.

    Ratios stay within the range of the numbers themselves, and nothing is subtracted.
    """
    total = ratios + value
    shrink = ratios[:-1] / jnp.where(total[:-1] > 0, total[:-1], 1.0)
    return total * jnp.concatenate([jnp.ones(1), shrink])


def log_prefix_table(values: Array, max_size: int) -> Array:
    """The (n + 1, max_size + 1) table of log e_k(values[:m]); -inf where e_k is zero."""

    def step(ratios: Array, value: Array) -> tuple[Array, Array]:
        ratios = _next_ratios(ratios, value)
        return ratios, ratios

    start = jnp.zeros(max(max_size, 1))
    ratios = jnp.concatenate([start[None], lax.scan(step, start, values)[1]])
    return jnp.pad(jnp.cumsum(jnp.log(ratios[:, :max_size]), axis=1), ((0, 0), (1, 0)))
