"""Running a function of one draw, full of short data-dependent loops, over many draws."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.custom_batching import sequential_vmap

_CHUNK_ENTRIES = 2**25
# Larger operations hide the cost of their dispatch, and XLA may hand them to a library.
_MAX_KERNEL_ENTRIES = 2**20


def _as_one_kernel(function: Callable[..., Array], *operands: Any) -> Array:
    """`function(*operands)`, compiled to one native CPU function.

    Dispatching small operations one by one makes a draw 4 to 10 times slower. From jax 0.12 on,
    XLA merges such loops by itself; before, it takes the attributes below to make it do so. They
    change no result, but `function` must not sort, scatter or call a library such as LAPACK.
    """
    if jax.__version_info__ >= (0, 12):
        return function(*operands)

    from jax.experimental.xla_metadata import set_xla_metadata

    # jax 0.10 aborts on such a function if it has an argument that it does not read. So the
    # barriers keep constants from being moved inside, and it returns an entry of each argument.
    @jax.jit
    def kernel(operands: Any) -> tuple[Array, list[Array]]:
        return function(*operands), [leaf[(0,) * leaf.ndim] for leaf in jax.tree.leaves(operands)]

    result, entries = kernel(lax.optimization_barrier(operands))
    result = set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier((result, entries))[0]


def _is_partitioned(*operands: Any) -> bool:
    """Whether XLA may add communication between devices, which one kernel cannot hold."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands))
    return any(mesh.auto_axes or mesh.explicit_axes for mesh in meshes)


def map_draws(
    draw_one: Callable[..., Array], shared: Any, keys: Array, sizes: Array, entries: int
) -> Array:
    """Stack `draw_one(shared, keys[b], sizes[b])`; one draw works on `entries` numbers.

    A CPU makes one draw after another, also under `vmap`: each stays in cache, and stops as soon
    as it is done. An accelerator makes them in lockstep, in chunks of bounded memory.
    """

    def loop(shared: Any, keys: Array, sizes: Array, chunk: int | None = None) -> Array:
        return lax.map(lambda row: draw_one(shared, *row), (keys, sizes), batch_size=chunk)

    one_kernel = entries <= _MAX_KERNEL_ENTRIES and not _is_partitioned(shared, keys, sizes)
    in_turn = partial(_as_one_kernel, loop) if one_kernel else loop
    in_lockstep = partial(loop, chunk=min(max(_CHUNK_ENTRIES // entries, 1), len(sizes)))
    return lax.platform_dependent(
        shared, keys, sizes, cpu=sequential_vmap(in_turn), default=in_lockstep
    )
