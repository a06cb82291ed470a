"""log det L_S for many sets S, at a cost that follows the size of each.

A kernel is anything with ``_block(at, rows, cols)`` and ``eps``. Each set belongs to one member of
the kernel's batch, given by its flat index in ``cells``; None means that there is one member.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .batching import WORKSPACE, bounded_map, position
from .determinants import MAX_SWEEP, log_det_and_inverse, pad_with_identity
from .sets import Sets, count_bits, distinct_rows, first_places, pack
from .tracing import compiled, eagerly, is_concrete, round_up

_STEP_COST = 4000  # the overhead of one step of a sweep, in updated entries


def padded_minors(kernel: Any, indices: Array, cells: Array | None, margin: float = 1.0) -> Array:
    """Minors of index vectors (w, m) that are padded with -1. ``margin`` tightens the rank rule."""
    width, count = indices.shape
    if width == 0 or count == 0:
        return jnp.zeros(count)

    def block(items: Array, cell: Array | None) -> Array:
        at = position(0 if cell is None else cell, kernel.batch_shape)
        return kernel._block(at, items, items)

    def minors(chunk: tuple[Array, Array | None]) -> Array:
        indices, cells = chunk
        blocks = jax.vmap(block, in_axes=(1, 0), out_axes=-1)(jnp.maximum(indices, 0), cells)
        present = indices >= 0
        blocks = pad_with_identity(blocks, present)
        return log_det_and_inverse(blocks, present.sum(0), margin * kernel.eps)[0]

    cost = width * (width + kernel._item_cost)
    steps = min(count, math.ceil(count * cost / WORKSPACE))
    if steps == 1:
        return minors((indices, cells))
    split = functools.partial(_in_chunks, steps=steps)
    chunks = (split(indices.T).swapaxes(1, 2), None if cells is None else split(cells))
    return bounded_map(minors, chunks, WORKSPACE).ravel()[:count]


def _in_chunks(rows: Array, steps: int) -> Array:
    """(M, ...) as (steps, ceil(M / steps), ...), filled up with the last row."""
    per_step = -(-len(rows) // steps)
    padding = [(0, steps * per_step - len(rows))] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding, mode="edge").reshape(steps, per_step, *rows.shape[1:])


class Plan(NamedTuple):
    """Concrete sets, with equal ones merged and the rest in buckets of similar size."""

    buckets: list[np.ndarray]  # (w, m) index vectors
    sources: list[np.ndarray]  # (m,): the row that each came from
    places: np.ndarray  # (M,): each row's place in the buckets laid end to end

    @property
    def entries(self) -> int:
        return sum(len(bucket) * bucket.size for bucket in self.buckets)


def _bucket_widths(sizes: np.ndarray) -> list[int]:
    """The widths that balance padding against overhead, by dynamic programming."""
    widths = sorted({round_up(int(size), 4) for size in np.unique(sizes)})
    fitting = [0, *np.searchsorted(np.sort(sizes), widths, side="right").tolist()]
    best: list[tuple[float, list[int]]] = [(0.0, [])]
    for width, count in zip(widths, fitting[1:], strict=True):
        each, overhead = width**2 * (min(width, MAX_SWEEP) + 8), _STEP_COST * (width + 4)
        cost, earlier = min(
            (cost + (count - done) * each + overhead, earlier)
            for (cost, earlier), done in zip(best, fitting, strict=False)
        )
        best.append((cost, [*earlier, width]))
    return best[-1][1]


def plan_minors(indices: np.ndarray, cells: Any, coarse: bool) -> Plan:
    """Plan for (M, w) index vectors. ``coarse`` pads more, to share more compilations."""
    if not is_concrete(cells):
        first = inverse = np.arange(len(indices))
    else:
        first, inverse = distinct_rows(
            indices if cells is None else np.column_stack([indices, cells])
        )
    sizes = (indices[first] >= 0).sum(1)
    plan = Plan([], [], np.zeros(len(first), np.int32))
    narrower, laid = -1, 0
    for width in _bucket_widths(sizes):
        members = np.flatnonzero((sizes > narrower) & (sizes <= width))
        plan.places[members] = laid + np.arange(len(members))
        count = round_up(len(members), 1 if coarse else 8)
        bucket = np.full((width, count), -1, np.int32)
        used = indices[first[members], :width].T
        bucket[: len(used), : len(members)] = used
        plan.buckets.append(bucket)
        plan.sources.append(np.resize(first[members], count))
        narrower, laid = width, laid + count
    return plan._replace(places=plan.places[inverse])


@compiled
def _bucket_minors(kernel: Any, indices: Array, cells: Array | None) -> Array:
    return padded_minors(kernel, indices, cells)


def planned_minors(kernel: Any, plan: Plan, cells: Any) -> Any:
    """One minor for each row of the plan."""
    with eagerly(cells):
        owners = [None if cells is None else cells[source] for source in plan.sources]
    parts = [_bucket_minors(kernel, *pair) for pair in zip(plan.buckets, owners, strict=True)]
    if is_concrete(parts):  # NumPy needs no compilation for each new shape
        return np.concatenate([np.zeros(0), *parts])[plan.places]
    return _laid_out(parts, plan.places)


@compiled
def _laid_out(parts: list[Array], places: Array) -> Array:
    return jnp.concatenate(parts)[places]


@compiled
def traced_minors(kernel: Any, sets: Sets, cells: Array | None, *, max_size: int) -> Array:
    """Minors of sets whose sizes are known only at run time. Items past ``max_size`` are ignored.

    The sets are sorted by size and cut into chunks, and each chunk takes the narrowest code that
    fits it.
    """
    words = pack(sets.present)
    count, top = len(words), min(max_size, sets.present.shape[1])

    def at_width(width: int, rows: Array) -> Array:
        indices = first_places(words[rows], width)
        if sets.labels is not None:
            indices = jnp.where(indices >= 0, sets.labels[rows, indices], -1)
        return padded_minors(kernel, indices, None if cells is None else cells[rows])

    if count * top**3 <= 64 * _STEP_COST or count == 0:
        return at_width(top, jnp.arange(count))
    widths = [w for w in (2, 4, 8, 16, 32, 128, 512, 2048) if 1.3 * w < top] + [top]
    branches = [functools.partial(at_width, width) for width in widths]
    sizes = count_bits(words).sum(1)
    keys = jnp.sort(sizes * count + jnp.arange(count))  # one array sorts faster than a pair

    def chunk_minors(keys: Array) -> Array:
        level = jnp.sum(keys[-1] // count > jnp.array(widths))
        return lax.switch(level, branches, keys % count)

    # Each step of the gradient adds up an array of the kernel's size, so a large one takes few.
    parameters = sum(leaf.size for leaf in jax.tree.leaves(kernel))
    steps = max(1, min(math.isqrt(count) // 2, count * top**3 // (8 * parameters)))
    minors = bounded_map(chunk_minors, _in_chunks(keys, steps), WORKSPACE).ravel()[:count]
    return jnp.zeros(count).at[keys % count].set(minors, unique_indices=True)
