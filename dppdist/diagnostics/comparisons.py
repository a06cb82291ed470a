"""Tests of correlated draws against the law that they should have.

Draws are sorted index vectors of shape (chains, draws, width), so that nothing has both the
length of a chain and the length N.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special, stats

from .._numerics.sets import Sets, host_indices
from .._numerics.tracing import on_device
from ..distributions.conditional import Conditional
from ..distributions.gdpp import GDPP
from ..distributions.sequential import Sequential

Law = GDPP | Conditional | Sequential

# Four comparisons share a false-alarm rate of 1%: items, groups, sizes and the log-density.
LEVEL = 0.01 / 4

_MAX_POLYNOMIALS = 10**8  # eigenvalues times sizes, which a Kronecker kernel can make vast
_MAX_RECHECKED = 200
_ROUNDING = 1e-12  # of an exact probability
_REFERENCE_SEED = 0x5EED_D99  # not one that a user's own exact draws are likely to share


class ExactLaw(NamedTuple):
    """Exact, or for a sequential model the rates in its exact ``draws``."""

    mean: np.ndarray
    size_probs: np.ndarray
    draws: np.ndarray | None = None

    def allowing_for_noise(self, effective: Any) -> Any:
        """An ESS, lowered for a test against rates that are estimates themselves."""
        return effective if self.draws is None else 1 / (1 / effective + 2 / len(self.draws))

    def resolved(self, chances: np.ndarray) -> np.ndarray:
        """An event that none of the draws shows may still be rare, and not impossible."""
        least = 0.0 if self.draws is None else 3 / len(self.draws)
        return chances.clip(least, 1 - least)


def _estimated_law(d: Sequential) -> ExactLaw | str:
    count = int(np.clip(2e6 // d.event_shape[0], 256, 8192))
    try:
        masks = np.asarray(d.sample(jax.random.key(_REFERENCE_SEED), (count,)))
    except ValueError:
        return "rounding would decide some exact draws (see kernel.with_ridge)"
    sizes = np.bincount(masks.sum(1), minlength=d.max_size + 1) / len(masks)
    return ExactLaw(masks.mean(0), sizes, host_indices(Sets(masks > 0)))


def exact_law(d: Law) -> ExactLaw | str:
    """The marginals and the size law, or the reason for doing without them."""
    if isinstance(d, Sequential):
        return _estimated_law(d)
    ground = (d._rest if isinstance(d, Conditional) else d)._ground
    if not ground._affordable:
        return "the kernel's spectrum costs too much"
    if ground.max_rank * d.max_size > _MAX_POLYNOMIALS:
        return "the law of the size costs too much (see max_size)"
    law = ExactLaw(np.asarray(d.mean), np.asarray(d.size_probs))
    if not all(np.isfinite(part).all() for part in (law.mean, law.size_probs)):
        return "rounding would decide the normalizer (see kernel.with_ridge)"
    return law


def log_densities(d: Any, indices: np.ndarray, *, normalized: bool) -> np.ndarray:
    view = d.indexed()
    logs = view.log_prob(indices) if normalized else d._log_weight(view.support.read(indices))
    return np.asarray(logs).round(8)  # so that equally likely sets tie


def sizes_of(indices: np.ndarray) -> np.ndarray:
    return np.count_nonzero(indices >= 0, axis=-1)


def holds(indices: np.ndarray, item: int) -> np.ndarray:
    return (indices == item).any(-1)


def varies(series: np.ndarray) -> bool:
    return bool(np.isfinite(series).all() and series.min() < series.max())


def ess(series: np.ndarray, method: str = "mean") -> float:
    """ArviZ's ESS of (chains, draws), but NaN for a constant, which ArviZ calls perfect."""
    import arviz as az

    return float(az.ess(series.astype(float), method=method)) if varies(series) else np.nan


def _cautious(effective: np.ndarray | float) -> np.ndarray:
    """An ESS is itself an estimate. This widens a test at 4.4 sigma as Student's t would."""
    return np.asarray(effective**2 / (effective + 60))


