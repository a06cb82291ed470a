"""The same picks as greedy over all items, from a shortlist of those with the largest gains.

Gains only fall, so an old gain is an upper bound. While the shortlist's best beats every bound
outside it, that is the greedy pick. When it no longer does, a matrix product brings all gains up
to date, for many picks in one pass over the factor, and the shortlist is drawn up anew.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._numerics.tracing import round_up
from .greedy import Goal, Path, Search, Verdict, grow, start
from .pool import Pool, largest, tied_with

_PER_PASS = 32  # a matrix product with this many picks costs hardly more than one with 8
_LEAST_PER_PASS = 6  # fewer are faster one by one
_FEW_ENTRIES = 1 << 18  # up to here, a search over all items is faster than several shortlists
_MAX_TRACE = 1e6  # products with the duals lose digits as the set nears the kernel's rank


class _Round(NamedTuple):
    search: Search  # on the last shortlist
    residual: Array  # of all items, after `counted` picks
    counted: Array


def length_for(pool: Pool, width: int) -> int | None:
    """The length of the shortlist, or None if the pool is too small to gain from one."""
    length = round_up(max(4 * width, int(5 * len(pool) ** 0.5), 32), 4)
    return length if 3 * length <= len(pool) and pool.trusted else None


def _best_places(gains: Array, given: Array | None, length: int) -> tuple[Array, Array]:
    """The given items and the best of the rest, and the largest gain that is left out."""
    # top_k is fast only in single precision. These keys stay distinct next to the largest gain.
    keys = jnp.where(gains > 0, jnp.minimum(1 - tied_with(largest(gains)) / gains, 0.0), -jnp.inf)
    if given is not None:
        keys = keys.at[given].set(1.0, mode="drop", wrap_negative_indices=False)
    places = lax.top_k(keys.astype(jnp.float32), length)[1]
    return places, largest(gains.at[places].set(0.0, mode="promise_in_bounds"))


def _directions(pool: Pool, factor: Array, search: Search) -> Array:
    """The matrix that takes an item's row of the factor to its coordinates, if it is no pick."""
    items = search.path.items
    scales = jnp.where(items >= 0, lax.rsqrt(pool.diagonal[items]), 0.0)
    return search.basis.duals @ (scales[:, None] * factor[items])


def _reduced(residual: Array, factor: Array, directions: Array, first: Array, end: Array) -> Array:
    """The residual of all items, less what directions[first:end] explain. Later ones are zero."""

    def by_one(index: Array, residual: Array) -> Array:
        return residual - (factor @ directions[index]) ** 2

    def by_many(index: Array, residual: Array) -> Array:
        padded = jnp.pad(directions, ((0, _PER_PASS), (0, 0)))
        some = lax.dynamic_slice_in_dim(padded, first + index * _PER_PASS, _PER_PASS)
        return residual - jnp.sum((factor @ some.T) ** 2, axis=1)

    passes = (end - first + _PER_PASS - _LEAST_PER_PASS) // _PER_PASS
    residual = lax.fori_loop(0, passes, by_many, residual)
    return jnp.maximum(lax.fori_loop(first + passes * _PER_PASS, end, by_one, residual), 0.0)


def _refreshed(pool: Pool, goal: Goal, state: _Round) -> _Round:
    """Bring all gains up to date, draw up a new shortlist, and pick from it."""
    basis, path, _, last = state.search
    factor = pool.factor
    assert factor is not None
    directions = _directions(pool, factor, state.search)
    residual = _reduced(state.residual, factor, directions, state.counted, path.count)
    residual = residual.at[path.items].set(0.0, mode="drop", wrap_negative_indices=False)
    places, outside = _best_places(pool.weights * residual, None, len(basis.residual))
    short = pool.take(places)
    basis = basis._replace(rows=directions @ factor[places].T, residual=residual[places])
    search = grow(short, goal, outside, Search(basis, path, short.weights, last))
    return _Round(search, residual, path.count)


def from_shortlists(pool: Pool, goal: Goal, width: int, length: int) -> tuple[Path, Array, Array]:
    """Up to ``width`` picks, the last trace, and whether those are the answer.

    They are not if they near the kernel's rank, or if the shortlist runs dry and there is no large
    factor from which to renew it.
    """

    def is_dry(state: _Round) -> Array:
        return (state.search.path.verdict == Verdict.DRY) & (state.search.basis.trace < _MAX_TRACE)

    places, outside = _best_places(pool.weights * pool.diagonal, goal.given, length)
    short = pool.take(places)
    search = grow(short, goal, outside, start(short, goal, width, width))
    if pool.factor is not None and pool.factor.size + width * len(pool) > _FEW_ENTRIES:
        state = _Round(search, pool.diagonal, jnp.int64(0))
        search = lax.while_loop(is_dry, lambda state: _refreshed(pool, goal, state), state).search
    path, trace = search.path, search.basis.trace
    return path, trace, (path.verdict <= Verdict.FULL) & (trace < _MAX_TRACE)
