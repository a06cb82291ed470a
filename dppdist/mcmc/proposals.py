"""Proposals for a subset whose density is a black box.

A set is a sorted vector of item numbers, padded with N, so that no move costs N operations.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax, random
from jax.scipy.special import gammaln

_SWAP_SHARE, _JUMP_SHARE = 0.4, 0.2  # the rest adds or deletes one item


class Proposals(NamedTuple):
    """Moves among the subsets of ``num_items`` items with ``min_size`` to ``max_size`` members."""

    num_items: int
    min_size: int
    max_size: int

    def draw(self, key: Array, items: Array) -> tuple[Array, Array]:
        """A new set, and log q(new → old) - log q(old → new)."""
        size_key, item_key = random.split(key)
        size = jnp.sum(items < self.num_items)
        if self.min_size == self.max_size:
            return self._edit(item_key, items, True, True), jnp.zeros(())

        kind, place = random.uniform(size_key, (2,))
        swap, jump = kind < _SWAP_SHARE, kind > 1 - _JUMP_SHARE
        far = self.min_size + (place * (self.max_size - self.min_size)).astype(int)
        up = (size == self.min_size) | ((size < self.max_size) & (place < 0.5))
        target = jnp.select([swap, jump], [size, far + (far >= size)], size + 2 * up - 1)

        def edit(i: Array, items: Array) -> Array:
            return self._edit(random.fold_in(item_key, i), items, target <= size, target >= size)

        # A jump's size is a symmetric choice. A step's is not, since it turns back at the ends.
        turn = jnp.where(jump, 0.0, jnp.log(self._neighbours(size) / self._neighbours(target)))
        moved = lax.fori_loop(0, jnp.maximum(abs(target - size), 1), edit, items)
        return moved, turn + self._log_count(target) - self._log_count(size)

    def _neighbours(self, size: Array) -> Array:
        return jnp.where((size == self.min_size) | (size == self.max_size), 1.0, 2.0)

    def _log_count(self, size: Array) -> Array:
        """log C(N, size), up to a constant."""
        return -gammaln(size + 1.0) - gammaln(self.num_items - size + 1.0)

    def _edit(self, key: Array, items: Array, delete: Array | bool, add: Array | bool) -> Array:
        """Delete a uniform member, add a uniform outsider, or both. Stay if there is none."""
        n, places, present = self.num_items, jnp.arange(len(items)), items < self.num_items
        size = present.sum()
        leaver, rank = (random.uniform(key, (2,)) * jnp.stack([size, n - size])).astype(int)
        # items - places counts the outsiders below each member.
        newcomer = (rank + jnp.sum(present & (items - places <= rank))).astype(items.dtype)
        later = jnp.pad(items[1:], (0, 1), constant_values=n)
        fewer = jnp.where(delete & (places >= leaver), later, items)
        earlier = jnp.pad(fewer[:-1], (1, 0))
        edited = jnp.where(add, jnp.maximum(earlier, jnp.minimum(fewer, newcomer)), fewer)
        return jnp.where((delete & (size == 0)) | (add & (size == n)), items, edited)
