"""Do these trees keep their distance? A Bayesian DPP for a map of points.

Run it with ``python -m dppdist.examples.point_pattern``. It writes trees.nc and trees.png.
"""

import arviz as az
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dppdist.diagnostics import load_fit, save_fit
from dppdist.models import spatial

PLOT = (0, 60), (0, 30)  # metres


def grow_trees(count: int = 40, room: float = 3.0) -> pd.DataFrame:
    """A made-up stand, which is not a DPP: a seed survives if no tree is within ``room`` metres."""
    rng = np.random.default_rng(0)
    trees = np.empty((0, 2))
    while len(trees) < count:
        seed = rng.uniform(*np.transpose(PLOT))
        if (np.linalg.norm(trees - seed, axis=1) > room).all():
            trees = np.vstack([trees, seed])
    return pd.DataFrame(trees, columns=["x", "y"])


def main() -> None:
    trees = grow_trees()
    fit = spatial.fit(trees, PLOT)
    print(az.summary(fit, var_names=["intensity", "repulsion", "range"]).to_string(), end="\n\n")

    low, high = 10_000 * np.quantile(fit.posterior["intensity"], [0.05, 0.95])
    print(f"There are {low:.0f} to {high:.0f} trees a hectare (90% interval).")
    low, high = np.quantile(fit.posterior["range"], [0.05, 0.95])
    print(f"The range of the repulsion is {low:.1f} to {high:.1f} m.")
    evidence = spatial.log_bayes_factor(fit)
    verdict = "clear repulsion" if evidence > 3 else "no clear repulsion"
    print(f"The log Bayes factor against a Poisson process is {evidence:.1f}: {verdict}.")

    # A saved fit holds the points and the grid, so it can be checked on another day.
    save_fit(fit, "trees.nc")
    figure = spatial.plot_check(load_fit("trees.nc"), 99, figure=Figure(figsize=(9, 5)))
    figure.savefig("trees.png", dpi=90)
    print("Saved the fit in trees.nc, and simulated maps and envelopes in trees.png")


if __name__ == "__main__":
    main()
