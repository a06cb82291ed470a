"""Greedy MAP for one kernel: the choice of a method, and of the room that it gets."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._numerics.rank import EPS, asymmetry_allowed, max_doubt
from ..kernels.structure import Structure
from . import shortlist
from .greedy import Goal, Verdict, over_all
from .pool import Pool
from .swaps import refined


class Plan(NamedTuple):
    widths: tuple[int, ...]  # the room for picks: each is tried if the one before is too small
    window: int | None
    swaps: bool


class Outcome(NamedTuple):
    items: Array  # in the order of picking, then -1
    report: Array  # the verdict, the number of picks, and whether the normalizer may be lost


def _is_symmetric(pool: Pool, items: Array) -> Array:
    """Whether the picks' rows of a user's kernel agree with their columns, between neighbours."""
    assert pool.kernel is not None
    block = pool.kernel._block

    def agree(pair: Array) -> Array:
        (a, b), (c, d) = block((), pair, pair)
        return jnp.abs(b - c) <= asymmetry_allowed(pool.eps) * jnp.sqrt(a * d)

    pairs = jnp.maximum(jnp.stack([items, jnp.roll(items, 1)], axis=1), 0)
    return lax.map(agree, pairs).all()


def _at_width(pool: Pool, goal: Goal, plan: Plan, width: int) -> Outcome:
    length = shortlist.length_for(pool, width, plan.window)
    plain = functools.partial(over_all, pool, goal, width, plan.window)
    if length is None:
        path, trace = plain()
    else:
        *quick, settled = shortlist.from_shortlists(pool, goal, width, plan.window, length)
        path, trace = lax.cond(settled, lambda: tuple(quick), plain)
    if plan.swaps:
        path = lax.cond(path.verdict == Verdict.DONE, refined, lambda *x: x[-1], pool, goal, path)
    valid = jnp.isfinite(pool.diagonal @ pool.weights) & ~jnp.isnan(goal.log_weights).any()
    valid &= pool.trusted or _is_symmetric(pool, path.items)
    verdict = jnp.where(valid, path.verdict, Verdict.INVALID)
    items = jnp.where(jnp.arange(width) < path.size, path.items, -1)
    items = jnp.pad(items, (0, plan.widths[-1] - width), constant_values=-1)
    doubt = trace * (10 * len(pool) * EPS + path.taken * pool.eps)  # a generous guess
    report = jnp.stack([verdict, path.taken, doubt > max_doubt(pool.eps)])
    return Outcome(items, report)


def greedy_map(kernel: Structure, log_weights: Array, given: Array | None, plan: Plan) -> Outcome:
    """For a kernel with no batch axes, log π, and first picks among which -1 is padding."""
    if given is not None:
        given = jnp.append(given[jnp.argsort(given == -1, stable=True)], -1)
    pool, goal = Pool.of(kernel), Goal(log_weights, given)
    outcome = _at_width(pool, goal, plan, plan.widths[0])
    for width in plan.widths[1:]:
        outcome = lax.cond(
            outcome.report[0] == Verdict.FULL,
            lambda _, width=width: _at_width(pool, goal, plan, width),
            lambda outcome: outcome,
            outcome,
        )
    return outcome
