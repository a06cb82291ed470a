"""Running a function of one draw, full of short data-dependent loops, over many draws."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata

Shared = TypeVar("Shared")
DrawOne = Callable[[Shared, Array, Array], Array]

_CHUNK_ENTRIES = 2**25


def _in_one_kernel(draw_one: DrawOne[Shared], shared: Shared, keys: Array, sizes: Array) -> Array:
    """One draw after another, so that each stays in cache and stops as soon as it is done.

    XLA's CPU runtime dispatches every operation apart, at a cost above that of the operations
    here. The attributes, which XLA itself puts on small loops, make it compile the whole call
    to one native function. They change the speed only, but such a function cannot hold a sort,
    a scatter or a LAPACK call.
    """

    @jax.jit
    def loop(shared: Shared, keys: Array, sizes: Array) -> Array:
        return lax.map(lambda row: draw_one(shared, *row), (keys, sizes))

    @sequential_vmap
    def kernel(shared: Shared, keys: Array, sizes: Array) -> Array:
        rows = loop(shared, keys, sizes)
        return set_xla_metadata(rows, xla_cpu_small_call="true", inlineable="false")

    return kernel(shared, keys, sizes)


def _in_lockstep(
    draw_one: DrawOne[Shared], entries: int, shared: Shared, keys: Array, sizes: Array
) -> Array:
    """Many draws at a time, as an accelerator needs, in equal chunks of bounded memory."""
    chunk = min(max(_CHUNK_ENTRIES // entries, 1), len(sizes))
    return lax.map(lambda row: draw_one(shared, *row), (keys, sizes), batch_size=chunk)


def map_draws(
    draw_one: DrawOne[Shared], shared: Shared, keys: Array, sizes: Array, entries: int
) -> Array:
    """Stack `draw_one(shared, keys[b], sizes[b])`; one draw works on `entries` numbers."""
    return lax.platform_dependent(
        shared,
        keys,
        sizes,
        cpu=partial(_in_one_kernel, draw_one),
        default=partial(_in_lockstep, draw_one, entries),
    )
