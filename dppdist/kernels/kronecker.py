"""L = A ⊗ B."""

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from .._numerics.batching import Position, align
from .._numerics.spectra import Need
from .base import Kernel
from .checks import require_dense_fits
from .coercion import as_structure
from .structure import SpectralFunction, Structure


class Kronecker(Structure):
    """a ⊗ b, for items on a grid: item i · b.num_items + j is row i and column j.

    Only the factors are ever decomposed.

    >>> from dppdist.kernels import RBF
    >>> side = RBF(jnp.arange(128.0), 3.0)
    >>> Kronecker(side, side).num_items
    16384
    """

    a: Structure
    b: Structure

    def __init__(self, a: Kernel | ArrayLike, b: Kernel | ArrayLike) -> None:
        a, b = as_structure(a), as_structure(b)
        self.a, self.b = align(a=(a, a._batch_ndim), b=(b, b._batch_ndim))

    @property
    def num_items(self) -> int:
        return self.a.num_items * self.b.num_items

    @property
    def max_rank(self) -> int:
        return self.a.max_rank * self.b.max_rank

    @property
    def _batch_ndim(self) -> int:
        return self.a._batch_ndim

    @property
    def _parts(self) -> tuple[Structure, ...]:
        return self.a, self.b

    def _block(self, at: Position, rows: Array, cols: Array) -> Array:
        n = self.b.num_items
        return self.a._block(at, rows // n, cols // n) * self.b._block(at, rows % n, cols % n)

    def _dense(self) -> Array:
        require_dense_fits(self.num_items)
        return jnp.kron(self.a._dense(), self.b._dense())

    @property
    def _stored(self) -> bool:
        return self.a._stored and self.b._stored

    @property
    def _cheap_spectrum(self) -> bool:
        return True

    @property
    def _spectrum_cost(self) -> int:
        return self.a._spectrum_cost + self.b._spectrum_cost + self.num_items

    def _decompose(self, need: Need) -> Structure:
        need = Need(need.top, 0.0)  # a floor on the products says nothing of one factor
        return Kronecker(self.a._decompose(need), self.b._decompose(need))

    def _eigenvalues(self) -> tuple[Array, Array]:
        (a, noise_a), (b, noise_b) = self.a._eigenvalues(), self.b._eigenvalues()
        return jnp.kron(a, b), jnp.kron(noise_a, b + noise_b) + jnp.kron(a, noise_b)

    def _eigenvectors(self) -> tuple[Array, ...]:
        return self.a._eigenvectors() + self.b._eigenvectors()

    def _curvature(self, function: SpectralFunction) -> Array:
        a, b = self.a._eigenvalues()[0], self.b._eigenvalues()[0]
        of_a = self.a._curvature(lambda values: function(jnp.kron(values, b)))
        return of_a + self.b._curvature(lambda values: function(jnp.kron(a, values)))
