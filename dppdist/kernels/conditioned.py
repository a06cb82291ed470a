"""The kernel of the other items, given that some are in the set."""

import jax.numpy as jnp
from jax import Array, lax

from .._numerics.batching import Position, member
from .._numerics.derivatives import attach, safe_sqrt
from .._numerics.determinants import cholesky, invert, pad_with_identity, solve_lower
from .._numerics.rank import singular_below
from .decomposed import Wrapper
from .structure import ALL, Items


class Conditioned(Wrapper):
    """Ω = L - L_:A L_AA⁻¹ L_A:, for A given by ``indices`` padded with -1.

    The rows of A, and of items that depend on A, are zero.
    """

    indices: Array

    @property
    def _trusted(self) -> bool:
        return True  # its rounding is on the scale of L, so it would fail a check on its own scale

    @property
    def _even(self) -> bool:
        return False

    def _without_dependents(self, rows: Array, residual: Array, before: Array) -> Array:
        free = residual > singular_below(self.eps, jnp.sum(self.indices >= 0) + 1) * before
        return attach(jnp.where(free[:, None], rows, 0.0), rows)

    def _block(self, at: Position, rows: Array, cols: Array) -> Array:
        return member(self, at)._dense()[rows[:, None], cols]

    def _dense(self) -> Array:
        matrix, present = self.kernel._dense(), self.indices >= 0
        border = jnp.where(present[:, None], matrix[self.indices], 0.0)
        corner = pad_with_identity(border[:, self.indices], present)
        # The inverse gives the derivatives, but would lose the value of a smooth kernel.
        root = solve_lower(cholesky(lax.stop_gradient(corner)), lax.stop_gradient(border))
        root = jnp.where(jnp.isfinite(root), root, 0.0)  # a singular A has no chance anyway
        schur = matrix - attach(root.T @ root, border.T @ invert(corner, self.eps)[1] @ border)
        schur = (schur + schur.T) / 2
        diagonals = jnp.diagonal(schur), jnp.diagonal(matrix)
        return self._without_dependents(self._without_dependents(schur, *diagonals).T, *diagonals)

    def _factors(self, items: Items = ALL) -> tuple[Array, Array | None]:
        factor, diagonal = self.kernel._factors()
        own = jnp.zeros(len(factor)) if diagonal is None else diagonal

        def condition(transform: Array, item: Array) -> tuple[Array, None]:
            # Potter's square root of the rank-one Schur update.
            row = jnp.where(item >= 0, factor[item], 0.0) @ transform
            pivot = row @ row + own[item]
            divisor = pivot + safe_sqrt(pivot * own[item])
            update = jnp.outer(transform @ row, row) / jnp.where(divisor > 0, divisor, 1.0)
            return transform - update, None

        reduced = factor @ lax.scan(condition, jnp.eye(factor.shape[1]), self.indices)[0]
        norms = jnp.sum(reduced**2, axis=1), jnp.sum(factor**2, axis=1)
        reduced = self._without_dependents(reduced, *norms)
        return reduced[items], None if diagonal is None else diagonal[items]
