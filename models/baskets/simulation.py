"""Posterior predictive baskets, for the checks in `dppdist.diagnostics`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dppdist import KDPP, kernels

from ..fitting import as_count, as_generator
from .batches import batches
from .likelihood import Law, Prior
from .posterior import Posterior

_BATCH_ENTRIES = 1 << 17
_MAX_ENTRIES = 500_000_000  # 2 GB


def _segments_and_sizes(law: Law) -> Array:
    """Their joint law in each group, of shape (groups, segments, sizes)."""
    return jnp.exp(law.log_size[:, None] + law.log_shares)


def _kernel(law: Law, segment: Array, group: Array) -> kernels.Kernel:
    return law._replace(log_popularity=law.log_popularity[segment, group]).kernel.decompose()


@eqx.filter_jit
def _draw(kernel: kernels.Kernel, sizes: Any, width: int, seed: Any) -> Array:
    return KDPP(kernel, sizes, max_size=width).indexed().sample(jax.random.key(seed))


def _draw_masks(kernel: kernels.Kernel, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    masks = np.zeros((len(sizes), kernel.num_items + 1), np.int32)  # the last column takes the -1s
    # Rounded up, so that the largest size drawn does not change the shapes at each replicate.
    bounds = np.maximum(sizes, 16)
    for batch in batches(bounds, np.zeros_like(sizes), kernel.num_items, _BATCH_ENTRIES):
        seed = np.array(rng.integers(1 << 62))
        sets = np.asarray(_draw(kernel, sizes[batch.padded], batch.width, seed))[: len(batch.rows)]
        if (sets < -1).any():
            raise ValueError(f"The kernel cannot give a basket of {sizes.max():,} items.")
        masks[batch.rows[:, None], sets] = 1
    return masks[:, :-1]


def replicate(
    fit: Any,
    num_replicates: int = 100,
    *,
    key: Array | int | None = None,
    prior: Prior | None = None,
) -> np.ndarray:
    """Exact new versions of the fitted baskets, as masks of shape (replicates, baskets, items).

    Each has its own draw of the parameters, and costs N³ operations for each group and segment.

    >>> from dppdist.models import baskets
    >>> data = baskets.from_lists([["tea", "jam"], ["coffee", "jam"], ["jam"]] * 30)
    >>> replicate(baskets.fit(data, rank=2, num_chains=1), 2).shape
    (2, 90, 3)
    """
    posterior = Posterior(fit, prior, as_count(num_replicates, "num_replicates", 1))
    groups = posterior.data["basket_group"].to_numpy()
    shape = num_replicates, len(groups), len(posterior.items)
    if np.prod(shape) > _MAX_ENTRIES:
        raise ValueError(
            f"Masks of shape {shape} are past the limit of {_MAX_ENTRIES:,} entries. Ask for fewer "
            "replicates at a time, each call with another key."
        )
    rng = as_generator(key)
    replicates = np.zeros(shape, np.int32)
    for number, masks in enumerate(replicates):
        draw = slice(number % posterior.count, number % posterior.count + 1)
        joint = np.asarray(posterior.map(_segments_and_sizes, draws=draw))[0]
        for group in np.unique(groups):
            rows = np.flatnonzero(groups == group)
            cells = rng.choice(joint[group].size, len(rows), p=joint[group].ravel())
            segments, sizes = np.divmod(cells, joint.shape[-1])
            for segment in np.unique(segments):
                kernel = posterior.map(_kernel, np.array(segment), np.array(group), draws=draw)
                kernel = jax.tree.map(lambda leaf: np.asarray(leaf)[0], kernel)
                own = segments == segment
                masks[rows[own]] = _draw_masks(kernel, sizes[own], rng)
    return replicates
