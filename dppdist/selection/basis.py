"""A set of items in a fixed number of slots, factorized so that one can join or leave in O(W n).

Think of the items as vectors whose inner products are K. The set spans some of W orthonormal
directions, and each empty slot holds one of the others in reserve.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._numerics.pivoting import schur_update
from .._numerics.rank import negativity_allowed, singular_below
from .pool import Pool

MARGIN = 2.0  # on the rank rule, so that log_prob agrees although it rounds differently
_MANY_ENTRIES = 1 << 15
_ROWS_AT_ONCE = 8


class Basis(NamedTuple):
    rows: Array  # (W, n): every place's coordinates along the directions
    duals: Array  # (W, W): for each slot, a column that is orthogonal to the other slots' items
    residual: Array  # (n,): the Schur complements, det K_(S + i) / det K_S
    size: Array
    trace: Array  # of the inverse of K_S scaled to a unit diagonal, which is dualsᵀ duals
    valid: Array  # whether the entries read so far suit a kernel

    @staticmethod
    def empty(pool: Pool, width: int) -> "Basis":
        valid = jnp.asarray(pool.trusted or pool.diagonal.min() >= 0)
        rows = jnp.zeros((width, len(pool)))
        return Basis(rows, jnp.eye(width), pool.diagonal, jnp.int64(0), jnp.float64(0), valid)


class Candidate(NamedTuple):
    """What a step needs to know of the next item. Read later, it would make XLA copy the rows."""

    place: Array
    coordinates: Array  # (W,)
    coefficients: Array  # (W,): of its projection on the slots' items, scaled to unit length
    trace: Array  # if it joins

    @staticmethod
    def at(pool: Pool, basis: Basis, place: Array) -> "Candidate":
        """For one place, or for a vector of them."""
        coordinates = basis.rows[:, place]
        coefficients = jnp.tensordot(basis.duals, coordinates, (0, 0))
        rise = (jnp.sum(coefficients**2, 0) + pool.diagonal[place]) / basis.residual[place]
        return Candidate(place, coordinates, coefficients, basis.trace + rise)


def is_regular(pool: Pool, trace: Array, size: Array, margin: Array | float = MARGIN) -> Array:
    """The rank rule of ``log_prob``."""
    return trace * margin * singular_below(pool.eps, size) < 1


def screened(pool: Pool, basis: Basis) -> Array:
    """The residual, with zero for every item that the rank rule keeps from joining."""
    traces = Candidate.at(pool, basis, jnp.arange(len(pool))).trace
    return jnp.where(is_regular(pool, traces, basis.size + 1), basis.residual, 0.0)


def _projections(basis: Basis, coordinates: Array) -> Array:
    """coordinates @ rows, without reading the rows past the size, which must be zero."""
    width = len(coordinates)
    if basis.rows.size < _MANY_ENTRIES or width < 4 * _ROWS_AT_ONCE:
        return coordinates @ basis.rows
    padded = jnp.pad(coordinates, (0, _ROWS_AT_ONCE))

    def add(index: Array, total: Array) -> Array:
        for row in range(_ROWS_AT_ONCE):
            slot = index * _ROWS_AT_ONCE + row
            total += padded[slot] * lax.dynamic_index_in_dim(basis.rows, slot, keepdims=False)
        return total

    return lax.fori_loop(0, -(-basis.size // _ROWS_AT_ONCE), add, jnp.zeros_like(basis.residual))


def _plus_outer(rows: Array, direction: Array, row: Array) -> Array:
    """As a loop, since XLA would compute ``row`` anew for each of the rows."""

    def add(slot: Array, rows: Array) -> Array:
        changed = lax.dynamic_index_in_dim(rows, slot, keepdims=False) + direction[slot] * row
        return lax.dynamic_update_index_in_dim(rows, changed, slot, 0)

    return lax.fori_loop(0, len(rows), add, rows)


def joined(pool: Pool, basis: Basis, new: Candidate, slot: Array, *, in_order: bool) -> Basis:
    """With an item in an empty slot. ``in_order`` says that none has ever left: a Cholesky step."""
    place, valid = new.place, basis.valid
    cut = singular_below(pool.eps, basis.size + 2) * pool.diagonal
    explained = _projections(basis, new.coordinates) if in_order else new.coordinates @ basis.rows
    schur = pool.column(place) - explained
    row, residual, raw = schur_update(schur, basis.residual, place, cut)
    here = jnp.arange(len(basis.duals)) == slot
    dual = jnp.where(here, jnp.sqrt(pool.diagonal[place]), -new.coefficients)
    dual /= jnp.sqrt(basis.residual[place])
    if not pool.trusted:
        slack = negativity_allowed(pool.eps) * (basis.size + 1) * new.trace
        valid &= (raw >= -slack * pool.diagonal).all()
    if in_order:
        rows = lax.dynamic_update_index_in_dim(basis.rows, row, slot, 0)
        duals = lax.dynamic_update_index_in_dim(basis.duals, dual, slot, 0)
    else:
        rows = _plus_outer(basis.rows, basis.duals[:, slot], row)
        duals = basis.duals + jnp.outer(basis.duals[:, slot], dual - here)
    return Basis(rows, duals, residual, basis.size + 1, new.trace, valid)


def own_direction(basis: Basis, slot: Array) -> Array:
    """The direction that the set spans only thanks to this slot."""
    return basis.duals[:, slot] / jnp.linalg.norm(basis.duals[:, slot])


def vacated(basis: Basis, slot: Array, filled: Array) -> Basis:
    """With an empty slot, which may have been ``filled``."""
    direction, here = own_direction(basis, slot), jnp.arange(len(basis.duals)) == slot
    row, size = direction @ basis.rows, basis.size - filled
    duals = basis.duals - direction[:, None] * (direction @ basis.duals)
    duals = jnp.where(here, direction[:, None], duals)
    trace = jnp.sum(duals**2) - (len(duals) - size)
    rows = basis.rows - direction[:, None] * row
    return Basis(rows, duals, basis.residual + row**2, size, trace, basis.valid)
