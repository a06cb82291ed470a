"""Which measurements predict the course of diabetes? A GDPP prior that avoids collinear ones.

Run it with ``python -m dppdist.examples.variable_selection``. It needs scikit-learn, for the data.
"""

from typing import Any

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax.scipy.linalg import solve_triangular
from numpyro.infer import MCMC, NUTS
from sklearn.datasets import load_diabetes

from dppdist import GDPP
from dppdist.mcmc import SubsetGibbs

CHAINS, WARMUP, DRAWS = 4, 500, 4000


def load() -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Predictors and response, each with mean 0 and variance 1, and the predictors' names."""
    data = load_diabetes()
    x, y = ((a - a.mean(0)) / a.std(0) for a in (data.data, data.target))
    return x, y, data.feature_names


def model(x: np.ndarray, y: np.ndarray, kernel: np.ndarray) -> None:
    """y = x β + noise, with β normal on the chosen predictors and zero on the others."""
    rows, columns = x.shape
    chosen = numpyro.sample("chosen", GDPP.from_size_marginal(kernel, dist.Binomial(columns, 0.5)))
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))
    slab = numpyro.sample("slab", dist.HalfNormal(0.5))

    # β is integrated out. If it were sampled, a predictor could enter only when its coefficient
    # happened to fit, and could hardly ever take the place of a correlated one.
    scales = chosen * slab / noise
    root = jnp.linalg.cholesky(jnp.eye(columns) + scales[:, None] * (x.T @ x) * scales)
    explained = solve_triangular(root, scales * (x.T @ y), lower=True)
    log_det = 2 * rows * jnp.log(noise) + 2 * jnp.log(jnp.diag(root)).sum()
    numpyro.factor("y", -0.5 * (log_det + (y @ y - explained @ explained) / noise**2))


def mixing(fit: Any) -> str:
    """The worst R-hat and ESS. An indicator that never changes has neither."""
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat, ess = az.rhat(fit, method="split"), az.ess(fit, method="mean")
    largest = max(float(values.max()) for values in r_hat.data_vars.values())
    least = min(float(values.min()) for values in ess.data_vars.values())
    divergences = int(fit.sample_stats["diverging"].sum())
    return f"largest R-hat {largest:.3f}, least ESS {least:.0f}, {divergences} divergences"


def main() -> None:
    numpyro.set_host_device_count(CHAINS)
    x, y, names = load()
    correlation = x.T @ x / len(x)

    # Both priors give the number of predictors the same law. Only the first has repulsion.
    draws = {}
    for prior, kernel in {"GDPP": correlation, "identity": np.eye(len(names))}.items():
        sampler = SubsetGibbs(NUTS(model), ["chosen"])
        mcmc = MCMC(
            sampler, num_warmup=WARMUP, num_samples=DRAWS, num_chains=CHAINS, progress_bar=False
        )
        mcmc.run(jax.random.key(0), x, y, kernel)
        print(f"{prior} prior: {mixing(az.from_numpyro(mcmc, log_likelihood=False))}")
        draws[prior] = np.asarray(mcmc.get_samples()["chosen"])

    print("\nPosterior probability that a predictor is in the model")
    print(pd.DataFrame({prior: s.mean(0) for prior, s in draws.items()}, names).round(2))

    print("\nPosterior probability that both of a collinear pair are in the model")
    pairs = {
        f"{names[i]} and {names[j]} (r = {correlation[i, j]:+.2f})": {
            prior: np.mean(s[:, i] * s[:, j]) for prior, s in draws.items()
        }
        for i, j in np.argwhere(np.triu(abs(correlation) > 0.6, 1))
    }
    print(pd.DataFrame(pairs).T.round(3))


if __name__ == "__main__":
    main()
