"""The generalized DPP, of which the DPP and the k-DPP are special cases."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape

from .._numerics.batching import align, batch_shape, pad_batch
from .._numerics.polynomials import Polynomials
from .._numerics.rank import max_doubt
from .._numerics.sets import Sets, distinct_rows
from .._numerics.spectra import Need
from .._numerics.tracing import eagerly, is_concrete, on_device
from .._numerics.wide import Wide
from ..kernels import Kernel, checks
from ..kernels.algebra import WithQuality
from ..kernels.coercion import as_structure
from ..kernels.normalizers import polynomials
from ..kernels.structure import Structure
from ..mcmc import Chain
from . import marginals, markov, weights
from .draws import Sampler
from .indexed import Indexed
from .likelihood import log_probs
from .rows import Rows
from .size_law import SizeLaw, is_whole, marginal_law, relevant_floor, weighted_law
from .supports import Masks, Observed, namespace

T = TypeVar("T")

_MAX_TRACED_SIZE = 2048
_MAX_STORED = 1 << 25  # the spectra of a larger batch are computed in steps, and not kept


def remembered(method: Callable[[Any], T]) -> Callable[[Any], T]:
    """Keep the result on the object, unless it holds a tracer that would outlive its trace."""

    @functools.wraps(method)
    def cached(self: Any) -> T:
        memory = vars(self).setdefault("_memory", {})
        if method.__name__ in memory:
            return memory[method.__name__]
        result = method(self)
        if is_concrete(vars(result) if isinstance(result, Sampler) else result):
            memory[method.__name__] = result
        return result

    return cached


class GDPP(Distribution):
    """P(S) = π(|S|) det L_S / Z: a DPP with a weight π on the size of the subset.

    A value is a mask of zeros and ones, of shape (..., N).

    :param kernel: a `Kernel`, or an array of shape (..., N, N).
    :param size: the weights π(0), π(1), ... on the last axis, or a distribution on counts. They
        need not sum to one, and sizes past their end get zero. They are not the law of the size:
        for that, see `from_size_marginal`.
    :param max_size: truncates π.
    :param available: a mask of shape (..., N). The other items never occur.

    >>> d = GDPP([[2, 1, 0], [1, 2, 1], [0, 1, 2]], [0, 1, 1])
    >>> print(d.size_probs.round(3))
    [0.    0.375 0.625]
    >>> round(float(np.exp(d.log_prob([1, 0, 1]))), 3)
    0.25
    """

    arg_constraints = {"kernel": constraints.dependent}
    pytree_data_fields = ("kernel", "_weights", "_stock", "_rows")
    pytree_aux_fields = ("_min_size",)

    kernel: Structure
    _weights: Wide
    _stock: Array | None
    _rows: Rows

    _flat = False  # whether one factor serves all sizes

    def __init__(
        self,
        kernel: Kernel | ArrayLike,
        size: Distribution | ArrayLike,
        *,
        max_size: int | None = None,
        available: ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        structure = as_structure(kernel)
        sizes = weights.from_size(size, weights.size_limit(structure, max_size))
        self._assemble(structure, sizes, available, validate_args)

    @staticmethod
    def from_size_marginal(
        kernel: Kernel | ArrayLike,
        size: Distribution | ArrayLike,
        *,
        max_size: int | None = None,
        available: ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> "GDPP":
        """The GDPP whose size has the law ``size``, whatever the kernel and its scale.

        The law is renormalized over the sizes that N, the kernel's structural rank,
        ``available`` and ``max_size`` allow.

        >>> d = GDPP.from_size_marginal([[2, 1, 0], [1, 2, 1], [0, 1, 2]], [0, 0.5, 0.5])
        >>> print(d.size_probs.round(3))
        [0.  0.5 0.5]
        """
        return SizeMarginalGDPP(
            kernel, size, max_size=max_size, available=available, validate_args=validate_args
        )

    def _assemble(
        self,
        kernel: Structure,
        sizes: weights.SizeWeights,
        available: ArrayLike | None,
        validate_args: bool | None,
    ) -> None:
        checks.require_double_precision()
        stock = (
            None if available is None else checks.as_mask(available, kernel.num_items, "available")
        )
        self.kernel, self._weights, self._stock = align(
            kernel=(kernel, kernel._batch_ndim),
            size=(sizes.weights, sizes.weights.mantissa.ndim - 1),
            available=(stock, 0 if stock is None else stock.ndim - 1),
        )
        self._rows, self._min_size = Rows(), sizes.min_size
        weights.require_mass(self._weights, kernel, self._stock)
        shape = self._table_shape
        shared = math.prod(batch_shape((self.kernel, self._weights), len(shape))) == 1
        if shared and math.prod(shape) > 1 and is_concrete(stock):
            # Rows with the same stock share a normalizer.
            stocks = np.asarray(stock).reshape(-1, kernel.num_items)
            first, inverse = distinct_rows(np.packbits(stocks, axis=1))
            self._stock = pad_batch(on_device(stocks[first]), len(shape) - 1)
            self._rows = Rows.of(inverse.reshape(shape))
        super().__init__(shape, (kernel.num_items,), validate_args=validate_args)

    @property
    def max_size(self) -> int:
        """The largest size that a subset can have."""
        return self._weights.mantissa.shape[-1] - 1

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> Masks:
        return Masks(self.event_shape[0], self._min_size, self.max_size)

    @property
    def _table_shape(self) -> tuple[int, ...]:
        """The batch shape of the parameters, for each member of which there is one normalizer."""
        return batch_shape((self.kernel, self._weights, self._stock), self.kernel._batch_ndim)

    def _owners(self, shape: tuple[int, ...]) -> Any:
        return self._rows.owners(shape, self._table_shape)

    def _spread(self, table: Array, event_ndim: int) -> Array:
        return self._rows.spread(table, event_ndim, self._table_shape)

    @property
    def _ground(self) -> Structure:
        """The kernel, with a quality of zero for the items that are not available."""
        return self.kernel if self._stock is None else WithQuality(self.kernel, self._stock)

    @remembered
    def _need(self) -> Need:
        return Need(self.max_size, relevant_floor(self._weights))

    @remembered
    def _decomposed(self) -> Structure:
        ground = self._ground
        members = math.prod(ground.batch_shape)
        if members > 1 and members * ground._spectrum_cost > _MAX_STORED:
            return ground
        return ground._decompose(self._need())

    def _normalized(self, table: Polynomials) -> SizeLaw:
        return weighted_law(table, self._weights, max_doubt(self.kernel.eps))

    def _law_from(self, kernel: Structure) -> SizeLaw:
        return self._normalized(polynomials(kernel, self._need(), self._min_size, self.max_size))

    def _for_polynomials(self) -> Structure:
        circles = self._ground._on_circles(self.max_size - self._min_size)
        return self._ground if circles else self._decomposed()

    def _for_normalizer(self) -> Structure:
        return self._for_polynomials()

    @remembered
    def _law(self) -> SizeLaw:
        return self._law_from(self._for_polynomials())

    def _factor(self) -> Wide:
        """π(k) / Z."""
        return self._law().factor

    def _whole(self) -> Array:
        return is_whole(self._law())

    @remembered
    def _sampler(self) -> Sampler:
        kernel = self._decomposed()
        law = self._law_from(kernel)
        owners = self._owners(self._table_shape)
        kernel_owners = namespace(owners).broadcast_to(
            self._owners(kernel.batch_shape), owners.shape
        )
        even = self._rows.cells is None
        return Sampler(kernel, self._need(), law, self._min_size, owners, kernel_owners, even)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Exact draws, as int32 masks.

        >>> import jax
        >>> GDPP(np.eye(5), [0, 0, 1]).sample(jax.random.key(0), (3,)).sum(-1).tolist()
        [2, 2, 2]
        """
        return self._sampler().sample(key, sample_shape, self.event_shape[0], masks=True)

    def _unnormalized(self) -> Wide:
        """π, up to a constant, at the least cost."""
        return self._weights

    def _targets(self) -> markov.Batch:
        pi, shape = self._unnormalized(), self._rows.shape(self._table_shape)
        with eagerly(self._ground, self._rows):
            kernel = self._rows.gather(self._ground, self._table_shape)
        with eagerly(pi, self._rows):
            logs = self._rows.gather(pi.log(), self._table_shape)
            if self._rows.cells is not None:
                logs = jnp.where(self._rows.cells[..., None] < 0, -jnp.inf, logs)
        return markov.Batch(kernel, logs, np.arange(math.prod(shape)).reshape(shape))

    def _rough_size_probs(self) -> np.ndarray:
        """The law of the size to within a small factor, with no spectrum."""
        return markov.rough_size_probs(self._targets())

    def _log_weight(self, observed: Observed) -> Array:
        """log π(|S|) det L_S, with no normalizer."""
        return self._log_prob(observed, self._unnormalized())

    def sample_mcmc(
        self,
        key: Array,
        num_samples: int,
        *,
        num_chains: int = 4,
        num_warmup: int | None = None,
        thinning: int | None = None,
        chain: Chain | None = None,
        init: ArrayLike | None = None,
        progress_bar: bool = False,
    ) -> Array:
        """Draws from Markov chains, of shape (chains, draws, *batch_shape, N).

        They read entries of the kernel as they go, and need no spectrum.

        :param num_warmup: the steps before the first draw.
        :param thinning: the steps between draws. Both default to values that suit the chain.
        :param chain: one of `dppdist.mcmc`. The default also jumps between sizes if π has a gap
            or a dip. Where the spectrum is affordable, those jumps are exact draws.
        :param init: the first sets, which broadcast to (chains, *batch_shape, N).

        >>> import jax
        >>> GDPP(np.eye(5), [0, 1, 0, 1]).sample_mcmc(jax.random.key(0), 100).shape
        (4, 100, 5)
        """
        counts = num_samples, num_chains, num_warmup, thinning
        return markov.sample_mcmc(self, self, key, counts, chain, init, progress_bar)

    def log_prob(self, value: ArrayLike) -> Array:
        """log P(S), for masks of any dtype. It is -inf for an impossible set, and never NaN."""
        return self._log_prob(self.support.read(value))

    def _largest(self, sets: Sets) -> int:
        """The largest size to provide for. A traced mask could hold all N, in an N x N minor."""
        known = is_concrete(sets) or sets.labels is not None
        bounded = self.max_size < self.event_shape[0] or self._min_size > _MAX_TRACED_SIZE
        dense = self.kernel._form is None and not self.kernel._cheap_spectrum
        return self.max_size if known or bounded or dense else min(self.max_size, _MAX_TRACED_SIZE)

    def _log_prob(self, observed: Observed, factor: Wide | None = None) -> Array:
        factor, ground = factor or self._factor(), self._ground
        owners = self._owners(factor.mantissa.shape[:-1])
        try:
            np.broadcast_shapes(observed.sizes.shape, owners.shape)
        except ValueError:
            raise ValueError(
                f"The values have the leading shape {observed.sizes.shape}, which does not "
                f"broadcast with the batch shape {self.batch_shape}."
            ) from None
        cells = self._owners(ground.batch_shape)
        return log_probs(ground, cells, factor, owners, observed, self._largest(observed.sets))

    @property
    def log_normalizer(self) -> Array:
        """log Z, with the batch shape. It is NaN where rounding would decide it."""
        return self._spread(self._law().log_normalizer, 0)

    @property
    def size_probs(self) -> Array:
        """P(|S| = k) for k = 0, ..., `max_size`, on the last axis."""
        return self._spread(self._law().probs, 1)

    @property
    def mean(self) -> Array:
        """P(i ∈ S) for every item i."""
        parts = self._for_normalizer(), self._factor(), self._need(), self._whole()
        return self._spread(
            marginals.item_rates(*parts, min_size=self._min_size, flat=self._flat), 1
        )

    @property
    def variance(self) -> Array:
        """The variance of each entry of the mask."""
        mean = self.mean
        return mean * (1 - mean)

    def _inclusion(self, include: Any, exclude: Any) -> Wide:
        query = marginals.read_query(include, exclude, self.event_shape[0], self._largest)
        law = self._rows.gather((self._ground, self._factor()), self._table_shape)
        whole = self._spread(self._whole(), 0)
        return marginals.inclusion((*law, whole), query, self._need(), flat=self._flat)

    def inclusion_prob(self, include: ArrayLike, exclude: ArrayLike = ()) -> Array:
        """The chance that S holds all of ``include`` and none of ``exclude``.

        Each is a list of item numbers, or a boolean mask of shape (..., N).

        >>> round(float(GDPP(np.eye(4), [0, 0, 1]).inclusion_prob([0], exclude=[1])), 3)
        0.333
        """
        return self._inclusion(include, exclude).value()

    def log_inclusion_prob(self, include: ArrayLike, exclude: ArrayLike = ()) -> Array:
        """The logarithm of `inclusion_prob`: the log-likelihood of a partly observed set.

        >>> round(float(GDPP(np.eye(4), [0, 0, 1]).log_inclusion_prob([0])), 3)
        -0.693
        """
        return self._inclusion(include, exclude).log()

    def indexed(self, width: int | None = None) -> Indexed:
        """The same law over index vectors padded with -1. ``width`` defaults to `max_size`.

        >>> import jax
        >>> GDPP(np.diag(np.array([0, 1, 0, 1])), [0, 0, 1]).indexed(3).sample(jax.random.key(0))
        Array([ 1,  3, -1], dtype=int32)
        """
        return Indexed(self, width)

    def __getitem__(self, index: Any) -> Self:
        """Members of the batch, as NumPy would index it. Each keeps its one normalizer.

        >>> import jax
        >>> by_group = GDPP(np.eye(3), [[0, 1, 0], [0, 0, 1]])
        >>> by_group[[0, 1, 1]].sample(jax.random.key(0)).sum(-1).tolist()
        [1, 2, 2]
        """
        return self._with_rows(self._rows.select(index, self._table_shape))

    def _with_rows(self, rows: Rows) -> Self:
        other = copy.copy(self)
        other._rows, other._batch_shape = rows, rows.shape(self._table_shape)
        # What belongs to the parameters still holds. The sampler belongs to the rows.
        memory = vars(self).get("_memory", {})
        other._memory = {name: kept for name, kept in memory.items() if name != "_sampler"}
        return other


class SizeMarginalGDPP(GDPP):
    """What `GDPP.from_size_marginal` returns."""

    @remembered
    def _need(self) -> Need:
        return Need(self.max_size, 0.0)  # every e_k is a divisor

    def _unnormalized(self) -> Wide:
        return self._factor()

    def _normalized(self, table: Polynomials) -> SizeLaw:
        return marginal_law(table, self._weights, self._stock, max_doubt(self.kernel.eps))


@promote_batch_shape.register
def _promote(d: GDPP) -> GDPP:
    return d._with_rows(d._rows)
