"""Baskets as people hold them: a long table, lists of labels, or masks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from .labels import as_index, number, table_by_name


@dataclasses.dataclass(frozen=True, eq=False)
class Baskets:
    """M baskets over N items. ``data[rows]`` takes some by position, and keeps all the names.

    >>> data = from_lists([["tea", "milk"], ["eggs"], ["tea"]])
    >>> data[1:], data.sizes.tolist()
    (Baskets(2 baskets of 3 items), [2, 1, 1])
    """

    matrix: sparse.csr_array  # (M, N), true where a basket holds an item
    ids: pd.Index
    items: pd.Index
    group_codes: np.ndarray  # (M,): places in `groups`, or zeros
    groups: pd.Index | None
    can_be_empty: bool  # a long table cannot show an empty basket

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        groups = "" if self.groups is None else f", in {len(self.groups):,} groups"
        return f"Baskets({len(self):,} baskets of {len(self.items):,} items{groups})"

    def __getitem__(self, rows: Any) -> "Baskets":
        rows = np.atleast_1d(np.arange(len(self))[rows])
        taken = {name: getattr(self, name)[rows] for name in ("matrix", "ids", "group_codes")}
        return dataclasses.replace(self, **taken)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.matrix.indptr)

    def split(self, share: float = 0.2, seed: int = 0) -> tuple["Baskets", "Baskets"]:
        """Training baskets, and a random ``share`` held out. Both know every item and group.

        >>> [len(part) for part in from_lists([["tea"]] * 10).split()]
        [8, 2]
        """
        count = round(share * len(self)) if 0 < share < 1 else 0
        if not 0 < count < len(self):
            raise ValueError(
                f"share must lie between 0 and 1, and leave some of the {len(self):,} baskets on "
                f"each side, but is {share}."
            )
        held = np.random.default_rng(seed).permutation(len(self)) < count
        return self[~held], self[held]

    def to_frame(self) -> pd.DataFrame:
        """Zeros and ones, with a row for each basket and a column for each item.

        >>> from_lists([["tea"], ["eggs"]]).to_frame()["tea"].tolist()
        [1, 0]
        """
        return pd.DataFrame(self.matrix.astype(np.int32).toarray(), self.ids, self.items)


def _assemble(
    rows: np.ndarray, columns: np.ndarray, ids: pd.Index, items: pd.Index, groups: Any, empty: bool
) -> Baskets:
    matrix = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (len(ids), len(items)))
    if groups is None:
        return Baskets(matrix, ids, items, np.zeros(len(ids), int), None, empty)
    table = table_by_name(groups, ids, "The baskets' groups")
    if table.shape[1] != 1:
        raise ValueError(f"groups must be one column, but has {table.shape[1]}. Join them in one.")
    return Baskets(matrix, ids, items, *number(table.iloc[:, 0], "groups"), empty)


def _ids(baskets: Any, count: int, groups: Any) -> tuple[pd.Index, Any]:
    """The baskets' own index if it names them. If not, their groups too go by position."""
    if isinstance(baskets, pd.Series | pd.DataFrame) and baskets.index.is_unique:
        return as_index(baskets.index), groups
    return pd.RangeIndex(count), groups.tolist() if isinstance(groups, pd.Series) else groups


