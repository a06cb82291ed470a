"""How N items are cut into segments."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._numerics.tracing import is_concrete
from ..kernels import checks

MAX_LENGTH = 2048
MAX_ENUMERATED = 12  # all the subsets of a segment up to this length are tried


def constant(array: np.ndarray) -> Array:
    """An array for compiled code. XLA would fold operations on it with a slow interpreter."""
    return lax.optimization_barrier(jnp.asarray(array))


def _grouped(spans: np.ndarray) -> np.ndarray:
    """A group for each octave of length. Each is compiled, so it joins a wider if that is cheap."""
    octaves = np.ceil(np.log2(np.maximum(spans / MAX_ENUMERATED, 1))).astype(int)
    widest = 0
    for octave in np.unique(octaves[octaves > 0])[::-1]:
        own = octaves == octave
        if widest and np.sum(widest**2 - spans[own] ** 2) <= np.sum(spans**2):
            octaves[own] = octaves[(spans == widest).argmax()]
        else:
            widest = spans[own].max()
    return np.unique(octaves, return_inverse=True)[1]


class Segments:
    """Consecutive segments. They are static: a new layout is a new compilation.

    They are worked on in a few ``groups`` of similar length, so that one long segment does not
    set the cost of the rest. Each group is padded to its entry of ``widths``.
    """

    def __init__(self, segments: Any, num_items: int) -> None:
        lengths = checks.as_array(segments, "segments")
        if not is_concrete(lengths) or lengths.ndim > 1 or lengths.size == 0:
            raise ValueError(
                "segments must be one constant length, or a sequence of them. For sequences of "
                "different lengths, pad the items and pass available=."
            )
        bad = ~((lengths >= 1) & (np.floor(lengths) == lengths) & np.isfinite(lengths))
        if bad.any():
            fault = checks.first_fault(lengths, bad)
            raise ValueError(f"segments must hold whole lengths >= 1, but has {fault}.")
        lengths = lengths.astype(int)
        if lengths.ndim == 0:
            lengths = np.diff(np.arange(0, num_items, lengths), append=num_items)
        if lengths.sum() != num_items:
            raise ValueError(
                f"The lengths in segments add up to {lengths.sum()}, but the kernel has "
                f"{num_items} items."
            )
        if lengths.max() > MAX_LENGTH:
            raise ValueError(
                f"A segment has {lengths.max():,} items, and the limit is {MAX_LENGTH:,}. Use "
                "shorter segments, or a GDPP."
            )
        self.lengths, self.num_items, self.longest = lengths, num_items, int(lengths.max())
        self.starts = np.cumsum(lengths) - lengths
        spans = np.maximum(lengths, np.r_[0, lengths[:-1]])
        self.group_of = _grouped(spans)
        self.groups = [np.flatnonzero(self.group_of == g) for g in range(self.group_of.max() + 1)]
        self.widths = tuple(int(spans[group].max()) for group in self.groups)
        self._even = bool((lengths[:-1] == self.longest).all())
        self._key = lengths.tobytes()

    def __len__(self) -> int:
        return len(self.lengths)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Segments) and self._key == other._key

    @functools.cached_property
    def _places(self) -> np.ndarray:
        """Each item's place in the flattened table."""
        shifts = np.arange(len(self)) * self.longest - self.starts
        return np.arange(self.num_items) + np.repeat(shifts, self.lengths)

    def table(self, values: Array) -> Array:
        """(..., N) as (..., T, longest), filled up with zeros."""
        total = len(self) * self.longest
        spare = total - self.num_items if self._even else 1
        values = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, spare)])
        if not self._even:
            sources = np.full(total, self.num_items)
            sources[self._places] = np.arange(self.num_items)
            values = values[..., constant(sources)]
        return values.reshape(*values.shape[:-1], len(self), self.longest)

    def flat(self, table: Array) -> Array:
        """The inverse of `table`."""
        values = table.reshape(*table.shape[:-2], len(self) * self.longest)
        return values[..., : self.num_items] if self._even else values[..., constant(self._places)]

    def sizes(self, masks: np.ndarray) -> np.ndarray:
        """The number of items in each segment, for concrete masks (..., N)."""
        return np.add.reduceat(masks, self.starts, axis=-1, dtype=int)

    def room(self, tops: tuple[int, ...]) -> np.ndarray:
        """(T,): the size that fits both a segment's group and that of the next, which reads it."""
        own = np.array(tops)[self.group_of]
        return np.minimum(own, np.append(own[1:], own[-1]))

    def doubled(self, tops: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(min(2 * top, width) for top, width in zip(tops, self.widths, strict=True))

    def largest(self, sizes: np.ndarray) -> list[int]:
        """For each group, the largest of the ``sizes`` (..., T) in its segments or just before."""
        tops = np.r_[0, sizes.reshape(-1, len(self)).max(0, initial=0)]
        return [int(np.maximum(tops[group], tops[group + 1]).max()) for group in self.groups]
