"""Plots of the evidence that a chain has mixed."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from .exact import check_eps

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .report import MixingReport


class Curve(Protocol):
    """What `exact_mixing` and `coupling_bound` return."""

    def total_variation(self, steps: ArrayLike, /) -> np.ndarray: ...

    def mixing_time(self, eps: float, /) -> float: ...


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _plain(label: Any) -> str:
    """Matplotlib would read what lies between two dollar signs as mathematics."""
    return str(label).replace("$", r"\$")


def _steps_past(times: Iterable[float]) -> np.ndarray:
    """Steps that reach past every finite time, about evenly spaced on a log scale.

    Their differences are powers of two, so that each costs an exact curve one matrix product.
    """
    last = 4 * max([4, *(time for time in times if time < math.inf)])
    steps = [1]
    while steps[-1] < last:
        steps.append(steps[-1] + (1 << max(steps[-1].bit_length() - 3, 0)))
    return np.array(steps, float)


def plot_total_variation(
    curves: Mapping[Any, Curve],
    steps: ArrayLike | None = None,
    *,
    bounds: Mapping[Any, float] | None = None,
    eps: float = 0.25,
    ax: "Axes | None" = None,
) -> "Axes":
    """The distance from the law against the number of steps, with a line at ``eps``.

    :param curves: results of `exact_mixing` or `coupling_bound`, by label. The second kind is
        dashed, in a band of two standard errors.
    :param steps: by default, from 1 to past the largest finite mixing time or bound.
    :param bounds: bounds on the mixing time at ``eps``, by label, for vertical lines.

    A bound of either kind that is labelled "A" or "A, ..." has the colour of the exact curve "A".

    >>> from matplotlib.figure import Figure
    >>> from dppdist import KDPP
    >>> from dppdist.diagnostics import exact_mixing
    >>> from dppdist.mcmc import Swap
    >>> curves = {"Swap": exact_mixing(KDPP(np.eye(5), 2), Swap())}
    >>> plot_total_variation(curves, ax=Figure().subplots()).get_xlabel()
    'steps'
    """
    check_eps(eps)
    if not curves:
        raise ValueError("curves is empty. Pass {label: exact_mixing(d, chain), ...}.")
    bounds = bounds or {}
    if steps is None:
        steps = _steps_past([*(c.mixing_time(eps) for c in curves.values()), *bounds.values()])
    steps = np.sort(np.ravel(steps))
    distances = {label: curve.total_variation(steps) for label, curve in curves.items()}
    ax, x = _axes(ax), steps.astype(float)

    exact = [label for label, curve in curves.items() if not hasattr(curve, "standard_error")]
    lines = [ax.plot(x, distances[label], label=_plain(label))[0] for label in exact]
    colors = {str(label): line.get_color() for label, line in zip(exact, lines, strict=True)}

    def color_of(label: Any) -> Any:
        return colors.get(str(label), colors.get(str(label).rpartition(",")[0]))

    for label, curve in curves.items():
        if hasattr(curve, "standard_error"):
            middle, margin = distances[label], 2 * curve.standard_error(steps)
            lines += ax.plot(x, middle, "--", color=color_of(label), label=_plain(label))
            low, high = np.clip([middle - margin, middle + margin], 0, 1)
            ax.fill_between(x, low, high, color=lines[-1].get_color(), alpha=0.15, linewidth=0)
    for label, bound in bounds.items():
        if bound < math.inf:
            color = color_of(label) or "0.2"
            lines.append(ax.axvline(float(bound), color=color, linestyle=":", label=_plain(label)))
        else:
            lines += ax.plot([], [], " ", label=f"{_plain(label)}: no finite bound")
    lines.append(ax.axhline(eps, color="0.6", linewidth=0.8, zorder=1, label=f"ε = {eps:g}"))

    if (x > 0).all():
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.set_xlim(left=0)
    ax.set(xlabel="steps", ylabel="total-variation distance", ylim=(-0.02, 1.02))
    # Left to find the lines itself, the legend would skip labels that start with an underscore.
    labels = [str(line.get_label()) for line in lines]
    # It goes below, since the curves cross the whole plot.
    ax.legend(lines, labels, loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, fontsize=9)
    return ax


def plot_marginals(report: "MixingReport", *, ax: "Axes | None" = None) -> "Axes":
    """Each item's share of the draws against its exact P(i ∈ S), with two standard errors.

    >>> import jax
    >>> from matplotlib.figure import Figure
    >>> from dppdist import DPP
    >>> from dppdist.diagnostics import mixing_report
    >>> d = DPP(np.diag([0.5, 1.0, 2.0]))
    >>> report = mixing_report(d, d.sample(jax.random.key(0), (4, 500)))
    >>> plot_marginals(report, ax=Figure().subplots()).get_xlabel()
    'exact P(i ∈ S)'
    """
    table = report.marginals
    if table is None:
        raise ValueError(
            "This report has no marginals to plot: the exact ones were out of reach. Its summary "
            "has R-hat and ESS for the items that it monitored."
        )
    exact, estimate, error = (table[name].to_numpy() for name in ("exact", "estimate", "error"))
    ax = _axes(ax)
    label = "items, ± 2 standard errors"
    ax.errorbar(exact, estimate, 2 * error, fmt="o", markersize=3, elinewidth=0.8, label=label)
    # The anchor counts towards the axes' limits, so it has to lie among the points.
    ax.axline((exact[0], exact[0]), slope=1, color="0.6", linewidth=0.8, zorder=1, label="equal")
    ax.set(xlabel="exact P(i ∈ S)", ylabel="share of the draws")
    ax.legend(fontsize=9)
    return ax
