"""The subsets of one segment, given its kernels Ω (M, n, n): to draw from, or to rank.

A short segment has all its minors listed. A long one goes by the spectrum, and only the subsets
that a greedy search meets are ranked.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from .. import sampling
from .._numerics.arrays import diagonal_of
from .._numerics.pivoting import pivoted_cholesky
from .._numerics.rank import singular_below
from .._numerics.sets import to_masks
from .._numerics.spectra import Need
from ..kernels.dense import Entries
from ..kernels.stacks import usable_log_polynomials
from ..kernels.structure import Structure
from ..mcmc.chains import choose
from .factors import Conditionals
from .model import Course, Model
from .ranks import clear_of_rounding
from .segments import MAX_ENUMERATED


@functools.cache
def all_subsets(n: int) -> np.ndarray:
    """(2ⁿ, n) masks, in which item j is bit j of the row's number."""
    return (np.arange(1 << n)[:, None] >> np.arange(n)) % 2 == 1


def _all_minors(matrix: Array, cuts: Array) -> Array:
    """Each item doubles the subsets: without it, or eliminated (Griffin and Tsatsomeros 2006)."""
    stack, minors = matrix[..., None], jnp.ones(1)
    for cut in cuts:
        pivot, row, rest = stack[0, 0], stack[0, 1:], stack[1:, 1:]
        scaled = jnp.where(pivot > cut, row / pivot, 0.0)
        minors = jnp.concatenate([minors, jnp.where(pivot > cut, minors * pivot, 0.0)])
        stack = jnp.concatenate([rest, rest - row[:, None] * scaled], axis=-1)
    return minors


class Listed(NamedTuple):
    log_polynomials: Array  # (M, n + 1); NaN for a size that is impossible or lost to rounding
    minors: Array  # (M, 2ⁿ), on any scale
    totals: Array  # (M, n + 1): their sums by size

    @staticmethod
    def of(omegas: Array, diagonals: Array, eps: float) -> "Listed":
        n = omegas.shape[-1]
        by_size = (all_subsets(n).sum(1) == np.arange(n + 1)[:, None]).astype(float)

        def listed(omega: Array, diagonal: Array) -> Listed:
            scale = jnp.maximum(diagonal_of(omega).max(), 1e-300)
            minors = _all_minors(omega / scale, singular_below(eps, n) * diagonal / scale)
            totals = by_size @ minors
            logs = jnp.log(totals) + np.arange(n + 1) * jnp.log(scale)
            logs = clear_of_rounding(logs, diagonal, eps)
            usable = jnp.where(np.tri(n + 1, dtype=bool), ~jnp.isnan(logs), True).all(1)
            return Listed(jnp.where(usable, logs, jnp.nan), minors, totals)

        return jax.vmap(listed)(omegas, diagonals)

    @property
    def sizes(self) -> np.ndarray:
        return all_subsets(self.totals.shape[1] - 1).sum(1)

    def mask(self, index: Array) -> Array:
        return (index[..., None] >> np.arange(self.totals.shape[1] - 1)) % 2 == 1

    def minor(self, mask: Array) -> Array:
        """(M,): det Ω_x, which may be out of a float's range."""
        size = mask.sum()
        own = self.minors[:, mask @ (1 << np.arange(len(mask)))]
        return own / self.totals[:, size] * jnp.exp(self.log_polynomials[:, size])

    def scores(self, log_chances: Array) -> Array:
        """Numbers that rise with the probability, given the log-chance of each kernel and size."""
        factors = jnp.where(
            jnp.isnan(self.log_polynomials), 0.0, jnp.exp(log_chances) / self.totals
        )
        chances = jnp.sum(factors[:, self.sizes] * self.minors, axis=0)
        return jnp.where(chances > 0, chances, -jnp.inf)

    def draw(self, key: Array, kernel: Array, size: Array) -> Array:
        weights = jnp.where(self.sizes == size, self.minors[kernel], 0.0)
        # In two stages, since a cumulative sum over all would cost more than the minors.
        rows = weights.reshape(1 << (self.totals.shape[1] // 2), -1)
        first, second = jax.random.uniform(key, (2,))
        row = choose(jnp.cumsum(rows.sum(1)), first)
        return self.mask(row * rows.shape[1] + choose(jnp.cumsum(rows[row]), second))


class Searched(NamedTuple):
    log_polynomials: Array
    kernels: Structure  # a batch of M, decomposed
    orders: Array  # (M, n): the greedy picks
    log_minors: Array  # (M, n + 1): of their first k

    @staticmethod
    def of(omegas: Array, diagonals: Array, eps: float) -> "Searched":
        n = omegas.shape[-1]

        def searched(omega: Array, diagonal: Array) -> Searched:
            kernel = Entries(omega, eps)._decompose(Need(n, 0.0))
            greedy = pivoted_cholesky(lambda j: omega[j], diagonal_of(omega), n, eps)
            gains = 2 * jnp.log(greedy.rows[jnp.arange(n), greedy.pivots])
            logs = jnp.pad(jnp.cumsum(gains), (1, 0))
            table = clear_of_rounding(usable_log_polynomials(kernel, n), diagonal, eps)
            return Searched(table, kernel, greedy.pivots, logs)

        return jax.vmap(searched)(omegas, diagonals)

    @property
    def sizes(self) -> np.ndarray:
        return np.tile(np.arange(self.orders.shape[1] + 1), len(self.orders))

    def mask(self, index: Array) -> Array:
        n = self.orders.shape[1]
        kernel, size = jnp.divmod(index, n + 1)
        return to_masks(jnp.where(jnp.arange(n) < size[..., None], self.orders[kernel], -1), n) > 0

    def scores(self, log_chances: Array) -> Array:
        logs = (log_chances + self.log_minors - self.log_polynomials).ravel()
        return jnp.where(logs > -jnp.inf, logs, -jnp.inf)

    def draw(self, key: Array, kernel: Array, size: Array) -> Array:
        one, n = jax.tree.map(lambda leaf: leaf[kernel], self.kernels), self.orders.shape[1]
        tables = sampling.prepare(one._eigenvalues()[0], one._eigenvectors(), n)
        return to_masks(sampling.draw(tables, key, size[None])[0], n) > 0


def options_of(model: Model, local: Conditionals) -> Listed | Searched:
    """For conditionals with one row."""
    kind = Searched if local.omegas.shape[-1] > MAX_ENUMERATED else Listed
    return kind.of(local.omegas[:, 0], local.diagonals[:, 0], model.eps)


def log_chances(
    options: Listed | Searched, weights: Array, reach: Array | None, size_logs: Array | None
) -> Array:
    """(M, n + 1): the log-probability of each kernel and size. A SeqDPP has no ``size_logs``."""
    logs = jnp.where(jnp.isnan(options.log_polynomials), -jnp.inf, options.log_polynomials)
    if size_logs is None or reach is None:
        return jnp.log(weights)[:, None] + logs - logsumexp(logs, axis=1, keepdims=True)
    shares = jnp.where(jnp.arange(logs.shape[1]) <= reach[:, None], weights[:, None], 0.0)
    return jnp.where(shares > 0, jnp.log(shares / shares.sum(0)) + size_logs, -jnp.inf)


def usable_reach(options: Listed | Searched) -> Array:
    """(M,): the largest size that rounding leaves, which is as far as a decoder can go."""
    return jnp.sum(~jnp.isnan(options.log_polynomials), axis=1) - 1


def size_logs_of(
    course: Course | None, count: Array, reach: Array, weights: Array, n: int
) -> Array | None:
    return course and course.log_probs(count, jnp.where(weights > 0, reach, 0).max(), n)
