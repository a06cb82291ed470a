"""L = U diag(λ) Uᵀ."""

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from .._numerics.batching import Position, align, pick
from .._numerics.rank import EPS, asymmetry_allowed, negativity_allowed
from .._numerics.tracing import compiled
from . import checks
from .structure import ALL, Form, Items, SpectralFunction, Structure

_MAX_UNFACTORED = 512


@compiled
def _is_orthonormal(vectors: Array, *, eps: float) -> Array:
    error = vectors.mT @ vectors - jnp.eye(vectors.shape[-1])
    return jnp.abs(error).max((-2, -1)) <= asymmetry_allowed(eps)


@compiled
def _polished(vectors: Array) -> Array:
    """Columns that are orthonormal in single precision, made so in double (Newton-Schulz)."""
    for _ in range(2):
        vectors = 1.5 * vectors - 0.5 * vectors @ (vectors.mT @ vectors)
    return vectors


@compiled
def _without_rounding(values: Array, *, eps: float) -> Array:
    """Zero for the slightly negative eigenvalues that ``eigh`` returns for a singular matrix."""
    lowest = -negativity_allowed(eps) * values.max(-1, keepdims=True)
    return jnp.where((lowest <= values) & (values < 0), 0.0, values)


class Spectral(Structure):
    """U diag(λ) Uᵀ, for ``eigenvalues`` (..., r) and orthonormal ``eigenvectors`` (..., N, r).

    >>> print(Spectral([2.0], [[0.6], [0.8]]).to_dense())
    [[0.72 0.96]
     [0.96 1.28]]
    """

    eigenvalues: Array
    eigenvectors: Array

    def __init__(self, eigenvalues: ArrayLike, eigenvectors: ArrayLike) -> None:
        values = checks.as_floats(eigenvalues, "eigenvalues", "r")
        vectors = checks.as_floats(eigenvectors, "eigenvectors", "N, r")
        if values.shape[-1] != vectors.shape[-1] or 0 in vectors.shape[-2:]:
            raise ValueError(
                f"eigenvectors of shape {vectors.shape} must have one column for each of the "
                f"{values.shape[-1]} eigenvalues, and at least one."
            )
        eps = checks.precision(eigenvectors)
        vectors = checks.require(
            _is_orthonormal(vectors, eps=eps),
            vectors,
            lambda: (
                "The columns of eigenvectors must be orthonormal. For other columns, use "
                "LowRank(eigenvectors * sqrt(eigenvalues))."
            ),
        )
        values = _without_rounding(values, eps=checks.precision(eigenvalues))
        self.eigenvalues, self.eigenvectors = align(
            eigenvalues=(checks.require_sign(values, "eigenvalues"), values.ndim - 1),
            eigenvectors=(_polished(vectors) if eps > EPS else vectors, vectors.ndim - 2),
        )

    @property
    def num_items(self) -> int:
        return self.eigenvectors.shape[-2]

    @property
    def max_rank(self) -> int:
        return self.eigenvalues.shape[-1]

    @property
    def _batch_ndim(self) -> int:
        return self.eigenvalues.ndim - 1

    @property
    def _item_cost(self) -> int:
        return self.max_rank

    def _block(self, at: Position, rows: Array, cols: Array) -> Array:
        left = pick(self.eigenvectors, at, rows) * pick(self.eigenvalues, at)
        return left @ pick(self.eigenvectors, at, cols).T

    @property
    def _form(self) -> Form | None:
        # The factor U √λ has no derivative at λ = 0, so it serves only where it saves much.
        thin = self.num_items > max(_MAX_UNFACTORED, 2 * self.max_rank)
        return Form(self.max_rank, False) if thin else None

    def _factors(self, items: Items = ALL) -> tuple[Array, None]:
        return self.eigenvectors[items] * jnp.sqrt(self.eigenvalues), None

    @property
    def _stored(self) -> bool:
        return True

    def _eigenvalues(self) -> tuple[Array, Array]:
        # The entries of L are sums, whose rounding hides eigenvalues too small for their items.
        values, squares = jax.lax.stop_gradient((self.eigenvalues, self.eigenvectors**2))
        noise = jnp.where(values > 0, 4 * self.eps * (squares @ values) @ squares, 0.0)
        return self.eigenvalues, noise

    def _eigenvectors(self) -> tuple[Array, ...]:
        return (self.eigenvectors,)

    def _curvature(self, function: SpectralFunction) -> Array:
        return jnp.zeros(jax.eval_shape(function, self.eigenvalues).shape)