def _p_values(rates: np.ndarray, exact: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Two-sided binomial tails for fractional counts. Normal tails are wrong for rare events."""
    hits, exact = np.clip(rates, 0, 1) * trials, np.clip(exact, _ROUNDING, 1 - _ROUNDING)
    above = hits > exact * trials
    events, chance = np.where(above, hits, trials - hits), np.where(above, exact, 1 - exact)
    return 2 * special.betainc(events, trials - events + 1, chance)


def wrong_rates(
    rates: np.ndarray,
    exact: np.ndarray,
    effective: np.ndarray | float,
    series: Callable[[int], np.ndarray],
) -> np.ndarray:
    """The events whose rates differ from the exact ones, worst first.

    ``effective`` may be borrowed from other statistics. One long visit to a rare event would then
    count as many visits, so each suspect is tried again with the ESS of its own ``series``.
    """
    level, effective = LEVEL / len(rates), np.broadcast_to(effective, rates.shape)
    first = _p_values(rates, exact, _cautious(effective))
    suspects = np.flatnonzero(first < level)
    suspects = suspects[np.argsort(first[suspects])[:_MAX_RECHECKED]]
    own = np.fmin(effective[suspects], np.array([ess(series(int(event))) for event in suspects]))
    second = _p_values(rates[suspects], exact[suspects], _cautious(own))
    return suspects[np.argsort(second)[: np.count_nonzero(second < level)]]


def wrong_groups(
    counts: np.ndarray, exact: np.ndarray, members: np.ndarray, effective: np.ndarray
) -> np.ndarray:
    """The groups whose mean counts differ from the exact ones, worst first."""
    rates = counts.mean((0, 1)) / members
    # A random size makes the items of a group come together, and their count vary more.
    binomial = np.maximum(members * rates * (1 - rates), _ROUNDING)
    dispersion = np.maximum(counts.var((0, 1)) / binomial, 1)
    p = _p_values(rates, exact / members, _cautious(effective) * members / dispersion)
    return np.argsort(p)[: np.count_nonzero(p < LEVEL / len(p))]


def exact_draws(d: Law, law: ExactLaw) -> np.ndarray:
    """A fixed sample of index vectors, smaller where the sets are large."""
    if law.draws is not None:
        return law.draws
    size = law.size_probs @ np.arange(len(law.size_probs))
    count = 8192 if size <= 32 else 1024 if size <= 256 else 128
    view = d.indexed(max(int(np.flatnonzero(law.size_probs > _ROUNDING)[-1]), 1))
    draws = view.sample(jax.random.key(_REFERENCE_SEED), (count,))
    return host_indices(view.support.read(np.asarray(draws)).sets)


def density_shift(
    logs: np.ndarray, sizes: np.ndarray, exact_logs: np.ndarray, exact_sizes: np.ndarray
) -> float:
    """A rank test of the log-density: +1 if it is above that of exact draws, -1 if below, else 0.

    Sets are ranked among those of their own size, since the size would drown the repulsion.
    """
    pooled, strata = np.append(logs, exact_logs), np.append(sizes, exact_sizes)
    scores = np.zeros(len(pooled))
    for size in np.unique(strata):
        same = strata == size
        scores[same] = (stats.rankdata(pooled[same]) - 0.5) / same.sum() - 0.5
    own, reference = np.split(scores, [logs.size])
    effective = _cautious(np.fmin(ess(own.reshape(logs.shape)), logs.size))
    error = scores.std() * np.sqrt(1 / effective + 1 / len(reference))
    shift = own.mean() - reference.mean()
    # The second term is a continuity correction, for laws under which nearly all draws tie.
    return float(np.sign(shift)) * bool(
        abs(shift) > stats.norm.isf(LEVEL / 2) * error + 1 / effective
    )


def least_probability(d: Any, items: np.ndarray) -> float:
    """A lower bound on P(S) given the size of S, with no normalizer.

    By Fischer's inequality, the sets that replace r items of S weigh at most x^r / r! times as
    much as S, where x is the trace of the inverse of L_S times the trace of L outside S.
    """
    if isinstance(d, Conditional):
        d, items = d._rest, np.setdiff1d(items, d._query.indices)
    if len(items) == 0:
        return 1.0
    ground = d._rows.gather(d._ground, d._table_shape)
    outside = np.delete(np.asarray(ground._diagonal()), items).sum()
    inside = on_device(items)
    return float(np.exp(-outside * np.trace(np.linalg.inv(ground._block((), inside, inside)))))
