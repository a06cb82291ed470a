"""Local search: change one item at a time for as long as that raises π(|S|) det L_S."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._numerics.rank import rounding
from .basis import Basis, Candidate, is_regular, joined, own_direction, vacated
from .greedy import Goal, Path, Verdict
from .pool import Pool, largest, tied_with

_LEAST_RISE = 1e-10  # in the log-probability
_MAX_SWEEPS = 1000  # every change is a rise, so only rounding could bring a search here


class _State(NamedTuple):
    basis: Basis
    items: Array  # by slot; -1 in an empty one
    visits: Array
    idle: Array  # the visits since the last change


def _best_for(pool: Pool, goal: Goal, state: _State, slot: Array) -> tuple[Array, Array]:
    """The best content of a slot, which may be -1, and whether it beats the present one."""
    basis, items, item = state.basis, state.items, state.items[slot]
    residual = basis.residual + (own_direction(basis, slot) @ basis.rows) ** 2
    gains = pool.weights * residual
    free = gains.at[items].set(0.0, mode="drop", wrap_negative_indices=False)
    rival, others = pool.first(free >= tied_with(largest(free))), basis.size - (item >= 0)
    empty, filled = goal.log_weight(others), goal.log_weight(others + 1)
    present = jnp.where(item >= 0, filled + jnp.log(gains[item]), empty)
    changed = filled + jnp.log(free[rival])
    rise = _LEAST_RISE + 4 * rounding(0.0) * basis.trace
    return jnp.where(changed > empty, rival, -1), jnp.maximum(changed, empty) > present + rise


def _changed(pool: Pool, state: _State, slot: Array, item: Array) -> _State:
    """With ``item``, or nothing, in a slot, unless the rank rule forbids it."""
    basis = vacated(state.basis, slot, state.items[slot] >= 0)
    allowed = (item < 0) | is_regular(pool, Candidate.at(pool, basis, item).trace, basis.size + 1)
    item = jnp.where(allowed, item, state.items[slot])
    new = Candidate.at(pool, basis, item)
    basis = lax.cond(
        item >= 0, lambda: joined(pool, basis, new, slot, in_order=False), lambda: basis
    )
    return _State(basis, state.items.at[slot].set(item), state.visits, state.idle * ~allowed)


def refined(pool: Pool, goal: Goal, path: Path) -> Path:
    """A path's best prefix, changed until no swap, addition or removal of one item improves it.

    A new item takes the place of the one that it replaces. Given items stay.
    """
    width = len(path.items)

    def fill(slot: Array, basis: Basis) -> Basis:
        return joined(pool, basis, Candidate.at(pool, basis, path.items[slot]), slot, in_order=True)

    def visit(state: _State) -> _State:
        slot = state.visits % width
        state = state._replace(visits=state.visits + 1, idle=state.idle + 1)
        # All empty slots are alike.
        needed = (state.items[slot] >= 0) | (slot == jnp.argmin(state.items))
        item, better = lax.cond(
            needed & (goal.forced(slot) == -1),
            lambda: _best_for(pool, goal, state, slot),
            lambda: (jnp.int64(-1), jnp.bool_(False)),
        )
        return lax.cond(better, lambda: _changed(pool, state, slot, item), lambda: state)

    basis = lax.fori_loop(0, path.size, fill, Basis.empty(pool, width))
    items = jnp.where(jnp.arange(width) < path.size, path.items, -1).astype(int)
    state = lax.while_loop(
        lambda state: (state.idle < width) & (state.visits < _MAX_SWEEPS * width),
        visit,
        _State(basis, items, jnp.int64(0), jnp.int64(0)),
    )
    size = state.basis.size
    cramped = (size == width) & (goal.log_weight(size + 1) > -jnp.inf)
    verdict = jnp.where(cramped, Verdict.FULL, Verdict.DONE)
    verdict = jnp.where(state.basis.valid, verdict, Verdict.INVALID).astype(int)
    items = state.items[jnp.argsort(state.items < 0, stable=True)].astype(jnp.int32)
    return path._replace(items=items, size=size, verdict=verdict)
