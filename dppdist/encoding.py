"""From labelled subsets to the 0/1 masks that the distributions take, and back."""

import dataclasses
import math
import numbers
import reprlib
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["decode", "encode", "encode_long"]

MAX_ENTRIES = 2_000_000_000  # 8 GB of int32


def encode(
    subsets: Iterable[Iterable[Any]], items: Iterable[Any] | None = None
) -> tuple[NDArray[np.int32], list[Any]]:
    """Turn M collections of labels into int32 masks of shape (M, N), and the N columns' labels.

    A label is any hashable value that is not missing (None, NaN, NA, NaT), and counts once however
    often a subset repeats it. `items` fixes the columns, and makes any other label an error. Its
    default is the labels that occur, sorted; those that cannot be sorted go by type, then by value.
    More than two billion entries (8 GB) are refused.

    >>> masks, items = encode([["tea", "milk"], [], ["eggs", "eggs"]])
    >>> items
    ['eggs', 'milk', 'tea']
    >>> masks.tolist()
    [[0, 1, 1], [0, 0, 0], [1, 0, 0]]
    """
    groups = [
        _as_list(subset, f"subset {row}", "Give each subset as a list, even if it has one label.")
        for row, subset in enumerate(
            _as_list(subsets, "subsets", "Pass a list of lists, or use encode_long on two columns.")
        )
    ]
    rows = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    labels = [label for group in groups for label in group]
    columns, items = _columns(labels, items, lambda i: f"in subset {rows[i]}")
    return _masks(rows, columns, len(groups), len(items)), items


def encode_long(
    subset_ids: Iterable[Any], item_ids: Iterable[Any], items: Iterable[Any] | None = None
) -> tuple[NDArray[np.int32], list[Any]]:
    """Like `encode`, for two columns of a table that has a row for each item of each subset.

    The masks are in order of first appearance of the subset id, so `subset_ids.unique()` names
    them. The two columns are paired by position, whatever their pandas index.

    >>> masks, items = encode_long([7, 3, 7], ["tea", "milk", "milk"])
    >>> items
    ['milk', 'tea']
    >>> masks.tolist()  # subset 7, then subset 3
    [[1, 1], [1, 0]]
    """
    subset_column, item_column = _column(subset_ids, "subset_ids"), _column(item_ids, "item_ids")
    if len(subset_column) != len(item_column):
        raise ValueError(
            f"subset_ids has length {len(subset_column)} but item_ids has length "
            f"{len(item_column)}. Pass two columns of the same table."
        )
    rows, ids = _factorize(subset_column, lambda i: f"at position {i} of subset_ids")
    columns, items = _columns(
        item_column, items, lambda i: f"at position {i} of item_ids (subset {ids[rows[i]]!r})"
    )
    return _masks(rows, columns, len(ids), len(items)), items


def decode(masks: ArrayLike, items: Iterable[Any]) -> list[Any]:
    """Turn 0/1 masks of shape (..., N) into lists of labels, nested like the leading axes.

    Each list is in the order of `items`, the labels of the N columns.

    >>> decode([1, 0, 1], ["eggs", "milk", "tea"])
    ['eggs', 'tea']
    >>> decode([[0, 1, 0], [0, 0, 0]], ["eggs", "milk", "tea"])
    [['milk'], []]
    """
    labels = _item_list(items)
    if _is_table(masks):
        raise ValueError(
            f"masks is a {type(masks).__name__}, whose keys would be ignored. "
            "Pass an array with its columns in the order of items."
        )
    try:
        array = np.asarray(masks)
    except ValueError as error:
        raise ValueError(
            f"masks has rows of unequal length. Each needs {len(labels)} entries, one per item."
        ) from error
    if array.dtype.kind in "OSUMm":
        raise ValueError(f"masks must be an array of zeros and ones, not of dtype {array.dtype}.")
    if array.shape[-1:] != (len(labels),):
        raise ValueError(
            f"masks has shape {array.shape}, but its last axis must have length {len(labels)}, "
            "one entry for each of items."
        )
    leading = array.shape[:-1]
    flat = array.reshape(math.prod(leading), len(labels))
    rows, columns = np.nonzero(flat)
    for i in np.flatnonzero(flat[rows, columns] != 1)[:1]:
        index = [int(j) for j in (*np.unravel_index(rows[i], leading), columns[i])]
        raise ValueError(
            f"masks{index} is {flat[rows[i], columns[i]]}, but a mask holds only zeros and ones. "
            "For counts, pass masks > 0; for an index vector, look its entries up in items."
        )
    chosen = [labels[column] for column in columns.tolist()]
    bounds = np.searchsorted(rows, np.arange(len(flat) + 1)).tolist()
    subsets = np.fromiter((chosen[a:b] for a, b in pairwise(bounds)), object, len(flat))
    return subsets.reshape(leading).tolist()


def _masks(rows: NDArray, columns: NDArray, num_subsets: int, num_items: int) -> NDArray[np.int32]:
    entries = num_subsets * num_items
    if entries > MAX_ENTRIES:
        raise ValueError(
            f"Masks for {num_subsets:,} subsets of {num_items:,} items would take "
            f"{4 * entries / 1e9:,.1f} GB; the limit is {MAX_ENTRIES:,} entries. Store each subset "
            "as an index vector padded with -1, and score those with d.indexed()."
        )
    masks = np.zeros((num_subsets, num_items), np.int32)
    masks[rows, columns] = 1
    return masks


