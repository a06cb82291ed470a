"""Repulsion in classic point patterns, on the default grid and on one twice as fine.

The patterns come from the R packages spatstat.data and spatial, under the GPL, so they are not
shipped. DPPDIST_DATA names a folder that holds spatial/NAME.csv, with the columns x and y, and
spatial/windows.csv, with the columns name, xmin, xmax, ymin and ymax.
"""

import time
from collections.abc import Iterator
from typing import Any

import arviz as az
import jax
import numpy as np
import pandas as pd
from scipy import special, stats

from dppdist import DPP, GDPP
from dppdist.diagnostics import check_l_function
from dppdist.models import spatial

from .data import data_file
from .timing import Row

REGULAR, CLUSTERED = ("cells", "swedishpines", "spanish_towns"), ("redwood",)
NEAR_POISSON = "japanesepines", "nztrees"
REPORTED = "intensity", "repulsion", "range"


def _fit(name: str, points: pd.DataFrame, window: Any, grid: spatial.Grid, seed: int) -> Any:
    jax.clear_caches()  # so that each time includes all of the compilation
    start, cpu_start = time.perf_counter(), time.process_time()
    fit = spatial.fit(points, window, cells=grid.shape, key=seed)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    row: Row = {"pattern": name, "points": len(points), "grid": "{} x {}".format(*grid.shape)}
    for variable in REPORTED:
        row[variable] = float(fit.posterior[variable].mean())
        row[f"{variable}_sd"] = float(fit.posterior[variable].std())
    return fit, row | {
        "log_bayes_factor": spatial.log_bayes_factor(fit),
        "r_hat": max(float(value) for value in az.rhat(fit).data_vars.values()),
        "divergences": int(fit.sample_stats["diverging"].sum()),
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
    }


def _cut_windows(trials: int = 200, count: float = 60.0) -> Row:
    """Coverage on windows cut from a pattern four times as large, whose edges are not joined.

    The repulsion comes from its prior. The posteriors come from quadrature, which is faster.
    """
    rng, top = np.random.default_rng(0), spatial.process.MAX_REPULSION
    large, grid = spatial.Grid((0, 2, 0, 2), 128), spatial.Grid((0, 1, 0, 1), 64)
    truths = rng.uniform(0, top, trials)
    source = GDPP(spatial.kernel(large, 4 * count, truths), np.ones(400))
    counts, edges = count * np.exp(np.linspace(-0.7, 0.7, 29)), np.linspace(0, top, 25)
    repulsions = (edges[1:] + edges[:-1]) / 2
    laws = DPP(spatial.kernel(grid, counts[:, None], repulsions)).indexed(100)
    log_prior = stats.norm.logpdf(np.log(counts[:, None]), *spatial.process.LOG_COUNT_PRIOR)
    levels, errors = [], []
    for truth, mask in zip(truths, np.asarray(source.sample(jax.random.key(0))), strict=True):
        points = large.decode(mask, rng)
        kept = np.flatnonzero(grid.encode(points[(points < 1).all(1)]))
        logs = np.asarray(laws.log_prob(np.pad(kept, (0, 100 - len(kept)), constant_values=-1)))
        weights = special.softmax(logs + log_prior).sum(0)
        levels.append(np.interp(truth, edges, np.append(0, weights.cumsum())))
        errors.append(weights @ repulsions - truth)
    return {
        "pattern": f"{trials} cut windows",
        "coverage_90": float(np.mean(np.abs(np.array(levels) - 0.5) < 0.45)),
        "bias": float(np.mean(errors)),
    }


def run() -> Iterator[Row]:
    windows = pd.read_csv(data_file("spatial/windows.csv", __doc__), index_col="name")
    for name in (*REGULAR, *CLUSTERED, *NEAR_POISSON):
        points = pd.read_csv(data_file(f"spatial/{name}.csv", __doc__))
        window = windows.loc[name, ["xmin", "xmax", "ymin", "ymax"]].to_numpy(float)
        grid = spatial.choose_grid(points, window)
        fit, row = _fit(name, points, window, grid, seed=0)
        yield row | {
            "l_function_p": check_l_function(points, spatial.simulate(fit), window).p_value
        }
        if name not in NEAR_POISSON:
            finer = spatial.Grid(window, (2 * grid.shape[0], 2 * grid.shape[1]))
            _, doubled = _fit(name, points, window, finer, seed=1)
            shifts = (abs(doubled[v] - row[v]) / row[f"{v}_sd"] for v in REPORTED)
            yield doubled | {"shift_in_sd": max(shifts)}
    yield _cut_windows()


def headline(rows: list[Row]) -> dict[str, float]:
    table = pd.DataFrame(rows).set_index("pattern")
    evidence = table["log_bayes_factor"]
    return {
        "least_log_bayes_factor_regular": float(evidence[list(REGULAR)].min()),
        "largest_log_bayes_factor_redwood": float(evidence[list(CLUSTERED)].max()),
        "largest_shift_in_sd": float(table["shift_in_sd"].max()),
        "largest_r_hat": float(table["r_hat"].max()),
        "longest_seconds": float(table["seconds"].max()),
    }
