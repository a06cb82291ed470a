"""The same picks as greedy over all items, from a shortlist of those with the largest gains.

Gains only fall, so an old gain is an upper bound. While the shortlist's best beats every bound
outside it, that is the greedy pick. When it no longer does, a matrix product brings all gains up
to date, for many picks in one pass over the factor, and the shortlist is drawn up anew.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._numerics.tracing import round_up
from .basis import Basis
from .greedy import Goal, Path, Search, Verdict, grow, start
from .pool import Pool, tied_with

_PICKS_PER_PASS = 8
_MAX_TRACE = 1e6  # products with the duals lose digits as the set nears the kernel's rank


class _Round(NamedTuple):
    search: Search  # on the last shortlist
    residual: Array  # of all items, after `counted` picks
    counted: Array


def length_for(pool: Pool, width: int) -> int | None:
    """The length of the shortlist, or None if the pool is too small to gain from one."""
    length = round_up(max(4 * width, int(3 * len(pool) ** 0.5), 32), 2)
    return length if 3 * length <= len(pool) and pool.trusted else None


def _best_places(gains: Array, goal: Goal, length: int) -> tuple[Array, Array]:
    """The given items and the best of the rest, and the largest gain that is left out."""
    # top_k is fast only in single precision. These keys stay distinct next to the largest gain.
    keys = jnp.where(gains > 0, jnp.minimum(1 - tied_with(gains.max()) / gains, 0.0), -jnp.inf)
    if goal.given is not None:
        keys = keys.at[goal.given].set(1.0, mode="drop", wrap_negative_indices=False)
    places = lax.top_k(keys.astype(jnp.float32), length)[1]
    return places, gains.at[places].set(0.0, mode="promise_in_bounds").max()


def _directions(pool: Pool, search: Search) -> Array:
    """The matrix that takes an item's row of the factor to its coordinates, if it is no pick."""
    assert pool.factor is not None
    items = search.path.items
    scales = jnp.where(items >= 0, lax.rsqrt(pool.diagonal[items]), 0.0)
    return search.basis.duals @ (scales[:, None] * pool.factor[items])


def _updated(pool: Pool, directions: Array, state: _Round) -> Array:
    """The residual of all items, with the picks since the last update."""
    padded = jnp.pad(directions, ((0, _PICKS_PER_PASS), (0, 0)))
    path = state.search.path

    def one_pass(index: Array, residual: Array) -> Array:
        first = state.counted + index * _PICKS_PER_PASS
        some = lax.dynamic_slice_in_dim(padded, first, _PICKS_PER_PASS)
        return residual - jnp.sum(jnp.inner(some, pool.factor) ** 2, axis=0)

    passes = -((state.counted - path.count) // _PICKS_PER_PASS)
    residual = jnp.maximum(lax.fori_loop(0, passes, one_pass, state.residual), 0.0)
    return residual.at[path.items].set(0.0, mode="drop", wrap_negative_indices=False)


def _round(pool: Pool, goal: Goal, state: _Round, length: int) -> _Round:
    basis, path, _, place = state.search
    residual, rows = state.residual, basis.rows
    if pool.factor is not None:
        directions = _directions(pool, state.search)
        residual = _updated(pool, directions, state)
    places, outside = _best_places(pool.weights * residual, goal, length)
    short = pool.take(places)
    if short.factor is not None:
        rows = jnp.inner(directions, short.factor)
    basis = basis._replace(rows=rows, residual=residual[places])
    search = grow(short, goal, outside, Search(basis, path, short.weights, place))
    return _Round(search, residual, path.count)


def from_shortlists(pool: Pool, goal: Goal, width: int, length: int) -> tuple[Path, Array, Array]:
    """Up to ``width`` picks, the last trace, and whether those are the answer.

    They are not near the kernel's rank, or if a shortlist runs dry and there is no factor.
    """

    def unfinished(state: _Round) -> Array:
        going = jnp.array([Verdict.GO, Verdict.DRY] if pool.kernel is None else [Verdict.GO])
        return (state.search.path.verdict == going).any() & (state.search.basis.trace < _MAX_TRACE)

    search = start(pool.take(jnp.arange(length)), goal, width, width)
    search = search._replace(basis=search.basis._replace(valid=Basis.empty(pool, 0).valid))
    state = _Round(search, pool.diagonal, jnp.int64(0))
    state = lax.while_loop(unfinished, lambda state: _round(pool, goal, state, length), state)
    path, trace = state.search.path, state.search.basis.trace
    return path, trace, (path.verdict <= Verdict.FULL) & (trace < _MAX_TRACE)
