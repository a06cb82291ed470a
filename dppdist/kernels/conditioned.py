"""The kernel of the other items, given that some are in the set."""

import jax.numpy as jnp
from jax import Array, lax

from .._numerics.batching import Position, member, pick
from .._numerics.derivatives import attach, safe_sqrt
from .._numerics.determinants import cholesky, invert, pad_with_identity, solve_lower
from .._numerics.rank import singular_below
from .decomposed import Wrapper
from .structure import ALL, Items, Structure


class Conditioned(Wrapper):
    """Ω = L - L_:A L_AA⁻¹ L_A:, for A given by ``indices`` padded with -1.

    The rows of A, and of items that depend on A, are zero.
    """

    indices: Array

    @staticmethod
    def on(kernel: Structure, indices: Array) -> Structure:
        return Conditioned(kernel, indices) if indices.shape[-1] else kernel

    @property
    def _hides_rounding(self) -> bool:
        return True

    @property
    def _trusted(self) -> bool:
        return True  # its rounding is on the scale of L, so it would fail a check on its own scale

    @property
    def _even(self) -> bool:
        return False

    def _is_free(self, residual: Array, before: Array) -> Array:
        items = jnp.arange(self.num_items)
        free = residual > singular_below(self.eps, jnp.sum(self.indices >= 0) + 1) * before
        return free & (items != self.indices[:, None]).all(0)

    def _whitened(self, border: Array) -> Array:
        """C⁻¹ L_A:, where C is the Cholesky factor of L_AA. Not for differentiation."""
        border = lax.stop_gradient(border)
        corner = pad_with_identity(border[:, self.indices], self.indices >= 0)
        root = solve_lower(cholesky(corner), border)
        return jnp.where(jnp.isfinite(root), root, 0.0)  # a singular A has no chance anyway

    def _for_chains(self) -> "Downdated":
        items, diagonal = jnp.arange(self.num_items), self.kernel._diagonal()
        border = self.kernel._block((), jnp.maximum(self.indices, 0), items)
        root = self._whitened(jnp.where(self.indices[:, None] >= 0, border, 0.0))
        free = self._is_free(diagonal - jnp.sum(root**2, axis=0), diagonal)
        return Downdated(self.kernel, root.T, free)

    def _diagonal(self) -> Array:
        return self._for_chains()._diagonal()

    def _is_singular(self, indices: Array) -> Array:
        given = jnp.broadcast_to(self.indices[:, None], (len(self.indices), indices.shape[1]))
        return self.kernel._is_singular(jnp.concatenate([given, indices]))

    def _block(self, at: Position, rows: Array, cols: Array) -> Array:
        return member(self, at)._dense()[rows[:, None], cols]

    def _dense(self) -> Array:
        matrix, present = self.kernel._dense(), self.indices >= 0
        border = jnp.where(present[:, None], matrix[self.indices], 0.0)
        inverse = invert(pad_with_identity(border[:, self.indices], present), self.eps)[1]
        # The inverse gives the derivatives, but would lose the value of a smooth kernel.
        root = self._whitened(border)
        schur = matrix - attach(root.T @ root, border.T @ inverse @ border)
        schur = (schur + schur.T) / 2
        free = self._is_free(jnp.diagonal(schur), jnp.diagonal(matrix))
        return attach(jnp.where(free[:, None] & free, schur, 0.0), schur)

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
        free = self._is_free(jnp.sum(reduced**2, axis=1), jnp.sum(factor**2, axis=1))
        outside = (jnp.arange(self.num_items) != self.indices[:, None]).all(0)
        reduced = attach(jnp.where(free[:, None], reduced, 0.0), reduced * outside[:, None])
        return reduced[items], None if diagonal is None else (diagonal * outside)[items]


class Downdated(Wrapper):
    """`Conditioned` as L - R Rᵀ on the ``free`` items, with the ``root`` R of shape (N, w)."""

    root: Array
    free: Array

    @property
    def _form(self) -> None:
        return None

    @property
    def _item_cost(self) -> int:
        return self.kernel._item_cost + self.root.shape[-1]

    def _block(self, at: Position, rows: Array, cols: Array) -> Array:
        update = pick(self.root, at, rows) @ pick(self.root, at, cols).T
        free = pick(self.free, at, rows)[:, None] & pick(self.free, at, cols)
        return jnp.where(free, self.kernel._block(at, rows, cols) - update, 0.0)
