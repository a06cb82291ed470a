"""Maps of point patterns, and their envelopes."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from .patterns import Envelope, check_l_function, check_nearest_neighbours, read_pattern
from .predictive_plots import BAND, MODEL, OBSERVED, OUTSIDE, is_outside

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAPS = 4


def _map(ax: "Axes", points: np.ndarray, bounds: np.ndarray, title: str, color: str) -> None:
    size = np.clip(30 / np.sqrt(len(points) + 1), 0.7, 4)
    ax.plot(*points.T, "o", color=color, ms=size, mew=0, clip_on=False)
    ax.set(xlim=bounds[0], ylim=bounds[1], aspect="equal", xticks=[], yticks=[])
    ax.set_title(f"{title}, {len(points):,} points", fontsize=9)


def _curve(ax: "Axes", envelope: Envelope, poisson: np.ndarray, label: str) -> None:
    table = envelope.table
    band = f"simulated, {100 * envelope.prob:g}% global envelope"
    ax.fill_between(table.index, table["low"], table["high"], color=BAND, lw=0, label=band)
    ax.plot(table.index, table["predicted"], color=MODEL, lw=1, label="simulated, mean")
    ax.plot(table.index, poisson, ":", color="0.35", lw=1.2, label="Poisson process")
    ax.plot(table.index, table["observed"], color=OBSERVED, lw=1.2, label="observed")
    ax.plot(
        table["observed"][is_outside(table)], "D", color=OUTSIDE, ms=3.5, mew=0, label="outside"
    )
    ax.set(xlabel="distance r", ylabel=label)
    ax.set_title(f"p = {envelope.p_value:.2g}", fontsize=9)


def plot_pattern(
    observed: Any,
    simulated: Iterable[Any],
    window: ArrayLike,
    *,
    prob: float = 0.95,
    figure: "Figure | None" = None,
) -> "Figure":
    """The observed map beside three simulated ones, above both envelopes and their p-values.

    The arguments are as for `check_nearest_neighbours`. ``figure`` is an empty one to draw in.

    >>> from matplotlib.figure import Figure
    >>> uniform = np.random.default_rng(0).random((40, 25, 2))
    >>> len(plot_pattern(uniform[0], uniform[1:], (0, 1, 0, 1), figure=Figure()).axes)
    6
    """
    points, bounds = read_pattern(observed, window)
    patterns = [read_pattern(pattern, bounds)[0] for pattern in simulated]
    nearest = check_nearest_neighbours(points, patterns, bounds, prob=prob)
    pairs = check_l_function(points, patterns, bounds, prob=prob)
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(9, 5.8))
    figure.set_layout_engine("constrained")

    width, height = np.ptp(bounds, axis=1)
    layout = figure.add_gridspec(2, 1, height_ratios=(2, 3))
    rows = 2 if width > 3 * height else 1
    places = layout[0].subgridspec(rows, _MAPS // rows)
    _map(figure.add_subplot(places[0]), points, bounds, "observed", OBSERVED)
    for i, pattern in enumerate(patterns[: _MAPS - 1], 1):
        _map(figure.add_subplot(places[i]), pattern, bounds, "simulated", MODEL)

    places = layout[1].subgridspec(1, 2)
    left, right = figure.add_subplot(places[0]), figure.add_subplot(places[1])
    discs = np.pi * nearest.table.index.to_numpy() ** 2 * len(points) / (width * height)
    _curve(left, nearest, -np.expm1(-discs), "share with a neighbour within r, G(r)")
    _curve(right, pairs, np.zeros(len(pairs.table)), "L(r) − r")
    figure.legend(
        *left.get_legend_handles_labels(), loc="outside lower center", ncols=5, fontsize=8
    )
    return figure
