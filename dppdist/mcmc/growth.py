"""Starts and jumps in size, from growing a set one item at a time.

Add each item in proportion to its Schur complement, and let T_t be their total before step t. A
sequence then has the probability det L_S / Π_t T_t. For any law r on the orders of a set,

    ê_k = r(the order | S) Π_(t<k) T_t

is an unbiased estimate of e_k that takes no spectrum. It is best if r favours the orders that a
growth does. So r is an even mixture of a shuffle, which suits similar items, and a growth within S,
which suits qualities far apart. The variance still rises with k. A growth costs O(N W²).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln

from .._numerics.pivoting import Pivoted, pivoted_cholesky
from .chains import choose
from .state import State, Target, factorize, is_possible

_DISPERSION = 0.25  # starts follow the size law to this power
_MAX_STARTS = 32


class Growth(NamedTuple):
    items: Array  # (W,) in order, then -1 if the rank runs out
    log_estimates: Array  # log ê_0, ..., log ê_W
    gains: Array  # (W,): T_t - T_(t+1)
    left: Array  # T_W


def _pivot_at_random(
    column: Callable[[Array], Array], diagonal: Array, eps: float, key: Array, first: Array
) -> Pivoted:
    uniforms = jax.random.uniform(key, first.shape)

    def next_item(state: Pivoted) -> Array:
        drawn = choose(jnp.cumsum(state.residual), uniforms[state.rank])
        return jnp.where(first[state.rank] >= 0, first[state.rank], drawn)

    return pivoted_cholesky(column, diagonal, len(first), eps, choose=next_item)


def grow(target: Target, key: Array, first: Array) -> Growth:
    """A sequence of W items that begins with those of ``first`` (W,), which is padded with -1."""
    items, steps = jnp.arange(target.kernel.num_items), jnp.arange(target.width)

    def column(item: Array) -> Array:
        return target.kernel._block((), item[None], items)[0]

    grown = _pivot_at_random(column, target.diagonal, target.kernel.eps, key, first)
    found, before = grown.pivots >= 0, steps[:, None] <= steps
    squares = jnp.where(before & found, grown.rows[:, grown.pivots] ** 2, 0.0)
    within = jnp.cumsum(lax.cumsum(squares, axis=0, reverse=True), axis=1)  # T_t(first k + 1)
    chances = jnp.log(jnp.diagonal(squares)[:, None] / within)
    order = jnp.logaddexp(jnp.sum(chances, axis=0, where=before), -gammaln(steps + 2.0))
    logs = jnp.where(found, order - jnp.log(2) + jnp.cumsum(jnp.log(grown.traces)), -jnp.inf)
    return Growth(
        grown.pivots, jnp.pad(logs, (1, 0)), jnp.sum(grown.rows**2, 1), grown.residual.sum()
    )


def _regrow(target: Target, key: Array, first: Array, power: float) -> State:
    grow_key, size_key = jax.random.split(key)
    growth = grow(target, grow_key, first)
    size = jax.random.categorical(size_key, power * (target.log_weights + growth.log_estimates))
    return factorize(target, jnp.where(jnp.arange(target.width) < size, growth.items, -1))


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
    """Order the set by r, grow it to W items, and keep the first k with weight π(k) ê_k.

    That is the exact law of k given the sequence. So this is a Gibbs step, and it crosses any gap.
    """
    order_key, shuffle_key, key = jax.random.split(key, 3)
    lengths = jnp.where(state.items < 0, 0.0, 1 / state.scales)
    slots = _pivot_at_random(
        lambda slot: lengths[slot] * state.minor[slot] * lengths,
        lengths**2,
        target.kernel.eps,
        order_key,
        jnp.full(target.width, -1),
    ).pivots
    uniforms = jax.random.uniform(shuffle_key, (target.width + 1,))
    shuffled = state.items[jnp.argsort(jnp.where(state.items < 0, 2.0, uniforms[1:]))]
    first = jnp.where(uniforms[0] < 0.5, shuffled, jnp.where(slots < 0, -1, state.items[slots]))
    new = _regrow(target, key, first, 1.0)
    return lax.cond(is_possible(target, new), lambda: new, lambda: state)