def from_table(
    table: pd.DataFrame, basket: Any, item: Any, *, group: Any = None, items: Any = None
) -> Baskets:
    """From a table with a row for each item of each basket. A repeated row counts once.

    :param basket: the name of the column that identifies the basket; ``item`` likewise.
    :param group: a column that sorts the baskets into groups, such as stores.
    :param items: all items on offer, if some are in no basket.

    >>> orders = pd.DataFrame({"order": [7, 3, 7, 7], "product": ["tea", "jam", "jam", "tea"]})
    >>> from_table(orders, "order", "product").to_frame()
       jam  tea
    3    1    0
    7    1    1
    """
    if not isinstance(table, pd.DataFrame):
        raise ValueError(
            f"table must be a pandas DataFrame, but is a {type(table).__name__}. For other forms, "
            "use from_lists or from_masks."
        )
    for name in (basket, item) if group is None else (basket, item, group):
        if not pd.api.types.is_hashable(name) or table.columns.tolist().count(name) != 1:
            raise ValueError(
                f"basket, item and group must each name one of the columns "
                f"{table.columns.tolist()}, and this does not: {name!r:.60}"
            )
    rows, ids = number(table[basket], f"baskets in the column {basket!r}")
    columns, items = number(table[item], "items", items)
    groups = None if group is None else table[group].set_axis(ids[rows])
    return _assemble(rows, columns, ids, items, groups, False)


def from_lists(baskets: Any, *, groups: Any = None, items: Any = None) -> Baskets:
    """From a collection of labels for each basket. The rest is as for `from_table`.

    ``baskets`` is a list, or a Series or dict whose keys name them. ``groups`` has one label each.

    >>> from_lists([["tea", "jam"], []], groups=["north", "south"])
    Baskets(2 baskets of 2 items, in 2 groups)
    """
    if isinstance(baskets, Mapping):
        baskets = pd.Series(list(baskets.values()), as_index(baskets), object)
    if isinstance(baskets, pd.DataFrame) or not np.iterable(baskets):
        raise ValueError("baskets must be lists of labels. Else use from_table or from_masks.")
    lists = []
    for basket in baskets:
        if isinstance(basket, str | bytes) or not np.iterable(basket):
            raise ValueError(f"Each basket must be a list of labels, but one is {basket!r}.")
        lists.append(basket.tolist() if hasattr(basket, "tolist") else list(basket))
    labels = pd.Series([label for basket in lists for label in basket], dtype=object)
    columns, items = number(labels, "items", items)
    lengths = [len(basket) for basket in lists]
    if set(labels) <= {0, 1} and len(set(lengths)) == 1 and lengths[0] > 2:
        raise ValueError("These baskets are masks, not lists of labels. Read them with from_masks.")
    rows = np.repeat(np.arange(len(lists)), lengths)
    ids, groups = _ids(baskets, len(lists), groups)
    return _assemble(rows, columns, ids, items, groups, True)


def _columns(own: Any, items: Any) -> tuple[np.ndarray, pd.Index]:
    """The item in each column, and the items. A column that has one of their names keeps it."""
    names = number([], "items", own if items is None else items)[1]
    if list(own) != list(range(len(own))) and as_index(own).isin(names).any():
        return number(number([], "items", own)[1], "items", names)
    if len(names) != len(own):
        raise ValueError(f"items has {len(names)} names, but masks has {len(own)} columns.")
    return np.arange(len(own)), names


def from_masks(masks: Any, *, groups: Any = None, items: Any = None) -> Baskets:
    """From zeros and ones of shape (M, N): an array, a sparse matrix, or a frame with names.

    ``items`` names the columns; but if it holds a frame's own names, it lists all items on offer.
    ``groups`` has one label for each row.

    >>> from_masks([[1, 0], [1, 1]], items=["tea", "jam"]).sizes.tolist()
    [1, 2]
    """
    try:
        array = masks if sparse.issparse(masks) else np.asarray(masks)
        entries = sparse.coo_array(array if array.dtype.kind in "biu" else array.astype(float))
        valid = entries.ndim == 2 and np.isin(entries.data, (0, 1)).all()
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(
            "masks must be a table of zeros and ones, with a column for each item. For counts, "
            "pass masks > 0; for labels, use from_lists or from_table."
        )
    places, names = _columns(getattr(masks, "columns", range(entries.shape[1])), items)
    ids, groups = _ids(masks, entries.shape[0], groups)
    entries.eliminate_zeros()
    return _assemble(entries.row, places[entries.col], ids, names, groups, True)
