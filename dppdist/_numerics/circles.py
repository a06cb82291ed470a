"""e_k of B Bᵀ + diag(D) in time and memory linear in N.

    P(z) = Σ_k e_k z^k = Π_i (1 + z D_i) · det(I + z Bᵀ (I + z D)⁻¹ B).

On the circle |z| = R, the Fourier coefficients of P(z) / P(R) are the size law of the DPP with
kernel R L. They give e_k to full precision for the k that are likely under that law, so a few
circles cover all the sizes.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from .batching import bounded_map
from .derivatives import attach
from .determinants import sweep
from .polynomials import Polynomials
from .rank import EPS

_LIKELY = 1e-5


def _log_generating(factor: Array, diagonal: Array, z: Array) -> tuple[Array, Array]:
    """log P(z) and its rounding error, for one real or complex z."""
    weights = z / (1 + z * diagonal)
    dual = jnp.eye(factor.shape[1]) + factor.T @ (weights.real[:, None] * factor)
    if jnp.iscomplexobj(z):
        dual = dual + 1j * (factor.T @ (weights.imag[:, None] * factor))
    scale = lax.stop_gradient(jnp.abs(jnp.diagonal(dual)) ** -0.5)
    pivots = sweep((dual * scale[:, None] * scale)[..., None])[0][:, 0]
    value = jnp.log1p(z * diagonal).sum() + jnp.log(pivots / scale**2).sum()
    return value, EPS * (8 + jnp.abs(value) + 4 * jnp.abs(1 / pivots).sum())


def _log_radius(factor: Array, diagonal: Array, mean_size: Array) -> Array:
    """Bisect for the log R at which the DPP with kernel R L has the given mean size."""
    entries = jnp.concatenate([diagonal, jnp.sum(factor**2, axis=1)])
    smallest = jnp.min(entries, where=entries > 0, initial=jnp.inf)
    smallest = jnp.where(jnp.isfinite(smallest), smallest, 1.0)

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        _, size = jax.jvp(
            lambda t: _log_generating(factor, diagonal, jnp.exp(t))[0], (middle,), (1.0,)
        )
        low = size < mean_size
        return jnp.where(low, middle, bounds[0]), jnp.where(low, bounds[1], middle)

    bounds = (-jnp.log(entries.sum() + smallest) - 3, 30 - jnp.log(smallest))
    precision = 0.25 / jnp.sqrt(mean_size + 1)
    return lax.while_loop(
        lambda b: jnp.isfinite(b[1] - b[0]) & (b[1] - b[0] > precision), halve, bounds
    )[0]


def polynomials_on_circles(
    factor: Array, diagonal: Array, min_size: int, max_size: int
) -> Polynomials:
    """e_k for k from ``min_size`` to ``max_size``. The entries of smaller sizes are zero."""
    half = math.ceil(min(13 * math.sqrt(max_size) + 20, len(factor) + 1) / 2)
    # Half a step off the axes: the nodes then avoid the roots of P, and pair up as conjugates.
    angles = jnp.pi * (jnp.arange(half) + 0.5) / half
    sizes = jnp.arange(max_size + 1)
    bare = jnp.sum((diagonal == 0) & (factor != 0).any(1))
    rank = jnp.sum(diagonal != 0) + jnp.minimum(bare, factor.shape[1])

    def circle(size: Array, table: Polynomials, done: Array) -> tuple[Polynomials, Array]:
        constants = lax.stop_gradient((factor, diagonal))
        target = jnp.maximum(jnp.minimum(size, rank) - 0.25, 0.25)
        log_radius = checkpoint_name(_log_radius(*constants, target), "radius")
        log_total, error = _log_generating(*constants, jnp.exp(log_radius))
        logs = bounded_map(
            lambda z: _log_generating(factor, diagonal, z)[0],
            jnp.exp(log_radius + 1j * angles),
            cost=2 * factor.size + factor.shape[1] ** 3,
        )
        law = jnp.exp(logs - log_total - 1j * sizes[:, None] * angles).real.mean(1)
        seen = jnp.where((law <= error) | (sizes > rank), 0.0, lax.stop_gradient(law))
        near = (seen > _LIKELY) & (sizes < size + half) | (size >= rank)
        taken = ~done & ((sizes == size) | (sizes > size) & near)
        found = Polynomials(
            attach(seen, jnp.where(sizes <= rank + 2, law, 0.0)) / (seen + error),
            log_total - sizes * log_radius + jnp.log(seen + error),
            jnp.where(sizes > rank, 0.0, error / (seen + error)),
        )
        return jax.tree.map(lambda new, old: jnp.where(taken, new, old), found, table), done | taken

    def step(state: tuple[Polynomials, Array], size: Array) -> tuple[tuple, None]:
        return lax.cond(state[1][size], lambda _, *state: state, circle, size, *state), None

    policy = jax.checkpoint_policies.save_only_these_names("radius")
    start = Polynomials(*jnp.zeros((3, max_size + 1))), sizes < min_size
    return lax.scan(jax.checkpoint(step, policy=policy), start, sizes[min_size:])[0][0]
