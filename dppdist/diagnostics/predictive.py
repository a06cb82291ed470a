"""Predictive checks for observed sets: a statistic of the data, beside its replicated values."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse

from ..kernels import checks
from .containers import groups_of, is_fit

if TYPE_CHECKING:
    import pandas as pd

_MAX_BINS = 32
_MAX_PAIRED_ITEMS = 500


def check_prob(prob: float) -> None:
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, such as 0.9, but is {prob}.")


def _as_masks(sets: Any, name: str) -> np.ndarray:
    try:
        masks = sets.toarray() if sparse.issparse(sets) else np.asarray(sets)
        present = masks == 1
        valid = masks.dtype == bool or (present | (masks == 0)).all()
    except (TypeError, ValueError):  # lists of different lengths, or pandas' missing values
        valid = False
    if not valid:
        raise ValueError(
            f"{name} must hold only zeros and ones, one column for each item. For lists of items "
            "or index vectors, use dppdist.encode."
        )
    return present


def _from_fit(fit: Any, var_name: str | None) -> tuple[Any, Any, Any]:
    """The observed sets, their replicates and the names of the items."""
    groups = groups_of(fit)
    if not {"observed_data", "posterior_predictive"} <= set(groups):
        raise ValueError(
            f"The fit needs the groups observed_data and posterior_predictive, and has "
            f"{list(groups)}. Add them, or pass the observed and the replicated sets as arrays."
        )
    data, draws = groups["observed_data"], groups["posterior_predictive"]
    names = [name for name in data.data_vars if name in draws.data_vars and data[name].ndim == 2]
    chosen = [name for name in names if var_name in (None, name)]
    if len(chosen) != 1:
        raise ValueError(f"var_name must name one observed and replicated matrix, among {names}.")
    observed, replicated = data[chosen[0]], draws[chosen[0]]
    if set(observed.dims) <= set(replicated.dims):
        replicated = replicated.transpose(..., *observed.dims)
    return observed.to_numpy(), replicated.to_numpy(), observed[observed.dims[1]].to_numpy()


def _in_order(sets: Any, items: "pd.Index") -> Any:
    """A frame whose columns are the items is matched by name. All else goes by position."""
    columns = getattr(sets, "columns", None)
    if columns is None or not columns.is_unique or list(columns) == list(range(len(columns))):
        return sets
    places = columns.get_indexer(items)
    return sets.iloc[:, places] if sorted(places) == list(range(len(columns))) else sets


class _Sets(NamedTuple):
    observed: np.ndarray
    replicated: Iterable[Any]
    items: "pd.Index"

    def replicates(self) -> Iterator[np.ndarray]:
        """One at a time, so that the work never holds a copy of them all."""
        source: Any = self.replicated
        if getattr(source, "ndim", 0) > 3:
            array = np.asarray(source)
            source = (array[at] for at in np.ndindex(array.shape[:-2]))
        for replicate in source:
            masks = _as_masks(_in_order(replicate, self.items), "replicated")
            if masks.shape != self.observed.shape:
                raise ValueError(
                    f"Each replicate must have the shape of observed, {self.observed.shape}, but "
                    f"one has {masks.shape}. Pass an array of shape (replicates, sets, items)."
                )
            yield masks

    def measure(self, statistic: Callable[[np.ndarray], Any]) -> tuple[np.ndarray, np.ndarray]:
        values = [statistic(masks) for masks in self.replicates()]
        if len(values) < 2:
            raise ValueError(
                f"An interval needs several replicates, such as 200, and there are {len(values)}. "
                "A generator can be read only once."
            )
        return statistic(self.observed), np.array(values)


def _read(observed: Any, replicated: Any, items: Any, var_name: str | None) -> _Sets:
    import pandas as pd

    names = getattr(observed, "columns", None)
    if is_fit(observed) and replicated is None:
        observed, replicated, names = _from_fit(observed, var_name)
    elif is_fit(observed) or not isinstance(replicated, Iterable):
        raise ValueError("Pass either a fit alone, or the observed and the replicated sets.")
    masks = _as_masks(observed, "observed")
    if masks.ndim != 2 or not masks.size:
        raise ValueError(f"observed must have the shape (sets, items), but has {masks.shape}.")
    names = next(x for x in (items, names, range(masks.shape[1])) if x is not None)
    index = pd.Index(list(names), name="item", tupleize_cols=False)
    if len(index) != masks.shape[1]:
        raise ValueError(f"items has {len(index)} names, but the sets have {masks.shape[1]} items.")
    return _Sets(_as_masks(_in_order(observed, index), "observed"), replicated, index)


def _table(observed: np.ndarray, replicated: np.ndarray, index: Any, prob: float) -> "pd.DataFrame":
    import pandas as pd

    check_prob(prob)
    # Whole replicates as the ends, so that a count is never outside by interpolation alone.
    low = np.quantile(replicated, (1 - prob) / 2, axis=0, method="lower")
    high = np.quantile(replicated, (1 + prob) / 2, axis=0, method="higher")
    tail = np.minimum((replicated <= observed).sum(0), (replicated >= observed).sum(0))
    columns = {
        "observed": observed,
        "predicted": replicated.mean(0),
        "sd": replicated.std(0, ddof=1),
        "low": low,
        "high": high,
        "p_value": np.minimum(2 * (tail + 1) / (len(replicated) + 1), 1.0),
    }
    return pd.DataFrame(columns, index)


def _bin_starts(smallest: int, largest: int) -> np.ndarray:
    """The first size of each bin, and the size after the last bin."""
    if largest - smallest < _MAX_BINS:
        return np.arange(smallest, largest + 2)
    # They widen with the size, so that a long tail stays readable.
    return np.unique(np.geomspace(smallest + 1, largest + 2, _MAX_BINS).round().astype(int) - 1)


def check_sizes(
    observed: Any, replicated: Any = None, *, prob: float = 0.9, var_name: str | None = None
) -> "pd.DataFrame":
    """The number of sets of each size, observed and replicated.

    The columns are ``observed``; the replicates' mean (``predicted``), ``sd`` and central interval
    of probability ``prob`` (``low``, ``high``); and a two-sided ``p_value``. A row counts the sizes
    from its index to ``up_to``, which differ only where the sizes span a wide range.

    :param observed: zeros and ones of shape (M, N), or an ArviZ fit with the groups observed_data
        and posterior_predictive. ``var_name`` picks the variable, if it has several.
    :param replicated: an array of shape (..., M, N), or any iterable of (M, N) arrays.

    >>> check_sizes([[1, 0], [1, 1]], [[[1, 0], [0, 1]], [[1, 1], [0, 1]]])["predicted"].to_dict()
    {1: 1.5, 2: 0.5}
    """
    import pandas as pd

    own, others = _read(observed, replicated, None, var_name).measure(lambda masks: masks.sum(1))
    sizes = np.vstack([own, others])
    starts = _bin_starts(int(sizes.min()), int(sizes.max()))
    counts = np.array([np.histogram(row, starts - 0.5)[0] for row in sizes])
    table = _table(counts[0], counts[1:], pd.Index(starts[:-1], name="size"), prob)
    table.insert(0, "up_to", starts[1:] - 1)
    return table


def check_item_rates(
    observed: Any,
    replicated: Any = None,
    items: Any = None,
    *,
    prob: float = 0.9,
    var_name: str | None = None,
) -> "pd.DataFrame":
    """The share of the sets that hold each item. The rest is as for `check_sizes`.

    ``items`` names the rows. By default the names come from the fit, or from a frame's columns.
    Frames that hold these names in another order are matched by name.

    >>> table = check_item_rates([[1, 0], [1, 1]], np.ones((9, 2, 2)), ["tea", "jam"])
    >>> table["p_value"].to_dict()
    {'tea': 1.0, 'jam': 0.2}
    """
    sets = _read(observed, replicated, items, var_name)
    return _table(*sets.measure(lambda masks: masks.mean(0)), sets.items, prob)


def check_pair_rates(
    observed: Any,
    replicated: Any = None,
    items: Any = None,
    *,
    max_items: int = 50,
    prob: float = 0.9,
    var_name: str | None = None,
) -> "pd.DataFrame":
    """The share of the sets that hold each pair, among the ``max_items`` most frequent items.

    The rest is as for `check_item_rates`.

    >>> table = check_pair_rates([[1, 0], [1, 1]], np.ones((9, 2, 2)), ["tea", "jam"])
    >>> table["observed"].to_dict()
    {('tea', 'jam'): 0.5}
    """
    import pandas as pd

    sets = _read(observed, replicated, items, var_name)
    count = min(checks.as_count(max_items, "max_items", least=2), len(sets.items))
    if not 2 <= count <= _MAX_PAIRED_ITEMS:
        raise ValueError(
            f"Pairs are checked among 2 to {_MAX_PAIRED_ITEMS} items, not {count}. See max_items."
        )
    chosen = np.sort(np.argsort(-sets.observed.sum(0), kind="stable")[:count])
    first, second = np.triu_indices(count, 1)

    def rates(masks: np.ndarray) -> np.ndarray:
        columns = masks[:, chosen].astype(float)
        return (columns.T @ columns)[first, second] / len(masks)

    names = sets.items[chosen]
    index = pd.MultiIndex.from_arrays([names[first], names[second]], names=["item", "other"])
    return _table(*sets.measure(rates), index, prob)
