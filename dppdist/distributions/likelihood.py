"""log P(S) = log factor(|S|) + log det L_S, for many sets."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._numerics.minors import add_planned_minors, plan_minors, traced_minors
from .._numerics.sets import Sets, distinct_rows, host_indices
from .._numerics.tracing import compiled, is_concrete, on_device, take
from .._numerics.wide import Wide
from ..kernels.dense import tabulate
from ..kernels.structure import Structure
from .supports import Observed, namespace

_MAX_TABLE = 1 << 25


def _for_reading(kernel: Structure, entries: int) -> Structure:
    """The kernel as a table, if that has fewer entries than the sets will read."""
    table = math.prod(kernel.batch_shape) * kernel.num_items**2
    return tabulate(kernel) if table <= min(entries, _MAX_TABLE) else kernel


@compiled
def _log_factors(factor: Wide) -> Array:
    """The logarithms in one row, and -inf at the end for whatever is outside the support."""
    return jnp.append(factor.log().ravel(), -jnp.inf)


def log_probs(
    kernel: Structure,
    kernel_owners: Any,
    factor: Wide,
    factor_owners: Any,
    observed: Observed,
    max_size: int,
) -> Array:
    """One result for each of the values and owners, broadcast together.

    The owners are flat indices into the batches of the kernel and of the factors; -1 is a bad
    index. A ``factor`` of length one serves all sizes.
    """
    own_shape, length = observed.sizes.shape, factor.mantissa.shape[-1]
    shape = np.broadcast_shapes(own_shape, factor_owners.shape)
    if math.prod(shape) == 0:
        return on_device(np.zeros(shape))

    def by_row(array: Any) -> Any:
        return namespace(array).broadcast_to(array, shape).ravel()

    xp, sizes = namespace(factor_owners, observed.sizes), observed.sizes
    valid = (sizes >= 0) & (sizes <= max_size) & (factor_owners >= 0)
    places = factor_owners * length + xp.minimum(sizes, length - 1)
    places = by_row(xp.where(valid, places, factor.mantissa.size))
    cells = None if math.prod(kernel.batch_shape) == 1 else by_row(kernel_owners)
    sets = jax.tree.map(lambda x: x.reshape(sizes.size, x.shape[-1]), observed.sets)
    repeats = by_row(np.arange(sizes.size).reshape(own_shape)) if len(places) > sizes.size else None

    if not is_concrete(sets):
        if repeats is not None:
            sets = jax.tree.map(lambda x: x[repeats], sets)
        kernel = _for_reading(kernel, 16 * len(places))  # a guess, since the sizes are not known
        minors = traced_minors(kernel, sets, cells, max_size=max_size)
        return (minors + take(_log_factors(factor), places)).reshape(shape)

    if sizes.max() > max_size:  # these have no chance, so they should have no cost
        sets = Sets(sets.present & (sizes.reshape(-1, 1) <= max_size), sets.labels)
    indices, merged = host_indices(sets), None
    if repeats is not None:
        indices = indices[repeats]
    if is_concrete(places):
        # The place of the factor also tells the member of the batch.
        first, merged = distinct_rows(np.column_stack([indices, places]))
        indices, places, cells = jax.tree.map(lambda x: x[first], (indices, places, cells))
    plan = plan_minors(indices, coarse=is_concrete(kernel))
    kernel = _for_reading(kernel, plan.entries)
    logs = add_planned_minors(take(_log_factors(factor), places), kernel, plan, cells)
    return on_device((logs if merged is None else take(logs, merged)).reshape(shape))
