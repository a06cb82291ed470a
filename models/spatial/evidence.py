"""The evidence for repulsion, against a Poisson process."""

from typing import Any

import numpy as np
from scipy import special, stats

from .inference import unpack
from .process import LOG_COUNT_PRIOR

_CORE = 0.75  # the mass of the Gaussian that is kept, so that its tails cannot outweigh the draws
_MIN_DRAWS = 100


def _log_evidence(draws: np.ndarray, log_joint: np.ndarray) -> float:
    """Gelfand and Dey's identity: 1 / p(y) is the posterior mean of q / p(θ, y) for any q."""
    gaussian = stats.multivariate_normal(draws.mean(0), np.cov(draws.T))
    log_q = gaussian.logpdf(draws)
    core = 2 * (gaussian.logpdf(gaussian.mean) - log_q) < stats.chi2.ppf(_CORE, draws.shape[1])
    return float(np.log(_CORE * len(draws)) - special.logsumexp((log_q - log_joint)[core]))


def _log_poisson_evidence(num_points: int, num_cells: int) -> float:
    """That of the model with no repulsion, in which the cells are independent."""
    log_counts, step = np.linspace(-10, 20, 6001, retstep=True)
    log_odds = log_counts - np.log(num_cells)
    logs = num_points * log_odds - num_cells * np.logaddexp(0, log_odds)
    return float(special.logsumexp(logs + stats.norm.logpdf(log_counts, *LOG_COUNT_PRIOR), b=step))


def log_bayes_factor(fit: Any) -> float:
    """The natural logarithm of the Bayes factor of the fitted model against a Poisson process.

    Above 3 is clear repulsion; a Poisson pattern gets there with a chance below exp(-3) = 5%.
    Below 0 favours none. A clustered pattern also gives that, since a DPP cannot attract.
    The example is under `fit`.
    """
    points, grid, posterior = unpack(fit)
    count, probit = (posterior[name].to_numpy().ravel() for name in ("count", "probit"))
    if len(count) < _MIN_DRAWS:
        raise ValueError(f"This needs {_MIN_DRAWS} draws, and the fit has {len(count)}.")
    # NUTS recorded the joint density in these coordinates.
    unconstrained = np.column_stack([np.log(count), probit])
    log_joint = fit.sample_stats["lp"].to_numpy().ravel()
    poisson = _log_poisson_evidence(len(points), grid.num_cells)
    return _log_evidence(unconstrained, log_joint) - poisson
