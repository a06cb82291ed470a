"""A projection DPP on few items, by Gaussian elimination with random pivots: O(N k²).

Take the k eigenvectors in a uniformly random order. Draw an item in proportion to the squares
of the first, use it to cancel that item's entry in the others, and go on with them. After t
steps, the items S and the eigenvectors J used so far have the law det(U[S, J])², up to a
constant. So at t = k the items are an exact draw, and nothing was ever orthogonalized.
"""

from functools import reduce
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._numerics.arrays import (
    EMPTY,
    LANES,
    get,
    insert,
    pad_to_lanes,
    put,
    random_index,
    stages,
    take,
)


class _State(NamedTuple):
    left: Array  # items still to draw, which is the number of live vectors
    valid: Array
    items: Array  # (width,)
    vectors: Array  # (stage, N), before the pending update by outer(multipliers, pivot)
    multipliers: Array  # (stage,)
    pivot: Array  # (N,)


def _locate(weights: Array, target: Array) -> tuple[Array, Array]:
    """The positive weight on which `target` falls, and how far into it."""
    n = len(weights)
    before = weights @ jnp.triu(jnp.ones((n, n)), 1)
    index = jnp.where((before <= target) & (weights > 0), jnp.arange(n), 0).max()
    return index, target - get(before, index)


def _categorical(weights: Array, uniform: Array) -> tuple[Array, Array]:
    """An index in proportion to `weights`, and their total. Two levels avoid a long cumsum."""
    grid = weights.reshape(-1, LANES)
    sums = jnp.ones(len(grid)) @ grid
    lane, rest = _locate(sums, uniform * sums.sum())
    return _locate(get(grid, lane, axis=1), rest)[0] * LANES + lane, sums.sum()


def _shuffle(values: Array, size: Array, uniforms: Array) -> Array:
    """Fisher-Yates on the first `size` values."""

    def swap(i: Array, values: Array) -> Array:
        j = random_index(get(uniforms, i), i + 1)
        return put(put(values, i, get(values, j)), j, get(values, i))

    return lax.fori_loop(0, size, swap, values)


class Elimination(NamedTuple):
    """`vectors` holds the eigenvectors as rows, of shape (r, N) with N padded."""

    vectors: Array

    @classmethod
    def prepare(cls, eigenvectors: tuple[Array, ...]) -> Self:
        # N is a small multiple of the width, so the product is about the size of a draw's state.
        return cls(pad_to_lanes(reduce(jnp.kron, eigenvectors).T))

    def entries(self, width: int) -> int:
        """How many numbers one draw works on."""
        return width * self.vectors.shape[1]

    def draw(self, key: Array, columns: Array, size: Array) -> tuple[Array, Array]:
        """The sorted items for eigenvectors `columns[:size]`, and whether the draw is valid."""
        width = len(columns)
        order, uniforms = jax.random.uniform(key, (2, width))
        vectors = take(self.vectors, _shuffle(columns, size, order))

        def step(_: Array, state: _State) -> _State:
            # Applied one step late, the update reads nothing else of `vectors` and is in place.
            vectors = state.vectors - jnp.outer(state.multipliers, state.pivot)
            left = state.left - 1
            vector = get(vectors, left)
            item, total = _categorical(vector**2, get(uniforms, left))
            valid = state.valid & (total > 0) & jnp.isfinite(total)
            # The pivot's own entry is exactly 1, so the item cancels exactly and cannot recur.
            multipliers, pivot = get(vectors, item, axis=1), vector / get(vector, item)
            return _State(left, valid, insert(state.items, item), vectors, multipliers, pivot)

        items = jnp.full(width, EMPTY, jnp.int32)
        nothing_pending = jnp.zeros(width), jnp.zeros(vectors.shape[1])
        state = _State(size, jnp.array(True), items, vectors, *nothing_pending)
        for floor in stages(width, 2)[1:]:
            state = lax.fori_loop(floor, state.left, step, state)
            state = state._replace(
                vectors=state.vectors[:floor], multipliers=state.multipliers[:floor]
            )
        return state.items, state.valid
