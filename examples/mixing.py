"""Which chain mixes fastest, and how tight are the bounds? Exact answers on 9 items.

Run it with ``python -m dppdist.examples.mixing``. It writes mixing_curves.png.
"""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dppdist import GDPP, KDPP, kernels
from dppdist.diagnostics import (
    coupling_bound,
    exact_mixing,
    mixing_report,
    path_coupling_bound,
    plot_marginals,
    plot_total_variation,
)
from dppdist.mcmc import AddDelete, DownUp, Exchange, Swap

CHAINS = {type(chain).__name__: chain for chain in (AddDelete(), Swap(), DownUp(), Exchange())}


def compare(title: str, d: GDPP, key: jax.Array, axes: Axes) -> None:
    """Print and plot each chain's exact mixing, beside what the two bounds promise."""
    curves: dict[str, Any] = {name: exact_mixing(d, chain) for name, chain in CHAINS.items()}
    print(f"{title}\n{'chain':<10} {'spectral gap':>12} {'mixing time':>12}")
    for name, mixing in curves.items():
        print(f"{name:<10} {mixing.spectral_gap:>12.4f} {mixing.mixing_time():>12}")

    # Coupling bounds the distance from one start. The least likely set is a hard one.
    exact = curves["Exchange"]
    coupled = coupling_bound(d, key, Exchange(), init=exact.states[exact.probs.argmin()])
    bound = path_coupling_bound(d)
    print(f"Path coupling bounds AddDelete's time by {bound}")
    print(f"Coupled chains bound Exchange's time from the rarest set by {coupled.mixing_time()}\n")

    curves["Exchange, coupled chains"] = coupled
    plot_total_variation(curves, bounds={"AddDelete, path coupling": bound}, ax=axes)
    axes.set_title(title)


def main() -> None:
    keys = jax.random.split(jax.random.key(0), 3)
    kernel = kernels.RBF(np.arange(9.0), 0.6).with_quality(np.linspace(0.6, 1.5, 9))
    # Path coupling says nothing unless π is nearly geometric and the repulsion is weak.
    gdpp = GDPP(kernel, np.exp(-0.02 * (np.arange(10) - 3) ** 2))

    figure = Figure(figsize=(13, 4.8), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    compare("GDPP on 9 items", gdpp, keys[0], left)
    compare("k-DPP on 9 items, k = 4", KDPP(kernel, 4), keys[1], middle)

    report = mixing_report(gdpp, gdpp.sample_mcmc(keys[2], 1000))
    print(report)
    plot_marginals(report, ax=right).set_title("GDPP, the default sampler")
    figure.savefig("mixing_curves.png", dpi=110)
    print("Saved the curves and the marginals in mixing_curves.png")


if __name__ == "__main__":
    main()
