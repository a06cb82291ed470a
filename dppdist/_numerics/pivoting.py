"""Pivoted Cholesky factorization, reading one column of the kernel at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .arrays import first_max
from .rank import singular_below


class Pivoted(NamedTuple):
    rank: Array
    rows: Array  # (width, N): the transposed factor, zero from row `rank` on
    pivots: Array  # (width,): the items in the order chosen, then -1
    residual: Array  # (N,): the diagonal that is left; zero for the pivots and dependent items
    traces: Array  # (width,): the trace that was left before each step, then 0
    dropped: Array  # (N,): what the rank rule may have cut from each dependent item


def schur_update(
    column: Array, residual: Array, pivot: Array, cut: Array
) -> tuple[Array, Array, Array]:
    """Eliminate ``pivot``, given its ``column`` of a Schur complement with diagonal ``residual``.

    Returns the factor's new row, the new diagonal with zeros for what falls to ``cut``, and that
    diagonal before the cut.
    """
    row = column / jnp.sqrt(residual[pivot])
    active, raw = residual > 0, residual - row**2
    bound = jnp.sqrt(residual + cut)  # holds for every valid kernel
    kept = active & ~(raw <= cut) & (jnp.arange(len(row)) != pivot)
    return jnp.where(active, jnp.clip(row, -bound, bound), 0.0), jnp.where(kept, raw, 0.0), raw


def pivoted_cholesky(
    column: Callable[[Array], Array],
    diagonal: Array,
    width: int,
    eps: float,
    tol: ArrayLike = 0.0,
    choose: Callable[[Pivoted], Array] = lambda state: first_max(state.residual),
    proceed: Callable[[Pivoted], ArrayLike] = lambda state: True,
) -> Pivoted:
    """Take pivots until the trace left is at most ``tol``, or ``proceed`` says no. No derivatives.

    An item counts as dependent by its own diagonal entry, so one of tiny quality is kept.
    """

    def unfinished(state: Pivoted) -> Array:
        return (state.rank < width) & (state.residual.sum() > tol) & proceed(state)

    def step(state: Pivoted) -> Pivoted:
        pivot = choose(state).astype(int)
        cut = singular_below(eps, state.rank + 2) * diagonal
        schur = column(pivot) - state.rows[:, pivot] @ state.rows
        row, residual, raw = schur_update(schur, state.residual, pivot, cut)
        spent = (state.residual > 0) & (raw <= cut)
        dropped = jnp.where(spent, jnp.abs(raw) + eps * diagonal, state.dropped)
        return Pivoted(
            state.rank + 1,
            state.rows.at[state.rank].set(row),
            state.pivots.at[state.rank].set(pivot),
            residual,
            state.traces.at[state.rank].set(state.residual.sum()),
            dropped.at[pivot].set(0.0),
        )

    start = Pivoted(
        jnp.zeros((), int),
        jnp.zeros((width, len(diagonal))),
        jnp.full(width, -1),
        jnp.maximum(diagonal, 0.0),
        jnp.zeros(width),
        jnp.maximum(-diagonal, 0.0),
    )
    return lax.while_loop(unfinished, step, start)
