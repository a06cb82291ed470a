"""Paths through a few candidates for each segment: the best one, or a draw.

The state is the last candidate and the count so far, which is all that the future depends on.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import logsumexp

from .._numerics.arrays import first_max
from .model import Course

IMPOSSIBLE = -1e12  # for a decoder, so that it finds a path with the fewest impossible steps


class Lattice(NamedTuple):
    logs: Array  # (T, C, C): the factor of each pair, the earlier candidate first
    reach: Array  # (T, C): after each earlier candidate
    sizes: Array  # (T, C)
    course: Course | None  # (T,)
    base: (
        Array  # (T + 1,): counts from here to a window's length above are followed. It starts at 0
    )
    total: Array | None = None  # the count at which the path must end


def find_path(
    lattice: Lattice, key: Array | None, window: int, longest: int
) -> tuple[Array, Array]:
    """The candidates (T,) of the best path, or with a key of a random one; and the best's log P."""
    logs, reach, sizes, course, base, total = lattice
    offsets, pool = jnp.arange(window), sizes.shape[1]
    moves = sizes - jnp.diff(base)[:, None]
    keys = None if key is None else jax.random.split(key, len(logs) + 1)

    def pick(scores: Array, key: Array | None) -> tuple[Array, Array]:
        if key is None:
            return scores.max(0), first_max(scores)
        return logsumexp(scores, axis=0), first_max(scores + jax.random.gumbel(key, scores.shape))

    def forward(scores: Array, turn: tuple) -> tuple[Array, Array]:
        logs, reach, sizes, course, lowest, moves, key = turn
        terms = logs[:, :, None]
        if course is not None:
            table = course.log_probs(lowest + offsets, reach[:, None], longest)
            terms += table.swapaxes(1, 2)[:, sizes]
        terms = jnp.maximum(terms, IMPOSSIBLE) if key is None else terms
        scores, earlier = pick(scores[:, None] + terms, key)
        sources = offsets - moves[:, None]
        moved = jnp.take_along_axis(scores, sources.clip(0, window - 1), axis=1)
        moved = jnp.where((sources >= 0) & (sources < window), moved, -jnp.inf)
        return moved, earlier.astype(jnp.int16)

    def backward(state: tuple[Array, Array], turn: tuple[Array, Array]) -> tuple[tuple, Array]:
        (candidate, offset), (earlier, moves) = state, turn
        offset = offset - moves[candidate]
        return (earlier[candidate, offset].astype(int), offset), candidate

    start = jnp.full((pool, window), -jnp.inf).at[0, 0].set(0.0)
    turns = logs, reach, sizes, course, base[:-1], moves, None if keys is None else keys[1:]
    scores, pointers = lax.scan(forward, start, turns)
    if total is not None:
        scores = jnp.where(base[-1] + offsets == total, scores, -jnp.inf)
    score, last = pick(scores.ravel(), None if keys is None else keys[0])
    end = jnp.divmod(last.astype(int), window)
    return lax.scan(backward, end, (pointers, moves), reverse=True)[1], score


def follow(pools: Array, path: Array) -> Array:
    """The masks (B, T, longest) of the candidates (B, T) of ``pools``."""
    return jnp.take_along_axis(pools, path[:, :, None, None], axis=2)[:, :, 0]


def counts_of(sizes: Array) -> Array:
    """(B, T + 1): the count before each segment, and at the end."""
    return jnp.pad(jnp.cumsum(sizes, axis=-1), ((0, 0), (1, 0)))
