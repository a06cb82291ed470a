"""Rough estimates of the law of the size, from a few growths and with no spectrum."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import logsumexp, softmax

from .._numerics.tracing import compiled, is_concrete
from ..mcmc.growth import Growth, grow
from ..mcmc.state import Target
from .targets import Batch, over_targets, require_room

_NEGLIGIBLE = 28.0  # sizes that are this many nats less likely than the best get no slot
_SMALL_WIDTH = 32
_PILOTS = 8


def is_log_concave(log_weights: Any) -> bool:
    """Whether π is known to have no gap and no dip. Then the size law has neither."""
    if not is_concrete(log_weights):
        return False
    log_weights = np.asarray(log_weights)
    finite = log_weights > -np.inf
    runs = np.diff(finite.astype(int), prepend=0) > 0
    inner = finite[..., :-2] & finite[..., 1:-1] & finite[..., 2:]
    bends = np.diff(np.where(finite, log_weights, 0.0), n=2)
    return bool((runs.sum(-1) <= 1).all() and (bends[inner] <= 1e-9).all())


@compiled
def _pilots(batch: Batch, *, count: int) -> Growth:
    def growths(target: Target, key: Array, _: None) -> Growth:
        nothing = jnp.full(target.width, -1)
        return lax.map(lambda key: grow(target, key, nothing), jax.random.split(key, count))

    return over_targets(growths, batch, jax.random.key(0))


def _upper_bounds(gains: np.ndarray, left: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Bounds on log e_k for ``sizes`` past a growth's depth.

    By Hadamard's inequality, e_k R^k <= Π_t (1 + R gains_t) exp(R left) for every R. The best
    R · left lies between k - depth and k.
    """
    grid = 1.05 ** np.arange(int(np.log(sizes.max(initial=1)) / np.log(1.05)) + 2)
    log_radii = np.log(grid) - np.log(np.where(left > 0, left, 1.0))[..., None]
    with np.errstate(divide="ignore"):
        totals = grid + np.logaddexp(0, log_radii[..., None] + np.log(gains)[..., None, :]).sum(-1)
    tried = (np.searchsorted(grid, sizes - share * gains.shape[-1]) for share in (0, 0.5, 0.8, 1))
    bounds = np.min([totals[..., i] - sizes * log_radii[..., i] for i in tried], axis=0)
    return np.where(left[..., None] > 0, bounds, -np.inf)


def rough_log_masses(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Estimates of log π(k) e_k for a concrete batch, up to the last size that may matter.

    With them comes the scatter of one growth's estimate, relative to the likeliest size. It is
    measured only if π has a gap or a dip, behind which a mode could hide.
    """
    log_weights = np.asarray(batch.log_weights)
    largest = log_weights.shape[-1] - 1
    depth = max(min(largest, _SMALL_WIDTH), 1)
    count = 1 if is_log_concave(log_weights) else _PILOTS
    while True:
        require_room(depth, batch.kernel.num_items)
        _, logs, gains, left = map(np.asarray, _pilots(batch.narrowed(depth), count=count))
        if not np.isfinite(gains.sum() + left.sum()):
            raise ValueError("The kernel has entries that are NaN or infinite.")
        logs = logs[..., : largest + 1]
        masses = log_weights[..., : depth + 1] + logsumexp(logs, axis=-2) - np.log(count)
        logs = np.ma.masked_invalid(logs)
        likeliest = np.take_along_axis(logs, masses.argmax(-1)[..., None, None], axis=-1)
        scatter = (logs - likeliest).std(-2).filled(0.0)
        # An estimate with a heavy tail is typically too low by half its variance.
        beyond = _upper_bounds(gains, left, np.arange(depth + 1, largest + 1)).min(-2)
        hopes = np.concatenate([masses + scatter**2, log_weights[..., depth + 1 :] + beyond], -1)
        matter = hopes > masses.max(-1, keepdims=True) - _NEGLIGIBLE
        last = int(np.flatnonzero(matter.reshape(-1, largest + 1).any(0)).max(initial=0))
        if last <= depth:
            kept = slice((largest if largest <= _SMALL_WIDTH else last) + 1)
            return masses[..., kept], scatter[..., kept]
        depth = min(2 * depth, largest)


def rough_size_probs(batch: Batch) -> np.ndarray:
    masses, _ = rough_log_masses(batch)
    spare = batch.log_weights.shape[-1] - masses.shape[-1]
    return np.pad(softmax(masses, axis=-1), [(0, 0)] * batch.numbers.ndim + [(0, spare)])
