"""The two forms of a subset, masks and index vectors: their constraints, and how each is read."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions.constraints import Constraint

from .._numerics.sets import Sets, to_masks
from .._numerics.tracing import compiled, is_concrete
from ..kernels import checks

FAILED = -2  # fills a value that could not be computed, where tracing allows no error


def namespace(*arrays: Any) -> Any:
    """NumPy for concrete arrays, which then stay concrete under ``jit``."""
    return np if is_concrete(arrays) else jnp


class Observed(NamedTuple):
    """Values of any leading shape, as sets. A value that is not a set has size -1."""

    sets: Sets
    sizes: Any


def require_broadcast(observed: Observed, batch_shape: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(observed.sizes.shape, batch_shape)
    except ValueError:
        raise ValueError(
            f"The values have the leading shape {observed.sizes.shape}, which does not "
            f"broadcast with the batch shape {batch_shape}."
        ) from None


class View(NamedTuple):
    """The form in which subsets are returned: masks or index vectors, of a given ``length``."""

    length: int
    masks: bool


@compiled
def _as_values(items: Array, *, view: View, ordered: bool) -> tuple[Array, Array]:
    drawn = (items != FAILED).all(-1)
    if view.masks:
        values, fits = to_masks(items, view.length), jnp.array(True)
    else:
        spare = [(0, 0)] * (items.ndim - 1) + [(0, max(view.length - items.shape[-1], 0))]
        values = jnp.pad(items.astype(jnp.int32), spare, constant_values=-1)
        if not ordered:
            values = jnp.sort(values.astype(jnp.uint32)).astype(jnp.int32)
        values, fits = values[..., : view.length], (items >= 0).sum(-1) <= view.length
    return jnp.where((drawn & fits)[..., None], values, FAILED), fits.all()


def as_values(items: Array, view: View, *, ordered: bool = False) -> Array:
    """Items (..., W) with -1 in the empty places. If ``ordered``, those come last already."""
    values, fits = _as_values(items, view=view, ordered=ordered)
    if not view.masks and is_concrete(fits) and not fits:
        raise ValueError(
            f"A subset has more than {view.length} items. Pass a larger width to indexed."
        )
    return values


class Subsets(Constraint):
    """Subsets of ``num_items`` items, with sizes from ``min_size`` to ``max_size``."""

    is_discrete = True
    event_dim = 1

    def __init__(self, num_items: int, min_size: int, max_size: int) -> None:
        self.num_items, self.min_size, self.max_size = num_items, min_size, max_size

    def read(self, value: Any) -> Observed:
        raise NotImplementedError

    def __call__(self, x: Any) -> Any:
        sizes = self.read(x).sizes
        return (self.min_size <= sizes) & (sizes <= self.max_size)

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (), ((), dict(vars(self)))

    def eq(self, other: object, static: bool = False) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_items}, {self.min_size}, {self.max_size})"


class Masks(Subsets):
    """Zeros and ones, one for each item."""

    def read(self, value: Any) -> Observed:
        masks = checks.as_array(value, "The value")
        if masks.shape[-1:] != (self.num_items,):
            raise ValueError(
                f"The value must be a mask with one entry for each of the {self.num_items} items "
                f"on its last axis, but has shape {masks.shape}. For lists of items, use "
                "dppdist.encode or d.indexed()."
            )
        xp = namespace(masks)
        present = masks == 1
        # One pass: an entry that is neither 0 nor 1 outweighs all the ones.
        if xp is jnp:
            wide = jnp.int32 if self.num_items < 1 << 15 else jnp.int64
            scores = jnp.where(present | (masks == 0), present, -self.num_items).astype(wide)
            return Observed(Sets(present), jnp.maximum(scores.sum(-1, dtype=wide), -1))
        sizes = np.count_nonzero(present, axis=-1)
        if np.count_nonzero(masks) != sizes.sum():
            sizes = np.where(np.count_nonzero(masks, axis=-1) == sizes, sizes, -1)
        return Observed(Sets(present), np.asarray(sizes))

    def feasible_like(self, prototype: Any) -> Array:
        mask = jnp.arange(self.num_items) < self.min_size
        return jnp.broadcast_to(mask.astype(jnp.result_type(prototype)), jnp.shape(prototype))


class IndexVectors(Subsets):
    """Distinct item numbers in any order, padded with -1."""

    def read(self, value: Any) -> Observed:
        """Repeats are left to the determinant, which is zero for them."""
        indices = checks.as_array(value, "The value")
        if indices.ndim == 0 or indices.dtype == bool:
            raise ValueError(
                "The value must be a vector of item numbers padded with -1, but has dtype "
                f"{indices.dtype} and shape {indices.shape}."
            )
        xp = namespace(indices)
        # N and -1 may not fit a narrower dtype.
        indices = indices.astype(int if indices.dtype.kind in "iu" else float)
        present = (indices >= 0) & (indices < self.num_items) & (xp.floor(indices) == indices)
        sizes = xp.where((present | (indices == -1)).all(-1), present.sum(-1), -1)
        return Observed(Sets(present, xp.where(present, indices, 0).astype(np.int32)), sizes)

    def __call__(self, x: Any) -> Any:
        ordered = namespace(x).sort(checks.as_array(x, "The value"), axis=-1)
        repeated = (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)
        return super().__call__(x) & ~repeated.any(-1)

    def feasible_like(self, prototype: Any) -> Array:
        places = jnp.arange(jnp.shape(prototype)[-1])
        indices = jnp.where(places < self.min_size, places, -1)
        return jnp.broadcast_to(indices.astype(jnp.result_type(prototype)), jnp.shape(prototype))
