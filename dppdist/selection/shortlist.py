"""The same picks as greedy over all items, from a shortlist of those with the largest gains.

Gains only fall, so an old gain is an upper bound. While the shortlist's best beats every bound
outside it, that is the greedy pick. When it no longer does, a matrix product brings the gains
up to date, for many picks in one pass over the factor, and the shortlist is drawn up anew.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._numerics.tracing import round_up
from .greedy import Goal, Path, Search, Verdict, grow, start
from .pool import Pool, largest, tied_with

_PER_PASS = 32  # a matrix product with this many picks costs hardly more than one with 8
_LEAST_PER_PASS = 6  # fewer are faster one by one
_CHUNK = 1024
_FEW_ENTRIES = 1 << 18  # up to here, a search over all items is faster than several shortlists
_MAX_TRACE = 1e6  # products with the duals lose digits as the set nears the kernel's rank


class _Round(NamedTuple):
    search: Search  # on the last shortlist
    bounds: Array  # on the residual of all items
    residual: Array  # of all items, after `counted` picks
    counted: Array


def length_for(pool: Pool, picks: int, window: int | None) -> int | None:
    """The length of the shortlist, or None if the pool is too small to gain from one."""
    length = max(4 * (window or picks), int(5 * len(pool) ** 0.5), 32)
    if window or pool.factor is None:  # then it cannot be renewed
        length = max(length, 3 * picks // 2 + len(pool) // 6)
    length = round_up(length, 4)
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


def _explained(factor: Array, directions: Array, first: Array, end: Array) -> Array:
    """Each row's squared length along directions[first:end]. Later directions are zero."""
    padded = jnp.pad(directions, ((0, _PER_PASS), (0, 0)))

    def by_one(index: Array, total: Array) -> Array:
        return total + (factor @ directions[index]) ** 2

    def by_many(index: Array, total: Array) -> Array:
        some = lax.dynamic_slice_in_dim(padded, first + index * _PER_PASS, _PER_PASS)
        return total + jnp.sum((factor @ some.T) ** 2, axis=1)

    passes = (end - first + _PER_PASS - _LEAST_PER_PASS) // _PER_PASS
    total = lax.fori_loop(0, passes, by_many, jnp.zeros(len(factor)))
    return lax.fori_loop(first + passes * _PER_PASS, end, by_one, total)


def _tightened(pool: Pool, factor: Array, directions: Array, state: _Round) -> _Round:
    """With exact bounds on all items that could be among the best of the next shortlist."""
    search, count = state.search, state.search.path.taken
    level = jnp.mean(search.weights * search.basis.residual)
    stale = pool.weights * state.bounds >= level

    def update_all() -> _Round:
        residual = state.residual - _explained(factor, directions, state.counted, count)
        return _Round(search, residual, residual, count)

    def update_stale() -> _Round:
        places = jnp.flatnonzero(stale, size=len(pool) // 2 + _CHUNK, fill_value=len(pool))

        def update(index: Array, bounds: Array) -> Array:
            some = lax.dynamic_slice_in_dim(places, index * _CHUNK, _CHUNK)
            exact = pool.diagonal[some] - _explained(factor[some], directions, jnp.int64(0), count)
            return bounds.at[some].set(exact, mode="drop")

        chunks = -(-stale.sum() // _CHUNK)
        return state._replace(bounds=lax.fori_loop(0, chunks, update, state.bounds))

    def passes(picks: Array) -> Array:
        return jnp.minimum(picks / _LEAST_PER_PASS, 1 + picks // _PER_PASS)

    # The stale items must be gathered, and start from the first pick.
    cheaper = stale.mean() * (1 + passes(count)) < passes(count - state.counted)
    return lax.cond(cheaper & (stale.mean() < 0.5), update_stale, update_all)


def _refreshed(pool: Pool, factor: Array, goal: Goal, state: _Round) -> _Round:
    """Tighten the bounds, draw up a new shortlist, and pick from it."""
    basis, path, _, last = state.search
    directions = _directions(pool, factor, state.search)
    state = _tightened(pool, factor, directions, state)
    bounds = state.bounds.at[path.items].set(0.0, mode="drop", wrap_negative_indices=False)
    places, outside = _best_places(pool.weights * bounds, None, len(basis.residual))
    short, rows = pool.take(places), directions @ factor[places].T
    residual = jnp.where(bounds[places] > 0, short.diagonal - jnp.sum(rows**2, axis=0), 0.0)
    basis = basis._replace(rows=rows, residual=jnp.maximum(residual, 0.0))
    search = grow(short, goal, outside, Search(basis, path, short.weights, last))
    return state._replace(search=search)


def _renewed(pool: Pool, goal: Goal, search: Search) -> Search:
    """Go on from new shortlists, where that is faster than a search over all items."""
    factor = pool.factor
    if factor is None or factor.size + len(search.basis.rows) * len(pool) <= _FEW_ENTRIES:
        return search

    def is_dry(state: _Round) -> Array:
        return (state.search.path.verdict == Verdict.DRY) & (state.search.basis.trace < _MAX_TRACE)

    state = _Round(search, pool.diagonal, pool.diagonal, jnp.int64(0))
    return lax.while_loop(is_dry, functools.partial(_refreshed, pool, factor, goal), state).search


def from_shortlists(
    pool: Pool, goal: Goal, picks: int, window: int | None, length: int
) -> tuple[Path, Array, Array]:
    """Up to so many ``picks``, the last trace, and whether they are the answer.

    They are not if they near the kernel's rank, or if the last shortlist ran dry. In a window a
    gain can rise again, so its only bound is its first value.
    """
    places, outside = _best_places(pool.weights * pool.diagonal, goal.given, length)
    short = pool.take(places)
    search = grow(short, goal, outside, start(short, goal, window or picks, picks), bool(window))
    basis, path, _, _ = search if window else _renewed(pool, goal, search)
    return path, basis.trace, (path.verdict <= Verdict.FULL) & (basis.trace < _MAX_TRACE)
