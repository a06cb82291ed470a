"""Which groceries are substitutes? A Bayesian GDPP on 10,000 shopping baskets.

Run it with ``python -m dppdist.examples.quickstart``. It writes quickstart.png.
"""

from typing import Any

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from matplotlib.figure import Figure
from numpyro.infer import MCMC, NUTS

from dppdist import GDPP, encode_long, kernels
from dppdist.datasets import load_groceries

MAX_SIZE = 8
CHAINS, WARMUP, DRAWS = 4, 250, 750


def product_kernel(kinds: np.ndarray) -> kernels.Kernel:
    """A popularity for each product, and a similarity ρ between the products of each type."""
    popularity = numpyro.sample("popularity", dist.ZeroSumNormal(1.0, kinds.shape))
    rho = numpyro.sample("rho", dist.Uniform().expand([kinds.max() + 1]).to_event())
    similarity = jnp.where(np.eye(len(kinds)), 1.0, (kinds[:, None] == kinds) * rho[kinds])
    return kernels.Dense(similarity).with_quality(jnp.exp(popularity / 2))


def gdpp(kinds: np.ndarray, baskets: np.ndarray) -> None:
    """The size of a basket has a law of its own. No basket in the data is empty."""
    size = numpyro.sample("size", dist.Dirichlet(jnp.ones(MAX_SIZE)))
    basket = GDPP.from_size_marginal(product_kernel(kinds), jnp.append(0.0, size))
    numpyro.deterministic("size_probs", basket.size_probs[1:])
    with numpyro.plate("basket", len(baskets)):
        numpyro.sample("y", basket, obs=baskets)


def dpp(kinds: np.ndarray, baskets: np.ndarray) -> None:
    """A plain DPP has a flat π. To compare fairly, it too is told that no basket is empty."""
    scale = numpyro.sample("scale", dist.LogNormal(-3.0, 2.0))
    basket = GDPP(scale * product_kernel(kinds), np.arange(len(kinds) + 1) > 0)
    numpyro.deterministic("size_probs", basket.size_probs[1 : MAX_SIZE + 1])
    with numpyro.plate("basket", len(baskets)):
        numpyro.sample("y", basket, obs=baskets)


def pointwise_loo(fit: Any, baskets: np.ndarray) -> np.ndarray:
    """Each basket's leave-one-out log-density. ArviZ is faster if it sees equal baskets once."""
    _, first, inverse = np.unique(baskets, axis=0, return_index=True, return_inverse=True)
    loo = az.loo(fit.isel(basket=first), pointwise=True)
    return np.asarray(loo.loo_i if az.__version__.startswith("0.") else loo.elpd_i)[inverse]


def plot_sizes(baskets: np.ndarray, size_probs: dict[str, np.ndarray], path: str) -> None:
    """Observed counts of each size, beside each model's 90% predictive intervals."""
    sizes, rng = np.arange(1, MAX_SIZE + 1), np.random.default_rng(0)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.bar(sizes, (baskets.sum(1)[:, None] == sizes).sum(0), color="0.85", label="observed")
    for shift, (name, probs) in zip((-0.15, 0.15), size_probs.items(), strict=True):
        low, middle, high = np.quantile(rng.binomial(len(baskets), probs), [0.05, 0.5, 0.95], 0)
        errors = [middle - low, high - middle]
        axes.errorbar(sizes + shift, middle, errors, fmt="o", ms=4, label=f"{name}, 90% interval")
    axes.set(xlabel="products in the basket", ylabel="baskets", yscale="symlog")
    axes.set(title="Observed and predicted basket sizes", ylim=(-0.3, None))
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    numpyro.set_host_device_count(CHAINS)
    table = load_groceries()
    baskets, products = encode_long(table["basket"], table["product"])
    kinds, types = table.groupby("product")["type"].first()[products].factorize()

    fits = {}
    for name, model in {"GDPP": gdpp, "DPP": dpp}.items():
        print(f"Fitting the {name} to {len(baskets):,} baskets of {len(products)} products")
        mcmc = MCMC(NUTS(model), num_warmup=WARMUP, num_samples=DRAWS, num_chains=CHAINS)
        mcmc.run(jax.random.key(0), kinds, baskets)
        fits[name] = az.from_numpyro(
            mcmc,
            log_likelihood=True,
            coords={"type": list(types), "product": products, "k": range(1, MAX_SIZE + 1)},
            dims={"rho": ["type"], "popularity": ["product"], "size": ["k"], "y": ["basket"]},
        )
        r_hat = az.rhat(fits[name], var_names=["~size_probs"])
        worst = max(float(values.max()) for values in r_hat.data_vars.values())
        divergences = int(fits[name].sample_stats["diverging"].sum())
        print(f"{name}: largest R-hat {worst:.3f}, {divergences} divergences\n")

    print(az.summary(fits["GDPP"], var_names=["rho", "size"]).to_string(), end="\n\n")
    rho = fits["GDPP"].posterior["rho"].mean(["chain", "draw"]).to_series()
    for kind, value in rho.sort_values(ascending=False).items():
        verdict = "strong substitutes" if value > 0.8 else "weak substitutes"
        print(f"{kind:>12}: {verdict if value > 0.2 else 'not substitutes'} (ρ = {value:.2f})")
    print(
        "Two products of a type share a basket 1 - ρ² times as often as if they were unrelated.\n"
    )

    gains = pointwise_loo(fits["GDPP"], baskets) - pointwise_loo(fits["DPP"], baskets)
    gain, error = gains.sum(), gains.std() * np.sqrt(len(gains))
    print(f"LOO: elpd of the GDPP minus elpd of the DPP = {gain:.0f} ± {error:.0f}")
    print(f"The {'GDPP' if gain > 0 else 'DPP'} predicts new baskets better.")

    size_probs = {
        name: fit.posterior["size_probs"].to_numpy().reshape(-1, MAX_SIZE)
        for name, fit in fits.items()
    }
    plot_sizes(baskets, size_probs, "quickstart.png")
    print("Saved the observed and predicted sizes in quickstart.png")


if __name__ == "__main__":
    main()
