"""Plots of the predictive checks for observed sets."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from .plots import _axes, _plain
from .predictive import check_item_rates, check_pair_rates, check_sizes

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_MAX_ROWS = 30  # more names than these do not fit along an axis
_MAX_NAMED = 5
BAND, MODEL, OBSERVED, OUTSIDE = "#a6cbe6", "C0", "black", "C3"


def _short(name: Any, letters: int) -> str:
    text = " ".join(str(name).split())
    if len(text) > letters:  # names often differ only at one end
        text = f"{text[: letters - 9]}…{text[-8:]}"
    return _plain(text)


def _short_names(names: Iterable[Any], letters: int) -> dict[Any, str]:
    """Names that would become alike get twice the letters."""
    short = {name: _short(name, letters) for name in names}
    counts = Counter(short.values())
    return {name: _short(name, 2 * letters) if counts[x] > 1 else x for name, x in short.items()}


def is_outside(table: "pd.DataFrame") -> np.ndarray:
    return ((table["observed"] < table["low"]) | (table["observed"] > table["high"])).to_numpy()


def _mark(ax: "Axes", table: "pd.DataFrame", x: Any, y: Any, size: float) -> None:
    """The observed values. Those outside their intervals differ in colour and in shape."""
    outside, x, y = is_outside(table), np.asarray(x), np.asarray(y)
    for shown, color, shape, where in (
        (~outside, OBSERVED, "o", "inside"),
        (outside, OUTSIDE, "D", "outside"),
    ):
        label = f"observed, {where} ({shown.sum():,})"
        ax.plot(x[shown], y[shown], shape, color=color, ms=size, mew=0, label=label, zorder=3)


def _band(prob: float, width: float) -> dict[str, Any]:
    label = f"predicted, {100 * prob:g}% interval"
    return {"color": BAND, "linewidth": width, "label": label}


def _spans_decades(values: np.ndarray) -> bool:
    positive = values[values > 0]
    return bool(positive.size and positive.max() > 30 * positive.min())


def _plain_ticks(axis: "Axis", least: float, most: float) -> None:
    """Ticks at 0, 1, 3, 10, 30 and so on. Powers of ten alone can leave an axis with one label."""
    from matplotlib.ticker import FixedLocator

    powers = least * 10.0 ** np.arange(np.log10(most / least) + 1)
    axis.set_major_locator(FixedLocator([0, *np.outer(powers, [1, 3]).flat]))
    axis.set_major_formatter("{x:g}")


def _rows(ax: "Axes", table: "pd.DataFrame", names: list[str], what: str, prob: float) -> None:
    places = np.argsort(np.argsort(table["predicted"].to_numpy()))
    ax.hlines(places, table["low"], table["high"], **_band(prob, 6))
    ax.plot(table["predicted"], places, "|", color=MODEL)
    _mark(ax, table, table["observed"], places, 4.5)
    ax.set_yticks(places, names, fontsize=8)
    ax.set(xlabel=f"share of the sets that hold the {what}", ylim=(-0.7, len(places) - 0.3))
    ax.grid(axis="y", color="0.93")
    ax.set_axisbelow(True)
    ax.legend(fontsize=8, loc="best")


def _name_the_worst(ax: "Axes", table: "pd.DataFrame", names: list[str], step: float) -> None:
    """Numbers at the points and a key in the corner, since names at the points would collide."""
    misses = ((table["observed"] - table["predicted"]).abs() / (table["sd"] + step)).to_numpy()
    outside = np.flatnonzero(is_outside(table))
    key = []
    for number, row in enumerate(outside[np.argsort(-misses[outside])][:_MAX_NAMED], 1):
        place = table["predicted"].iloc[row], table["observed"].iloc[row]
        ax.annotate(str(number), place, (3, 2), textcoords="offset points", fontsize=8, zorder=4)
        key.append(f"{number}  {names[row]}")
    if key:
        text = "\n".join(["furthest outside:", *key])
        ax.annotate(text, (0, 0), (0, -36), "axes fraction", "offset points", fontsize=8, va="top")


def _scatter(ax: "Axes", table: "pd.DataFrame", names: list[str], what: str, prob: float) -> None:
    observed, predicted = table["observed"].to_numpy(), table["predicted"].to_numpy()
    few = len(table) <= 300
    ax.vlines(predicted, table["low"], table["high"], **_band(prob, 2 if few else 1))
    _mark(ax, table, predicted, observed, 3.5 if few else 2.2)
    ends = [predicted.min(), predicted.max()]
    ax.plot(ends, ends, color=MODEL, linewidth=0.8, zorder=2)
    shares = table[["observed", "low", "high"]].to_numpy()
    step = np.min(shares, where=shares > 0, initial=1.0)
    if _spans_decades(observed):
        linear = 10 ** np.ceil(np.log10(step))  # a logarithm alone would hide the zeros
        for set_scale, axis in (ax.set_xscale, ax.xaxis), (ax.set_yscale, ax.yaxis):
            set_scale("symlog", linthresh=linear, linscale=0.6)
            _plain_ticks(axis, linear, 1)
        ax.autoscale_view()
    ax.set(xlabel=f"predicted share of the sets that hold the {what}", ylabel="observed share")
    ax.legend(fontsize=8, loc="upper left")
    _name_the_worst(ax, table, names, np.diff(np.unique(shares)).min(initial=1.0))


def _plot_rates(
    table: "pd.DataFrame", names: list[str], what: str, prob: float, ax: "Axes | None"
) -> "Axes":
    ax = _axes(ax)
    (_rows if len(table) <= _MAX_ROWS else _scatter)(ax, table, names, what, prob)
    return ax


def plot_sizes(
    observed: Any,
    replicated: Any = None,
    *,
    prob: float = 0.9,
    var_name: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The observed number of sets of each size, on the predictive intervals of `check_sizes`.

    >>> from matplotlib.figure import Figure
    >>> sets = np.random.default_rng(0).random((101, 50, 8)) < 0.3
    >>> plot_sizes(sets[0], sets[1:], ax=Figure().subplots()).get_ylabel()
    'sets'
    """
    table = check_sizes(observed, replicated, prob=prob, var_name=var_name)
    ax, places = _axes(ax), np.arange(len(table))
    ax.vlines(places, table["low"], table["high"], **_band(prob, 6))
    ax.plot(places, table["predicted"], "_", color=MODEL)
    _mark(ax, table, places, table["observed"], 4.5)
    names = [str(a) if a == b else f"{a}–{b}" for a, b in table["up_to"].items()]
    ax.set_xticks(places, names)
    if sum(map(len, names)) > 30:
        ax.tick_params("x", labelrotation=90, labelsize=8)
    if _spans_decades(table["observed"].to_numpy()):
        ax.set_yscale("symlog", linthresh=1, linscale=0.4)
        top = table[["observed", "high"]].to_numpy().max()
        _plain_ticks(ax.yaxis, 1, top)
        ax.set_ylim(-0.4, 3 * top)
    ax.set(xlabel="items in the set", ylabel="sets")
    ax.legend(fontsize=8, loc="best")
    return ax


