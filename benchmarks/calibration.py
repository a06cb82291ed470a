"""Simulation-based calibration of NUTS on the GDPP, the k-DPP and the SeqGDPP.

Parameters come from the prior and data from `sample`. If `log_prob` is the law of those data and
NUTS explores it, each true value has a uniform rank among the posterior draws. The same data are
then fitted with a slightly wrong likelihood, which must fail. It writes calibration_ranks.png.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from matplotlib.figure import Figure
from numpyro import handlers
from numpyro.diagnostics import autocorrelation
from numpyro.infer import MCMC, NUTS, log_likelihood
from scipy import stats

from dppdist import GDPP, KDPP, SeqGDPP, kernels

from .timing import Row

SEED, DATA_SETS = 0, 500
WARMUP, DRAWS, THINNING = 150, 99, 4
BINS, LEVEL = 10, 0.01
STRETCHES = {"right": 1.0, "wrong": 1.1}  # of the lengthscale, as the fit's likelihood reads it
POINTS = np.arange(12.0)

Model = Callable[..., None]


def similarity(stretch: Any) -> kernels.Kernel:
    return kernels.RBF(POINTS, stretch * numpyro.sample("lengthscale", dist.LogNormal(0.2, 0.25)))


def trending(stretch: Any) -> kernels.Kernel:
    """Qualities rise or fall along the line."""
    slope = numpyro.sample("slope", dist.Normal(0.0, 0.5))
    return similarity(stretch).with_quality(jnp.exp(slope * np.linspace(-1, 1, len(POINTS))))


def observe(d: dist.Distribution, sets: Any, count: int = 50) -> None:
    with numpyro.plate("set", count):
        numpyro.sample("y", d, obs=sets)


def gdpp(stretch: Any, sets: Any = None) -> None:
    weight = dist.Poisson(numpyro.sample("rate", dist.LogNormal(1.5, 0.3)))
    observe(GDPP(trending(stretch), weight, max_size=6), sets)


def kdpp(stretch: Any, sets: Any = None) -> None:
    observe(KDPP(trending(stretch), 4), sets)


def seq_gdpp(stretch: Any, sets: Any = None) -> None:
    alpha = numpyro.sample("alpha", dist.LogNormal(0.0, 0.5))
    shift = numpyro.sample("size_shift", dist.Normal(0.0, 0.3))
    observe(SeqGDPP(similarity(stretch), 3, 6, alpha, size_shift=shift), sets, 25)


MODELS = {"GDPP": gdpp, "KDPP": kdpp, "SeqGDPP": seq_gdpp}


class Study(NamedTuple):
    """Each quantity has one row for each data set."""

    truths: dict[str, Any]
    draws: dict[str, Any]
    divergences: Any

    def counts(self, name: str) -> np.ndarray:
        ranks = (self.draws[name] < self.truths[name][:, None]).sum(1)
        return np.bincount(ranks * BINS // (DRAWS + 1), minlength=BINS)

    def p_value(self, name: str) -> float:
        return float(stats.chisquare(self.counts(name)).pvalue)


@functools.partial(jax.jit, static_argnums=0)
def simulate_and_fit(model: Model, key: Array, stretch: float) -> Study:
    keys = jax.random.split(key)
    sites = handlers.trace(handlers.seed(model, keys[0])).get_trace(1.0)
    sets = sites["y"]["value"]
    mcmc = MCMC(
        NUTS(model, dense_mass=True),
        num_warmup=WARMUP,
        num_samples=DRAWS * THINNING,
        thinning=THINNING,
        progress_bar=False,
    )
    mcmc.run(keys[1], stretch, sets)
    values = {name: jnp.append(sites[name]["value"], x) for name, x in mcmc.get_samples().items()}
    # A fit that ignored the data would give uniform ranks to the parameters, but not to this.
    values["log-likelihood"] = lax.map(
        lambda value: log_likelihood(model, value, 1.0, sets, batch_ndims=0)["y"].sum(), values
    )
    return Study(
        {name: x[0] for name, x in values.items()},
        {name: x[1:] for name, x in values.items()},
        mcmc.get_extra_fields()["diverging"].sum(),
    )


def study(model: Model, keys: Array, stretch: float) -> Study:
    fits = [jax.device_get(simulate_and_fit(model, key, stretch)) for key in keys]
    return jax.tree.map(lambda *parts: np.stack(parts), *fits)


def plot_ranks(studies: dict[str, dict[str, Study]], path: str) -> None:
    figure = Figure(figsize=(10, 6.4), layout="constrained")
    grid = figure.subplots(len(studies), 4, sharex=True, sharey=True, squeeze=False)
    edges = np.linspace(0, DRAWS + 1, BINS + 1)
    band = stats.binom(DATA_SETS, 1 / BINS).interval(1 - LEVEL)
    for row, (title, pair) in zip(grid, studies.items(), strict=True):
        names = sorted(pair["right"].draws, key=lambda name: not name.startswith("l"))
        for axes, name in zip(row, names, strict=False):
            axes.axhspan(*band, color="0.88", label=f"{1 - LEVEL:.0%} band for one bar")
            right, wrong = pair["right"].counts(name), pair["wrong"].counts(name)
            axes.stairs(right, edges, fill=True, alpha=0.6, label="right likelihood")
            axes.stairs(wrong, edges, baseline=None, color="C3", label="wrong likelihood")
            p_values = " and ".join(f"{each.p_value(name):.2g}" for each in pair.values())
            axes.set_title(f"{title}: {name}\np = {p_values}", fontsize=9)
        for axes in row[len(names) :]:
            axes.set_axis_off()
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel(f"rank of the true value among {DRAWS} posterior draws", fontsize=10)
    figure.supylabel("data sets", fontsize=10)
    figure.savefig(path, dpi=100)


def summary(result: Study, likelihood: str) -> Row:
    worst = min(result.draws, key=result.p_value)
    p_value = min(1.0, len(result.draws) * result.p_value(worst))  # Bonferroni
    lags = [autocorrelation(draws, axis=1)[:, 1].mean() for draws in result.draws.values()]
    return {
        "likelihood": likelihood,
        "data_sets": len(result.divergences),
        "worst": worst,
        "p_value": p_value,
        "met": (p_value > LEVEL) == (likelihood == "right"),
        "autocorrelation": float(np.abs(lags).max()),
        "lengthscale_sd": float(np.log(result.draws["lengthscale"]).std(1).mean()),
        "divergences": int(result.divergences.sum()),
    }


def run() -> Iterator[Row]:
    studies: dict[str, dict[str, Study]] = {name: {} for name in MODELS}
    all_keys = jax.random.split(jax.random.key(SEED), (len(MODELS), DATA_SETS))
    for (name, model), keys in zip(MODELS.items(), all_keys, strict=True):
        for likelihood, stretch in STRETCHES.items():
            start = time.process_time()
            studies[name][likelihood] = result = study(model, keys, stretch)
            seconds = time.process_time() - start
            yield {"model": name, **summary(result, likelihood), "cpu_s": seconds}
    plot_ranks(studies, "calibration_ranks.png")


def headline(rows: list[Row]) -> dict[str, float]:
    return {
        "least_p_right": min(row["p_value"] for row in rows if row["likelihood"] == "right"),
        "largest_p_wrong": max(row["p_value"] for row in rows if row["likelihood"] == "wrong"),
    }
