"""log P(S) = log factor(|S|) + log det L_S, for many sets."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._numerics.minors import plan_minors, planned_minors, traced_minors
from .._numerics.sets import Sets, host_indices
from .._numerics.tracing import compiled, is_concrete
from .._numerics.wide import Wide
from ..kernels.checks import MAX_DENSE
from ..kernels.dense import tabulate
from ..kernels.structure import Structure
from .supports import Observed, namespace


def _for_reading(kernel: Structure, entries: int) -> Structure:
    """The kernel as a table, if that has fewer entries than the sets will read."""
    table = math.prod(kernel.batch_shape) * kernel.num_items**2
    return tabulate(kernel) if table <= min(entries, MAX_DENSE**2 // 16) else kernel


def log_minors(kernel: Structure, owners: Any, observed: Observed, max_size: int) -> Any:
    """log det L_S, with the member ``owners`` of the kernel's batch for each set.

    The result for a set that is not valid, or is above ``max_size``, is not NaN but means nothing.
    """
    shape, cells, rows = observed.sizes.shape, None, slice(None)
    count = math.prod(shape)
    sets = jax.tree.map(lambda x: x.reshape(count, x.shape[-1]), observed.sets)
    if math.prod(kernel.batch_shape) != 1:
        own_shape, shape = shape, np.broadcast_shapes(shape, owners.shape)
        cells = namespace(owners).broadcast_to(owners, shape).ravel()
        if math.prod(shape) != count:
            rows = np.broadcast_to(np.arange(count).reshape(own_shape), shape).ravel()
    if math.prod(shape) == 0:
        return np.zeros(shape)
    if not is_concrete(sets):
        # Sizes are not known yet. Pairs are as few entries as a table could pay for.
        kernel = _for_reading(kernel, 16 * math.prod(shape))
        sets = jax.tree.map(lambda x: x[rows], sets)
        return traced_minors(kernel, sets, cells, max_size=max_size).reshape(shape)
    if observed.sizes.max() > max_size:
        sets = Sets(sets.present & (observed.sizes.reshape(-1, 1) <= max_size), sets.labels)
    plan = plan_minors(host_indices(sets)[rows], cells, coarse=is_concrete(kernel))
    return planned_minors(_for_reading(kernel, plan.entries), plan, cells).reshape(shape)


@compiled
def _log_factors(factor: Wide) -> Array:
    """The logarithms in one row, and -inf at the end for whatever is outside the support."""
    return jnp.append(factor.log().ravel(), -jnp.inf)


def log_factors(factor: Wide, owners: Any, sizes: Any, max_size: int) -> Any:
    """log factor(size), where ``owners`` index the batch of factors, or are -1."""
    xp = namespace(owners, sizes)
    length = factor.mantissa.shape[-1]
    valid = (sizes >= 0) & (sizes <= max_size) & (owners >= 0)
    places = xp.where(valid, owners * length + xp.minimum(sizes, length - 1), factor.mantissa.size)
    logs = _log_factors(factor)
    return np.asarray(logs)[places] if is_concrete(logs, places) else _take(logs, places)


@compiled
def _take(values: Array, places: Array) -> Array:
    return values[places]
