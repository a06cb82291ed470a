"""How strictly do summaries keep to their length, and how far does repulsion reach? A SeqGDPP.

Run it with ``python -m dppdist.examples.sequence_inference``. The summaries are simulated, so the
posterior can be set beside the truth.
"""

from typing import Any

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from dppdist import SeqGDPP, kernels
from dppdist.models.fitting import run_nuts

TRUTH = {"alpha": 1.5, "lengthscale": 1.2}
SHOTS, SEGMENT, TARGET_SIZE, SUMMARIES = 24, 3, 12, 50


def summary_law(features: np.ndarray, alpha: Any, lengthscale: Any) -> SeqGDPP:
    return SeqGDPP(kernels.RBF(features, lengthscale), SEGMENT, TARGET_SIZE, alpha)


def simulate() -> tuple[np.ndarray, np.ndarray]:
    """A video whose one feature drifts by about 1 from shot to shot, and summaries of it."""
    features = np.random.default_rng(0).uniform(0.5, 1.5, SHOTS).cumsum()
    summaries = summary_law(features, **TRUTH).sample(jax.random.key(0), (SUMMARIES,))
    return features, np.asarray(summaries)


def model(features: np.ndarray, summaries: np.ndarray) -> None:
    alpha = numpyro.sample("alpha", dist.LogNormal(0.0, 1.0))
    lengthscale = numpyro.sample("lengthscale", dist.LogNormal(0.0, 0.7))
    with numpyro.plate("summary", len(summaries)):
        numpyro.sample("y", summary_law(features, alpha, lengthscale), obs=summaries)


def main() -> Any:
    fit = run_nuts(model, *simulate(), num_warmup=150, num_samples=250, num_chains=2)
    table = az.summary(fit)
    table.insert(0, "truth", table.index.map(TRUTH))
    print(table.to_string())
    print(f"{int(fit.sample_stats['diverging'].sum())} divergences")
    return fit


if __name__ == "__main__":
    main()
