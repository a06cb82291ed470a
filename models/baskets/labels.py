"""The user's names for items, groups and baskets, and the tables that they index."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from dppdist import encode


def as_index(labels: Any) -> pd.Index:
    return pd.Index(list(labels), tupleize_cols=False)


def locate(labels: Any, known: pd.Index, noun: str, fix: str) -> np.ndarray:
    """The place of each label among the ``known`` ones."""
    labels = as_index(labels)
    places = known.astype(object).get_indexer(labels.astype(object))
    if (places < 0).any():
        strange = reprlib.repr(labels[places < 0].unique().tolist())
        raise ValueError(
            f"Unknown {noun}: {strange}. The known ones are {reprlib.repr(known.tolist())}. {fix}"
        )
    return places


def number(labels: Any, noun: str, known: Any = None) -> tuple[np.ndarray, pd.Index]:
    """A number for each label, and the labels in order: ``known``, or else sorted."""
    try:
        codes, distinct = pd.factorize(pd.Series(labels))
    except TypeError as error:
        raise ValueError(f"Each of the {noun} must be one name or number: {error}.") from None
    if (codes < 0).any():
        raise ValueError(
            f"{(codes < 0).sum():,} of the {noun} are missing values. Drop them, or name them."
        )
    names = as_index(encode([distinct])[1] if known is None else encode([], known)[1])
    texts = names.map(str)
    if texts.has_duplicates:
        twins = names[texts == texts[texts.duplicated()][0]].tolist()
        raise ValueError(
            f"The {noun} hold both {twins[0]!r} and {twins[1]!r}, which would count as two. Read "
            "that column with dtype=str."
        )
    return locate(distinct, names, noun, f"Add them to {noun}, or drop them.")[codes], names


def table_by_name(values: Any, names: pd.Index, argument: str) -> pd.DataFrame:
    """One row of ``values`` for each name. What has no index of its own goes by position."""
    if isinstance(values, str):
        raise ValueError(
            f"{argument} must hold values, not the name of a column. Pass, for example, "
            f"table.groupby('product')[{values!r}].first()."
        )
    if isinstance(values, Mapping):
        values = pd.DataFrame(list(values.values()), as_index(values))
    if not isinstance(values, pd.Series | pd.DataFrame):
        if np.ndim(values) not in (1, 2) or len(values) != len(names):
            raise ValueError(
                f"{argument} must have a row for each of the {len(names):,} names "
                f"{reprlib.repr(names.tolist())}, but has shape {np.shape(values)}. A Series or a "
                "frame is matched by its index."
            )
        values = pd.DataFrame(values if isinstance(values, list) else np.asarray(values), names)
    table = pd.DataFrame(values)
    places = names.astype(object).get_indexer(as_index(table.index).astype(object))
    rows = table.set_axis(places)[places >= 0].dropna()
    rows = rows[~rows.set_axis(range(rows.shape[1]), axis=1).reset_index().duplicated().to_numpy()]
    if rows.index.has_duplicates:
        name = names[rows.index[rows.index.duplicated()]].tolist()[0]
        raise ValueError(
            f"{argument} has different values for {name!r}. Reduce them to one, for example with "
            "groupby(...).first() or .median()."
        )
    if len(rows) < len(names):
        absent = names.delete(rows.index.to_numpy()).tolist()
        raise ValueError(
            f"{argument} has no value for {len(absent):,} of the {len(names):,} names: "
            f"{reprlib.repr(absent)}. It must be indexed by those names, with nothing missing."
        )
    return rows.sort_index().set_axis(names)