def _columns(
    labels: Any, items: Iterable[Any] | None, where: Callable[[int], str]
) -> tuple[NDArray, list[Any]]:
    """Each label's column, and each column's label. `where` describes a position in `labels`."""
    codes, distinct = _factorize(labels, where)
    if items is None:
        items = _ordered(distinct)
    elif isinstance(items, set | frozenset):
        items = _ordered(_item_list(list(items)))
    else:
        items = _item_list(items)
    column_of = {item: column for column, item in enumerate(items)}
    unknown = [code for code, label in enumerate(distinct) if label not in column_of]
    if unknown:
        others = f", nor are {len(unknown) - 1} more" if len(unknown) > 1 else ""
        raise ValueError(
            f"The label {distinct[unknown[0]]!r} {where(int(np.argmax(codes == unknown[0])))} is "
            f"not in items, {reprlib.repr(items)}{others}. Add it to items, or drop it."
        )
    return np.array([column_of[label] for label in distinct], np.intp)[codes], items


def _factorize(labels: Any, where: Callable[[int], str]) -> tuple[NDArray, list[Any]]:
    """Number the labels in order of first appearance; return the numbers and distinct labels."""
    if isinstance(labels, list):
        # A dict keeps Python's equality and the objects themselves, where pandas would coerce.
        seen: dict[Any, int] = {}
        positions = []
        for label in labels:
            try:
                positions.append(seen.setdefault(label, len(seen)))
            except TypeError:
                raise ValueError(
                    f"The label {reprlib.repr(label)} {where(len(positions))} is an unhashable "
                    f"{type(label).__name__}. Use labels such as strings, numbers or tuples."
                ) from None
        codes, distinct = np.array(positions, np.intp), list(seen)
    else:
        codes, uniques = labels.factorize(use_na_sentinel=False)
        distinct = uniques.tolist()
    for code in _missing(distinct)[:1]:
        raise ValueError(
            f"Missing value {distinct[code]!r} {where(int(np.argmax(codes == code)))}. "
            "Drop it, or give it a label."
        )
    return codes, distinct


def _missing(labels: list[Any]) -> list[int]:
    import pandas as pd

    def is_missing(label: Any) -> bool:
        if isinstance(label, tuple | frozenset):
            # NaN differs from itself, so each tuple that holds one would count as a new label.
            return any(part is not None and is_missing(part) for part in label)
        return pd.isna(label) is True

    return [position for position, label in enumerate(labels) if is_missing(label)]


def _item_list(items: Iterable[Any]) -> list[Any]:
    codes, labels = _factorize(_column(items, "items"), lambda i: f"at position {i} of items")
    for i in np.flatnonzero(codes != np.arange(len(codes)))[:1]:
        raise ValueError(
            f"items holds {labels[codes[i]]!r} twice, at positions {codes[i]} and {i}. "
            "List each item once."
        )
    return labels


def _column(values: Any, name: str) -> Any:
    """An ordered sequence of labels: a list, or a pandas column that is faster left as it is."""
    import pandas as pd

    if isinstance(values, set | frozenset):
        raise ValueError(f"{name} is a set, which has no order. Pass a list or a column.")
    if isinstance(values, pd.Series | pd.Index) and values.dtype.kind in "iufMm":
        return values
    return _as_list(values, name, "Pass a list of labels, or one column, such as table['item'].")


def _as_list(values: Any, name: str, fix: str) -> list[Any]:
    if isinstance(values, str | bytes):
        problem = f"the string {reprlib.repr(values)}, which would be split into letters"
    elif _is_table(values):
        problem = f"a {type(values).__name__}, which would be read as its keys alone"
    elif not np.iterable(values):
        missing = "missing value" if _missing([values]) else "single value"
        problem = f"the {missing} {reprlib.repr(values)}, not a collection"
    elif isinstance(values, np.ndarray) and values.dtype.kind in "Mm":
        return list(values)  # tolist would turn nanosecond times into integers
    else:
        return values.tolist() if hasattr(values, "tolist") else list(values)
    raise ValueError(f"{name} is {problem}. {fix}")


def _is_table(values: Any) -> bool:
    # The class is asked, because a Series shows its index's labels as attributes.
    return isinstance(values, Mapping) or hasattr(type(values), "columns")


def _ordered(labels: list[Any]) -> list[Any]:
    try:
        ordered = sorted(labels)
        # Sets compare by inclusion: they sort without error, into an order that the input decides.
        if all(a < b for a, b in pairwise(ordered)):
            return ordered
    except (TypeError, ValueError):
        pass
    return sorted(labels, key=_sort_key)


def _sort_key(label: Any) -> tuple[str, Any]:
    """Order by type, then by value, in a way that no hash or memory address affects."""
    kind: Any = type(label)
    if isinstance(label, numbers.Real):
        return "", label
    if isinstance(label, str):
        return "str", label
    if isinstance(label, tuple):
        return "tuple", [_sort_key(part) for part in label]
    if isinstance(label, frozenset):
        return "frozenset", sorted(_sort_key(part) for part in label)
    name = f"{kind.__module__}.{kind.__qualname__}"
    if dataclasses.is_dataclass(label):
        return name, [_sort_key(getattr(label, field.name)) for field in dataclasses.fields(label)]
    # The default text is an address. Such objects tie, and stay in order of first appearance.
    anonymous = kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__
    return name, "" if anonymous else str(label)
