"""Greedy maximization of π(|S|) det L_S (Chen, Zhang and Zhou, 2018).

Each step picks the item with the largest gain, det L_(S + i) / det L_S. The answer is the prefix
of the picks with the largest π(|S|) det L_S.
"""

import functools
from enum import IntEnum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._numerics.native import as_one_kernel
from .basis import MARGIN, Basis, Candidate, is_regular, joined, screened, vacated
from .pool import LIBRARY_SUM, Pool, largest, tied_with


class Verdict(IntEnum):
    DONE = 0
    FULL = 1  # a longer prefix could win, and there is no room for it
    SHORT = 2  # no prefix has a size with any weight
    GIVEN = 3  # the given items cannot occur together
    INVALID = 4  # the entries are not those of a kernel
    # The rest occur only during a search.
    GO = 5
    BLOCKED = 6  # the rank rule forbids the best item
    DRY = 7  # the best item may be outside the pool


class Goal(NamedTuple):
    log_weights: Array  # log π(0), ..., log π(K)
    given: Array | None  # the first picks, then at least one -1

    def forced(self, count: Array | int) -> Array:
        """The item that must follow ``count`` picks, or -1."""
        if self.given is None:
            return jnp.int64(-1)
        return self.given[jnp.minimum(count, len(self.given) - 1)].astype(int)

    def log_weight(self, size: Array) -> Array:
        last = len(self.log_weights) - 1
        return jnp.where(size <= last, self.log_weights[jnp.minimum(size, last)], -jnp.inf)


class Path(NamedTuple):
    items: Array  # the picks in order, then -1
    taken: Array  # the number of picks
    log_det: Array
    size: Array  # of the best prefix so far
    score: Array  # its log π(|S|) det L_S
    verdict: Array

    @staticmethod
    def empty(goal: Goal, length: int) -> "Path":
        zero, score = jnp.int64(0), jnp.where(goal.forced(0) == -1, goal.log_weights[0], -jnp.inf)
        items = jnp.full(length, -1, jnp.int32)
        return Path(items, zero, jnp.float64(0), zero, score, jnp.int64(Verdict.GO))

    def extended(self, goal: Goal, item: Array, gain: Array) -> "Path":
        items = lax.dynamic_update_index_in_dim(self.items, item.astype(jnp.int32), self.taken, 0)
        count, log_det = self.taken + 1, self.log_det + jnp.log(gain)
        score = goal.log_weight(count) + log_det
        better = (score > self.score) & (goal.forced(count) == -1)
        size, score = jnp.where(better, count, self.size), jnp.where(better, score, self.score)
        return Path(items, count, log_det, size, score, self.verdict)

    def could_improve(self, goal: Goal, gain: Array) -> Array:
        """Whether a longer prefix would win if every further pick gained as much as this."""
        steps = jnp.arange(len(goal.log_weights), dtype=float) - self.taken
        bounds = goal.log_weights + self.log_det + steps * jnp.log(gain)
        return ((steps > 0) & (bounds > self.score)).any()


class Search(NamedTuple):
    basis: Basis
    path: Path
    weights: Array  # the pool's, with zeros for the picks that have left a window
    next: Candidate


def _proposed(pool: Pool, goal: Goal, outside: Array, search: Search) -> Search:
    """With the next pick, and a verdict on it. No item outside the pool gains above ``outside``."""
    basis, path, weights, _ = search
    gains, given = weights * basis.residual, goal.forced(path.taken)
    forced, top = given != -1, largest(gains)
    wanted = jnp.where(forced, pool.items == given, gains >= tied_with(top))
    place = pool.first(wanted)
    candidate = Candidate.at(pool, basis, place)
    regular = is_regular(pool, candidate.trace, basis.size + 1, jnp.where(forced, 1.0, MARGIN))
    regular &= gains[place] > 0
    ended = jnp.where(path.score > -jnp.inf, Verdict.DONE, Verdict.SHORT)
    cases: list[tuple[Array, Array | Verdict]] = [
        (~basis.valid, Verdict.INVALID),
        (forced & ~(regular & (pool.items[place] == given)), Verdict.GIVEN),
        (forced & (path.taken >= len(goal.log_weights) - 1), Verdict.SHORT),
        (~forced & ~path.could_improve(goal, jnp.maximum(top, outside)), ended),
        (~forced & (tied_with(top) <= outside), Verdict.DRY),
        (~regular, Verdict.BLOCKED),
        (path.taken >= len(path.items), Verdict.FULL),
    ]
    verdict = jnp.int64(Verdict.GO)
    for holds, value in reversed(cases):
        verdict = jnp.where(holds, value, verdict)
    return Search(basis, path._replace(verdict=verdict), weights, candidate)


def _picked(pool: Pool, goal: Goal, search: Search, sliding: bool) -> Search:
    basis, path, weights, new = search
    slot, place = path.taken, new.place
    gain = weights[place] * basis.residual[place]
    if sliding:
        slot %= len(basis.rows)
        basis = vacated(basis, slot, path.taken >= len(basis.rows))
        new = Candidate.at(pool, basis, place)
        weights = jnp.where(jnp.arange(len(pool)) == place, 0.0, weights)
    basis = joined(pool, basis, new, slot, in_order=not sliding)
    return Search(basis, path.extended(goal, pool.items[place], gain), weights, new)


def _grow(pool: Pool, goal: Goal, outside: Array, search: Search, sliding: bool) -> Search:
    def step(search: Search) -> Search:
        return _proposed(pool, goal, outside, _picked(pool, goal, search, sliding))

    search = _proposed(pool, goal, jnp.float64(-1), search)
    return lax.while_loop(lambda search: search.path.verdict == Verdict.GO, step, search)


def grow(pool: Pool, goal: Goal, outside: Array, search: Search, sliding: bool = False) -> Search:
    """Pick for as long as the verdict allows. At the start, the pool must hold the best item."""
    loop = functools.partial(_grow, sliding=sliding)
    if not pool.is_native or (sliding and search.basis.duals.size >= LIBRARY_SUM):
        return loop(pool, goal, outside, search)
    entries = search.basis.rows.size + (0 if pool.factor is None else pool.factor.size)
    return as_one_kernel(loop, entries, pool, goal, outside, search)


def start(pool: Pool, goal: Goal, width: int, length: int) -> Search:
    """A search that has made no pick, with ``width`` slots and room for ``length`` picks."""
    nobody = Candidate(jnp.int64(0), jnp.zeros(width), jnp.zeros(width), jnp.float64(0))
    return Search(Basis.empty(pool, width), Path.empty(goal, length), pool.weights, nobody)


def over_all(pool: Pool, goal: Goal, length: int, window: int | None = None) -> tuple[Path, Array]:
    """Up to ``length`` picks, each of which updates every gain, and the last trace.

    With a ``window``, a gain is conditioned on that many of the latest picks alone.
    """

    def resume(search: Search) -> Search:
        basis = search.basis
        residual = lax.cond(
            search.path.verdict == Verdict.BLOCKED,
            lambda: screened(pool, basis).at[search.next.place].set(0.0),
            lambda: basis.residual,
        )
        search = search._replace(basis=basis._replace(residual=residual))
        return grow(pool, goal, jnp.float64(-1), search, sliding=window is not None)

    search = start(pool, goal, window or length, length)
    search = lax.while_loop(lambda search: search.path.verdict >= Verdict.GO, resume, search)
    return search.path, search.basis.trace
