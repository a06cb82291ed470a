"""The rank that a block has by its exact structure, as opposed to its numerical rank.

A smooth kernel's pivots fade gradually into rounding, at a point that moves with its parameters.
Duplicates and low-rank factors make them drop at once. So an item counts as dependent only if
nothing is left of it while the pivots are still far above rounding.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._numerics.batching import map_chunks
from .._numerics.pivoting import Pivoted, pivoted_cholesky
from .._numerics.rank import singular_below
from .._numerics.tracing import compiled
from ..kernels import checks
from .model import Model, previous

_MARGIN = 8  # for the growth of rounding over many pivots


def _unit(block: Array) -> Array:
    diagonal = jnp.diagonal(block)
    scale = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0.0)
    return block * scale[:, None] * scale


def _pivots(unit: Array, eps: float, floor: float, enough: ArrayLike) -> tuple[Array, Array]:
    """The pivots above ``floor``, up to ``enough`` of them, and the items that are still free."""

    def proceed(state: Pivoted) -> Array:
        return (state.rank < enough) & (state.residual.max() > floor)

    state = pivoted_cholesky(
        lambda j: unit[j], jnp.diagonal(unit), len(unit), _MARGIN * eps, proceed=proceed
    )
    return state.rank, jnp.sum(state.residual > 0)


def exact_rank(block: Array, eps: float, enough: ArrayLike) -> Array:
    """It may be overstated if it is above ``enough``."""
    taken, free = _pivots(_unit(lax.stop_gradient(block)), eps, eps**0.5, enough)
    return taken + free


def _is_deficient(block: Array, count: Array, eps: float) -> Array:
    """Whether the rank is below ``count`` beyond doubt. A smooth kernel must never seem so."""
    unit = _unit(block)
    taken, free = _pivots(unit, eps, eps ** (1 / 3), len(block))
    twins = jnp.triu(1 - unit**2 <= singular_below(eps, 2), 1).any()
    return (free == 0) & (taken < count) | twins | (jnp.sum(jnp.diagonal(block) > 0) < count)


@compiled
def faults(model: Model) -> tuple[Array, Array]:
    """For each member and segment, whether its block with the segment before is not a valid
    kernel, and whether it allows a dead end."""
    model = lax.stop_gradient(model)
    cells = jnp.arange(jnp.zeros(model.batch_shape).size)
    items = model.items(cells)
    earlier = previous(items, -1)
    most = min(kernel.max_rank for kernel in model.kernels)

    def inspect(rows: tuple[Array, Array]) -> tuple[Array, Array]:
        blocks, counts = model.blocks(*rows), jnp.sum(rows[1] >= 0, axis=1)
        invalid = deficient = jnp.zeros(len(counts), bool)
        if not all(kernel._trusted for kernel in model.kernels):
            checked = checks.as_semidefinite(blocks, "The kernel", model.eps)
            invalid = ~jnp.isfinite(checked).all((0, 2, 3))
        if model.exact:
            each = jax.vmap(lambda block, count: _is_deficient(block, count, model.eps))
            deficient = jax.vmap(each, (0, None))(blocks, counts).any(0) | (counts > most)
        return invalid, deficient

    found = jnp.zeros((2, *items.shape[:2]), bool)
    for group, width in zip(model.segments.groups, model.segments.widths, strict=True):
        pairs = jnp.concatenate([earlier[:, group, :width], items[:, group, :width]], axis=-1)
        rows = jnp.repeat(cells, len(group)), pairs.reshape(-1, 2 * width)
        flags = jnp.stack(map_chunks(inspect, rows, model.cost(2 * width)))
        found = found.at[:, :, group].set(flags.reshape(2, len(cells), len(group)))
    invalid, deficient = found.reshape(2, *model.batch_shape, len(model.segments))
    return invalid, deficient
