"""The priors, as plain NumPyro functions to copy and change.

A site whose name starts with "_" is not identified, or only serves the sampler. A fit keeps those
out of its posterior group.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from dppdist import kernels

from .design import Design
from .likelihood import Law

_MAX_DENSE_ITEMS = 256
_FEATURE_RANK = 32
_MAX_LENGTHSCALES = 8
_SINGLE_SIZES = 16


def _normal(name: str, *shape: int) -> Array:
    return jnp.asarray(numpyro.sample(name, dist.Normal().expand(shape).to_event()))


def _by_group(name: str, design: Design, *shape: int) -> Any:
    """How each group deviates from the average over all baskets, by a spread that is learned."""
    if design.num_groups < 2:
        return 0.0
    spread = numpyro.sample(f"group_sd_{name}", dist.HalfNormal(0.5))
    deviations = spread * _normal(f"_group_{name}", design.num_groups, *shape)
    # Centred, so that the average cannot trade off against them along a ridge.
    return deviations - jnp.average(deviations, 0, design.group_sizes)


def _from_kinds(design: Design) -> kernels.Kernel:
    """ρ between two items of one kind, and zero between kinds."""
    rho = numpyro.sample("rho", dist.Uniform().expand([design.num_kinds]).to_event())
    members = jax.nn.one_hot(design.kinds, design.num_kinds)
    return kernels.LowRank(members * jnp.sqrt(rho), 1 - members @ rho)


def _from_features(design: Design) -> kernels.Kernel:
    """ρ exp(-Σ (Δ feature / lengthscale)² / 2) between two items."""
    count = design.features.shape[1]
    logs = _normal("_lengthscale", count if count <= _MAX_LENGTHSCALES else 1)
    lengthscale = design.features.std(0) * np.sqrt(count) / 2 * jnp.exp(logs)
    numpyro.deterministic("lengthscale", lengthscale)
    rho = numpyro.sample("rho", dist.Uniform())
    smooth = kernels.RBF(design.features, lengthscale, per_dimension=True)
    if design.num_items <= _MAX_DENSE_ITEMS:
        return (rho * smooth).with_ridge(1 - rho)
    factor = jnp.sqrt(rho) * smooth.low_rank(1e-6 * design.num_items, _FEATURE_RANK).factor
    return kernels.LowRank(factor, jnp.maximum(1 - jnp.sum(factor**2, 1), 1e-7))


def _learned(design: Design) -> kernels.Kernel:
    """B Bᵀ + I, scaled to a unit diagonal."""
    if design.rank == 0:
        return kernels.LowRank(np.zeros((design.num_items, 1)), 1.0)
    # At B = 0 the likelihood is flat to third order, and a fit would stay there. A direction that
    # all items share costs nothing, since only differences of similarity show at a given size.
    shared = 8.0 * (np.arange(design.rank) == 0)
    directions = shared + 1.5 * _normal("_direction", design.num_items, design.rank)
    factor = directions * jnp.exp(_normal("_strength", design.num_items, 1))
    norms = 1 + jnp.sum(factor**2, 1)
    return kernels.LowRank(factor / jnp.sqrt(norms)[:, None], 1 / norms)


def similarity_prior(design: Design) -> kernels.Kernel:
    """A kernel with a unit diagonal: from kinds, from features, or else learned at low rank.

    >>> similarity_prior(Design(num_items=2, largest=1, rank=0)).num_items
    2
    """
    if design.kinds is not None:
        return _from_kinds(design)
    return _learned(design) if design.features is None else _from_features(design)


def popularity_prior(design: Design) -> Array:
    """Log-popularities that scatter about a regression, then by group and by segment.

    >>> draw = numpyro.handlers.seed(popularity_prior, 0)
    >>> jax.eval_shape(lambda: draw(Design(num_items=36, largest=8, num_groups=3))).shape
    (3, 36)
    """
    count, expected = design.num_items, jnp.zeros(design.num_items)
    if design.covariates is not None:
        effect = _normal("_effect", design.covariates.shape[1]) / design.covariates.std(0)
        numpyro.deterministic("effect", effect)
        expected = (design.covariates - design.covariates.mean(0)) @ effect
    spread = numpyro.sample("item_sd", dist.LogNormal(0.0, 0.75))
    logs = jnp.asarray(numpyro.sample("_popularity", dist.Normal(expected, spread).to_event()))
    # The common level drops out of the law. A narrow prior in place of its wide one changes
    # nothing else, and spares NUTS a long ridge.
    level = logs.sum() / np.sqrt(count)
    narrow, wide = dist.Normal(0, 0.1).log_prob(level), dist.Normal(0, spread).log_prob(level)
    numpyro.factor("level", narrow - wide)
    logs += _by_group("popularity", design, count)
    if design.num_segments > 1:
        logs += _normal("_segment_popularity", design.num_segments, 1, count)
    return logs


def _free_sizes(design: Design, sizes: np.ndarray) -> Array:
    """A Dirichlet law on ranges of sizes. Past the largest basket, the chances fall steadily."""
    starts = [design.min_size]
    while starts[-1] <= design.largest:
        step = 1 if starts[-1] < _SINGLE_SIZES else starts[-1] // 4
        starts.append(min(starts[-1] + step, design.largest + 1))
    ranges = np.searchsorted(starts, sizes, side="right") - 1
    within = -np.maximum(sizes - starts[-1], 0) / (1 + design.largest / 4)
    within -= np.log(np.bincount(ranges, np.exp(within)))[ranges]
    count = int(ranges[-1]) + 1
    logs = jnp.log(numpyro.sample("_size", dist.Dirichlet(np.ones(count))))
    logs += _by_group("size_shape", design, count)
    return logs[..., ranges] + within + _by_group("size", design, 1) * np.log1p(sizes)


def _negative_binomial_sizes(design: Design, sizes: np.ndarray) -> Array:
    """The items after the first are negative binomial. An empty basket has its own chance."""
    more = numpyro.sample("_more_items", dist.LogNormal(1.0, 2.0))
    dispersion = numpyro.sample("size_dispersion", dist.LogNormal(-0.5, 1.5))
    law = dist.NegativeBinomial2(more * jnp.exp(_by_group("size", design, 1)), 1 / dispersion)
    logs = jax.nn.log_softmax(law.log_prob(np.arange(design.max_size)))
    if sizes[0] > 0:
        return logs
    odds = numpyro.sample("_empty", dist.Logistic(-2.0, 2.0)) + _by_group("empty", design, 1)
    return jnp.concatenate([jnp.broadcast_to(odds, (*logs.shape[:-1], 1)), logs], -1)


def size_prior(design: Design) -> Array:
    """The log-probability of each size from 0 to `max_size`, in each group.

    >>> draw = numpyro.handlers.seed(size_prior, 0)
    >>> jax.eval_shape(lambda: draw(Design(num_items=36, largest=8))).shape
    (37,)
    """
    sizes = np.arange(design.min_size, design.max_size + 1)
    law = _free_sizes if design.size == "free" else _negative_binomial_sizes
    logs = jax.nn.log_softmax(law(design, sizes))
    return jnp.concatenate([jnp.full((*logs.shape[:-1], design.min_size), -jnp.inf), logs], -1)


def _shares(design: Design) -> Any:
    """Each segment leans to small or to large baskets."""
    if design.num_segments == 1:
        return 0.0
    level, slope = _normal("_segment_share", 2, design.num_segments, 1)
    logs = np.log(np.maximum(np.arange(design.max_size + 1), 1))
    return jax.nn.log_softmax(level + 2 * slope * (logs - np.log(design.largest) / 3), axis=0)


def prior(design: Design) -> Law:
    """The default prior. A function like this one can be passed to `fit`.

    >>> draw = numpyro.handlers.seed(prior, 0)
    >>> jax.eval_shape(lambda: draw(Design(num_items=36, largest=8, rank=5))).log_size.shape
    (37,)
    """
    parts = similarity_prior(design), popularity_prior(design), size_prior(design)
    return Law(*parts, _shares(design))
