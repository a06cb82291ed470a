"""Exact draws: a size from its law, then a k-DPP draw of that size.

The k-DPP sampler has a static width. A ladder of widths lets the sizes drawn, and not the largest
size allowed, set the cost.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from .. import sampling
from .._numerics.batching import member, over_batch, position
from .._numerics.sets import to_masks
from .._numerics.spectra import Need
from .._numerics.tracing import compiled, eagerly, is_concrete
from ..kernels.structure import Structure
from .size_law import SizeLaw
from .supports import FAILED

MAX_DRAW_SIZE = 4096
_RUNGS = (16, 32, 64, 256, 1024)  # few, since under tracing each is compiled
_NEGLIGIBLE = 1e-25
_RISKY_DOUBT = 1e-10  # below this, the chance that the rank rule rejects a draw is nil
_MAX_REDRAWS = 64


class _Source(NamedTuple):
    """What a draw reads. Parts that it does not need are None, to keep an eager call short."""

    tables: sampling.Tables | None  # if made beforehand; else from the kernel and the need
    kernel: Any
    need: Need | None
    risky: Any  # whether to check draws against the kernel; None if known not to
    owners: Any


@compiled
def _draw_sizes(key: Array, law: SizeLaw, owners: Array, *, count: int, limit: int) -> Array:
    """``count`` sizes for each owner. Minus one less the size, for one that cannot be drawn."""
    shape = jnp.broadcast_shapes(law.probs.shape, law.factor.mantissa.shape)
    probs = jnp.broadcast_to(law.probs, shape).reshape(-1, shape[-1])
    reachable = jnp.broadcast_to(law.factor.mantissa > 0, shape).reshape(-1, shape[-1])
    owners = jnp.tile(owners.ravel(), count)
    totals = jnp.cumsum(probs, axis=1)
    levels = jax.random.uniform(jax.random.fold_in(key, 0), owners.shape) * totals[owners, -1]
    sizes = jnp.sum(totals[owners, :-1] <= levels[:, None], axis=1)
    return jnp.where(reachable[owners, sizes] & (sizes <= limit) & (owners >= 0), sizes, -1 - sizes)


@compiled
def _prepare(kernel: Structure, need: Need, *, width: int) -> sampling.Tables:
    kernel = member(kernel, (0,) * kernel._batch_ndim)._decompose(need)
    return sampling.prepare(kernel._eigenvalues()[0], kernel._eigenvectors(), width)


def _draw_regular(
    tables: sampling.Tables, kernel: Structure | None, risky: Any, key: Array, sizes: Array
) -> Array:
    """Draws of one kernel. Near its rank, those whose ``log_prob`` would be -inf are redrawn."""
    if kernel is None:
        return sampling.draw(tables, jax.random.fold_in(key, 0), sizes)

    def redraw(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        attempt, indices, wanted = state
        fresh = sampling.draw(tables, jax.random.fold_in(key, attempt), sizes)
        singular = lax.cond(
            risky,
            lambda: kernel._is_singular(fresh.T),
            lambda: jnp.zeros(len(sizes), bool),
        )
        taken = wanted & ~singular
        return attempt + 1, jnp.where(taken[:, None], fresh, indices), wanted & singular

    shape = jax.eval_shape(sampling.draw, tables, key, sizes)
    start = jnp.zeros((), int), jnp.full(shape.shape, FAILED, shape.dtype), sizes >= 0
    return lax.while_loop(lambda s: (s[0] < _MAX_REDRAWS) & s[2].any(), redraw, start)[1]


def _by_member(
    draw: Any, cells: Array, members: int, even: bool, key: Array, sizes: Array
) -> Array:
    """Call draw(cell, key, sizes) on equal chunks of rows that share a member of the batch."""
    per_chunk = -(-len(cells) // members)
    counts = jnp.bincount(cells, length=members)
    chunks = -(-counts // per_chunk)
    # Each member has at most one chunk that is not full.
    total = members if even else min(len(cells), 2 * members)
    order = jnp.argsort(cells)
    rank = jnp.arange(len(cells)) - (jnp.cumsum(counts) - counts)[cells[order]]
    slots = (jnp.cumsum(chunks) - chunks)[cells[order]] * per_chunk + rank
    slots = jnp.zeros_like(slots).at[order].set(slots)
    owners = jnp.zeros(total, int).at[slots // per_chunk].set(cells)
    slotted = jnp.zeros(total * per_chunk, sizes.dtype).at[slots].set(sizes).reshape(total, -1)
    drawn = lax.map(lambda x: draw(*x), (owners, jax.random.split(key, total), slotted))
    return drawn.reshape(total * per_chunk, -1)[slots]


def _draw_indices(source: _Source, key: Array, sizes: Array, width: int, even: bool) -> Array:
    tables, kernel, need, risky, owners = source
    if width == 0:
        return jnp.zeros((len(sizes), 0), jnp.int32)
    key, sizes = jax.random.fold_in(key, 1), jnp.clip(sizes, 0, width)
    if tables is not None:
        return _draw_regular(tables, kernel, risky, key, sizes)

    def draw(cell: Any, key: Array, sizes: Array) -> Array:
        one = member(kernel, position(cell, kernel.batch_shape))
        checked = None if risky is None else one
        return _draw_regular(_prepare(one, need, width=width), checked, risky, key, sizes)

    members = math.prod(kernel.batch_shape)
    if members == 1:
        return draw(0, key, sizes)
    cells = jnp.tile(jnp.maximum(owners.ravel(), 0), len(sizes) // owners.size)
    return _by_member(draw, cells, members, even, key, sizes)


@compiled
def _draw_values(
    sources: list[_Source],
    key: Array,
    sizes: Array,
    *,
    widths: tuple[int, ...],
    even: bool,
    shape: tuple[int, ...],
    masks: bool,
) -> tuple[Array, Array]:
    """Values of the given shape, and whether all are draws. The others are outside the support."""

    def at_width(
        level: int, sources: list[_Source], key: Array, sizes: Array
    ) -> tuple[Array, Array]:
        indices = _draw_indices(sources[level], key, sizes, widths[level], even)
        failed = (sizes < 0) | (sizes > widths[level]) | (indices == FAILED).any(1)
        if masks:
            values = to_masks(indices, shape[-1])
        else:
            spare = max(shape[-1] - widths[level], 0)
            values = jnp.pad(indices[:, : shape[-1]], ((0, 0), (0, spare)), constant_values=-1)
        return jnp.where(failed[:, None], FAILED, values).reshape(shape), ~failed.any()

    def at_best_width(*operands: Any) -> tuple[Array, Array]:
        level = jnp.sum(operands[-1].max() > jnp.array(widths))
        branches = [functools.partial(at_width, i) for i in range(len(widths))]
        return lax.switch(level, branches, *operands)

    operands = *lax.stop_gradient((sources,)), key, sizes
    # Vectorizing a switch would run all its branches.
    return sequential_vmap(at_best_width)(*operands) if widths[1:] else at_width(0, *operands)


@compiled
def _numerical_rank(kernel: Structure, need: Need) -> Array:
    def rank(one: Structure) -> Array:
        return jnp.sum(one._decompose(need)._eigenvalues()[0] > 0)

    return over_batch(rank, kernel, kernel._batch_ndim, kernel._spectrum_cost).min()


class Sampler:
    """Draws from one distribution, and keeps the tables that later draws can use again.

    ``law_owners`` and ``kernel_owners`` give, for each member of the distribution's batch, its
    member of the law's batch and of the kernel's. ``even`` says that all of those occur equally.
    """

    def __init__(
        self,
        kernel: Structure,
        need: Need,
        law: SizeLaw,
        min_size: int,
        law_owners: Any,
        kernel_owners: Any,
        even: bool,
    ) -> None:
        self.kernel, self.need, self.even = kernel, need, even
        self.law_owners, self.kernel_owners = law_owners, kernel_owners
        with eagerly(law):
            self.law = lax.stop_gradient(law)
        self.max_size = law.probs.shape[-1] - 1
        self.tables: dict[int, sampling.Tables] = {}
        self.concrete = is_concrete(kernel, need, law, law_owners)
        self.constant = math.prod(kernel.batch_shape) == 1 and is_concrete(kernel)
        self.widths = self._ladder(min_size)
        self.risky: Any = None
        if any(part._hides_rounding for part in (kernel, *kernel._parts)):
            self.risky = np.True_
        elif not is_concrete(law):
            self.risky = ~(self.law.doubt <= _RISKY_DOUBT).all()
        elif not (np.asarray(law.doubt) <= _RISKY_DOUBT).all():
            self.risky = np.True_
        self.fixed = (
            self.concrete
            and min_size == self.max_size
            and bool((np.asarray(law.factor.mantissa)[..., -1] > 0).all())
        )

    def _ladder(self, min_size: int) -> tuple[int, ...]:
        """The widths, without those that no draw will need."""
        top = min(self.max_size, MAX_DRAW_SIZE)
        widths = [*(width for width in _RUNGS if min_size <= width < top / 1.5), top]
        if is_concrete(self.law):
            likely = np.asarray(self.law.probs).reshape(-1, self.max_size + 1) > _NEGLIGIBLE
            sizes = np.flatnonzero(likely.any(0))
            if len(sizes):
                first, last = np.minimum(np.searchsorted(widths, sizes[[0, -1]]), len(widths) - 1)
                widths = widths[first : last + 1]
        return tuple(widths)

    def _source(self, width: int) -> _Source:
        if not self.constant or width == 0:
            return _Source(None, self.kernel, self.need, self.risky, self.kernel_owners)
        if width not in self.tables:
            self.tables[width] = _prepare(self.kernel, Need(width, 0.0), width=width)
        kernel = None if self.risky is None else self.kernel
        return _Source(self.tables[width], kernel, None, self.risky, None)

    def sample(self, key: Array, sample_shape: tuple[int, ...], length: int, masks: bool) -> Array:
        """Masks or index vectors of the given ``length``."""
        shape = (*sample_shape, *self.law_owners.shape, length)
        rows = math.prod(shape[:-1])
        if rows == 0:
            return jnp.zeros(shape, jnp.int32)
        limit = min(length, MAX_DRAW_SIZE)
        if self.fixed and self.max_size <= limit:
            sizes: Any = np.full(rows, self.max_size)
        else:
            count = rows // self.law_owners.size
            sizes = _draw_sizes(key, self.law, self.law_owners, count=count, limit=limit)
        widths = self.widths
        if is_concrete(sizes):
            sizes = np.asarray(sizes)
            if sizes.min() < 0:
                raise self._refusal(-1 - int(sizes.min()), limit)
            widths = (next((w for w in widths if w >= sizes.max()), widths[-1]),)
        sources = [self._source(width) for width in widths]
        values, drawn = _draw_values(
            sources, key, sizes, widths=widths, even=self.even, shape=shape, masks=masks
        )
        if not isinstance(drawn, jax.core.Tracer) and not drawn:
            raise self._refusal(int(sizes.max()), limit)
        return values

    def _refusal(self, size: int, limit: int) -> ValueError:
        if size > limit:
            advice = "Pass a larger width to indexed." if limit < MAX_DRAW_SIZE else ""
            return ValueError(
                f"A draw has {size} items, and there is room for {limit}. "
                + (advice or "That is the limit of the exact sampler.")
            )
        if np.isnan(
            np.asarray(self.law.probs)
        ).any():  # no size was drawn, so name the largest allowed
            size = self.max_size
        rank = int(_numerical_rank(self.kernel, self.need))
        if rank < size:
            cause = f"the kernel's numerical rank is {rank}"
        else:
            cause = "the kernel's small eigenvalues are too near its rounding error"
        return ValueError(
            f"Cannot draw sets of up to k = {size} items: {cause}, so rounding would decide the "
            "draw. Use kernel.with_ridge(eps), with an eps well above that rounding error, or a "
            "LowRank kernel, or smaller sets."
        )
