"""Starts and jumps in size, from growing a set one item at a time.

Add each item in proportion to its Schur complement, and let T_t be their total before step t.
A sequence then has the probability det L_S / Π_t T_t. So ê_k = Π_(t<k) T_t / k! is an unbiased
estimate of e_k, with a small variance, and it takes no spectrum. A growth costs O(N W²).
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._numerics.pivoting import Pivoted, pivoted_cholesky
from .chains import choose
from .state import State, Target, factorize, is_possible

_DISPERSION = 0.25  # starts follow the size law to this power
_MAX_STARTS = 32


def grow(target: Target, key: Array, first: Array) -> tuple[Array, Array]:
    """A sequence of W items that begins with those of ``first`` (W,), and T_0, ..., T_W."""
    uniforms, items = jax.random.uniform(key, first.shape), jnp.arange(target.kernel.num_items)

    def next_item(state: Pivoted) -> Array:
        drawn = choose(jnp.cumsum(state.residual), uniforms[state.rank])
        return jnp.where(first[state.rank] >= 0, first[state.rank], drawn)

    grown = pivoted_cholesky(
        lambda j: target.kernel._block((), j[None], items)[0],
        target.diagonal,
        target.width,
        target.kernel.eps,
        choose=next_item,
    )
    return grown.pivots, jnp.append(grown.traces, grown.residual.sum())


def log_estimates(traces: Array) -> Array:
    """log ê_0, ..., log ê_W."""
    return jnp.pad(jnp.cumsum(jnp.log(traces[:-1] / jnp.arange(1, len(traces)))), (1, 0))


def _regrow(target: Target, key: Array, first: Array, power: float) -> State:
    grow_key, size_key = jax.random.split(key)
    sequence, traces = grow(target, grow_key, first)
    size = jax.random.categorical(size_key, power * (target.log_weights + log_estimates(traces)))
    return factorize(target, jnp.where(jnp.arange(target.width) < size, sequence, -1))


def start(target: Target, key: Array) -> State:
    """A possible set, with a size more spread out than the law's; if none is found, any set."""

    def attempt(carry: tuple[Array, State]) -> tuple[Array, State]:
        return carry[0] + 1, _regrow(
            target, jax.random.fold_in(key, carry[0]), nothing, _DISPERSION
        )

    nothing = jnp.full(target.width, -1)
    failed = factorize(target, nothing)._replace(log_det=jnp.array(jnp.nan, float))
    return lax.while_loop(
        lambda carry: (carry[0] < _MAX_STARTS) & ~is_possible(target, carry[1]),
        attempt,
        (jnp.zeros((), int), failed),
    )[1]


def jump(target: Target, state: State, key: Array) -> State:
    """Shuffle the set, grow it to W items, and keep the first k with weight π(k) ê_k.

    That is the exact law of k given the sequence. So this is a Gibbs step, and it crosses any gap.
    """
    order_key, key = jax.random.split(key)
    ranks = jnp.where(state.items < 0, 2.0, jax.random.uniform(order_key, state.items.shape))
    new = _regrow(target, key, state.items[jnp.argsort(ranks)], 1.0)
    return lax.cond(is_possible(target, new), lambda: new, lambda: state)
