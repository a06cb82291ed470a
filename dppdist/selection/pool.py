"""The items that a search may pick, and the cheapest way to read their entries."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..kernels.algebra import Scaled, WithQuality
from ..kernels.structure import Structure

_TIE = 1e-12  # gains this close are equal, so that rounding and the kernel's scale decide nothing


class Pool(eqx.Module):
    """n items of L_ij = √w_i K_ij √w_j. A place is a position among them, from 0 to n - 1.

    The weights w stay apart from K, so that qualities and stock-outs copy no factor.
    """

    items: Array  # (n,)
    weights: Array  # (n,)
    diagonal: Array  # (n,): that of K
    factor: Array | None  # (n, d), if K is factor factorᵀ off its diagonal
    kernel: Structure | None  # K on all items, if it is not
    eps: float = eqx.field(static=True)
    trusted: bool = eqx.field(static=True)

    @staticmethod
    def of(kernel: Structure) -> "Pool":
        """All the items of a kernel with no batch axes."""
        items, weights = jnp.arange(kernel.num_items), jnp.ones(kernel.num_items)
        while isinstance(kernel, Scaled | WithQuality):
            weights *= kernel.scale if isinstance(kernel, Scaled) else kernel.quality**2
            kernel = kernel.kernel
        if kernel._form is None:
            return Pool(
                items, weights, kernel._diagonal(), None, kernel, kernel.eps, kernel._trusted
            )
        factor, own = kernel._factors()
        diagonal = jnp.einsum("nd,nd->n", factor, factor) + (0.0 if own is None else own)
        return Pool(items, weights, diagonal, factor, None, kernel.eps, kernel._trusted)

    def __len__(self) -> int:
        return len(self.items)

    def take(self, places: Array) -> "Pool":
        parts = self.items, self.weights, self.diagonal, self.factor
        taken = jax.tree.map(lambda part: part.at[places].get(mode="promise_in_bounds"), parts)
        return Pool(*taken, self.kernel, self.eps, self.trusted)

    def column(self, place: Array) -> Array:
        """The entries of K between one place and all."""
        if self.kernel is not None:
            return self.kernel._block((), self.items[place][None], self.items)[0]
        assert self.factor is not None
        products = self.factor @ self.factor[place]
        return jnp.where(jnp.arange(len(self)) == place, self.diagonal, products)

    def first(self, among: Array) -> Array:
        """The place of the lowest item number in a mask. XLA's argmax is several times slower."""
        shift = len(self).bit_length()
        keys = self.items << shift | jnp.arange(len(self))
        return jnp.where(among, keys, 1 << 62).min() & ((1 << shift) - 1)


def tied_with(gain: Array) -> Array:
    """The least gain that counts as equal to this one."""
    return gain * (1 - _TIE)
