"""Running several chains on one target."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from .._numerics.native import as_one_kernel
from .chains import Chain
from .growth import jump
from .state import State, Target, factorize

REFRESH = 256  # steps after which a state is computed afresh, so that rounding cannot add up


class Run(NamedTuple):
    states: State  # one for each chain
    age: Array  # steps since the last refresh


def _walk_all(chain: Chain, target: Target, states: State, noise: Any, steps: Array) -> State:
    """Each chain takes ``steps`` steps, with its row of the noise."""

    def walk(target: Target, steps: Array, state: State, noise: Any) -> State:
        def step(i: Array, state: State) -> State:
            return chain.move(target, state, jax.tree.map(lambda x: x[i], noise))

        return lax.fori_loop(0, steps, step, state)

    def in_turn(target: Target, steps: Array, states: State, noise: Any) -> State:
        return lax.map(lambda row: walk(target, steps, *row), (states, noise))

    # A CPU is fastest on one chain after another, which skips the updates that are rejected.
    on_cpu: Any = in_turn
    if chain.local and target.kernel._trusted:  # a user's code may hold what one kernel cannot
        entries = 64 * target.width * (target.width + target.kernel._item_cost)
        on_cpu = functools.partial(as_one_kernel, in_turn, entries)
    in_lockstep = jax.vmap(walk, (None, None, 0, 0))
    return lax.platform_dependent(
        target, steps, states, noise, cpu=sequential_vmap(on_cpu), default=in_lockstep
    )


def advance(
    chain: Chain,
    target: Target,
    run: Run,
    key: Array,
    steps: Array,
    block: int,
    jumps: bool = False,
    paired: bool = False,
) -> Run:
    """Take ``steps`` steps, in blocks that each begin with a jump if there are ``jumps``.

    If ``paired``, the second half of the chains gets the random numbers of the first.
    """
    count = len(run.states.size)

    def refreshed(run: Run) -> Run:
        return Run(lax.map(lambda items: factorize(target, items), run.states.items), 0 * run.age)

    def take_block(index: Array, run: Run) -> Run:
        move_key, jump_key = jax.random.split(jax.random.fold_in(key, index))
        states, age = lax.cond(run.age >= REFRESH, refreshed, lambda run: run, run)
        if jumps:  # one chain at a time, since each holds W x N numbers
            keys = jax.random.split(jump_key, count)
            states = lax.map(lambda x: jump(target, *x), (states, keys))
        noise = chain.noise(target, move_key, (count // 2 if paired else count, block))
        if paired:
            noise = jax.tree.map(lambda x: jnp.concatenate([x, x]), noise)
        taken = jnp.minimum(block, steps - index * block)
        return Run(_walk_all(chain, target, states, noise, taken), age + taken)

    return lax.fori_loop(0, -(-steps // block), take_block, run)
