"""The laws that chains are run on, for a batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._numerics.batching import WORKSPACE, over_batch
from .._numerics.tracing import eagerly
from ..kernels import checks
from ..kernels.structure import Structure
from ..mcmc.state import Target

MAX_WIDTH = 2048


class Batch(NamedTuple):
    """Targets, as a kernel and log-weights with the same batch axes, and a number for each."""

    kernel: Structure
    log_weights: Any
    numbers: Any

    def narrowed(self, width: int) -> "Batch":
        """With ``width`` slots."""
        with eagerly(self.log_weights):
            spare = [(0, 0)] * self.numbers.ndim + [(0, 1)]
            logs = jnp.pad(self.log_weights, spare, constant_values=-jnp.inf)
            return self._replace(log_weights=logs[..., : width + 1])


def over_targets(function: Any, batch: Batch, key: Array, extra: Any = None) -> Any:
    """function(target, key, extra) for each member, in turn."""

    def apply(one: tuple[Batch, Any]) -> Any:
        (kernel, log_weights, number), extra = lax.stop_gradient(one)
        return function(Target(kernel, log_weights), jax.random.fold_in(key, number), extra)

    return over_batch(apply, (batch, extra), batch.numbers.ndim, WORKSPACE)


def require_room(width: int, num_items: int) -> None:
    if width > MAX_WIDTH or width * num_items > checks.MAX_DENSE**2:
        raise ValueError(
            f"A chain on sets of up to {width:,} out of {num_items:,} items is past the limits of "
            f"{MAX_WIDTH:,} items and {checks.MAX_DENSE**2:,} for the product. Use a GDPP with a "
            "smaller max_size; under tracing, that alone bounds the size."
        )