def plot_item_rates(
    observed: Any,
    replicated: Any = None,
    items: Any = None,
    *,
    prob: float = 0.9,
    var_name: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The observed rate of each item, on the predictive intervals of `check_item_rates`.

    Up to 30 items get a named row each. More go against their predicted rates, and the worst are
    named.

    >>> from matplotlib.figure import Figure
    >>> sets = np.random.default_rng(0).random((101, 50, 2)) < [0.6, 0.3]
    >>> ax = plot_item_rates(sets[0], sets[1:], ["tea", "jam"], ax=Figure().subplots())
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['tea', 'jam']
    """
    table = check_item_rates(observed, replicated, items, prob=prob, var_name=var_name)
    short = _short_names(table.index, 36)
    return _plot_rates(table, [short[name] for name in table.index], "item", prob, ax)


def plot_pair_rates(
    observed: Any,
    replicated: Any = None,
    items: Any = None,
    *,
    max_items: int = 50,
    prob: float = 0.9,
    var_name: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """As `plot_item_rates`, for the pairs of `check_pair_rates`.

    >>> from matplotlib.figure import Figure
    >>> sets = np.random.default_rng(0).random((101, 50, 20)) < 0.3
    >>> plot_pair_rates(sets[0], sets[1:], ax=Figure().subplots()).get_ylabel()
    'observed share'
    """
    table = check_pair_rates(
        observed, replicated, items, max_items=max_items, prob=prob, var_name=var_name
    )
    short = _short_names((name for pair in table.index for name in pair), 22)
    names = [f"{short[first]} + {short[second]}" for first, second in table.index]
    return _plot_rates(table, names, "pair", prob, ax)
