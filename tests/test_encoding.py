import dataclasses
import datetime
import doctest
import itertools
import os
import re
import subprocess
import sys
import tracemalloc
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dppdist import encoding
from dppdist.encoding import decode, encode, encode_long

seeded = settings(derandomize=True, max_examples=50, deadline=None, database=None)
atoms = st.integers() | st.text(max_size=2) | st.dates() | st.binary(max_size=2) | st.just(0.5)
labels = atoms | st.tuples(atoms, atoms) | st.frozensets(atoms, max_size=2)
DAYS = [pd.Timestamp("2024-03-01"), pd.Timestamp("2024-11-01")]
COLUMNS = [
    ("object", ["a", "b"]),
    ("object", [1, "1"]),
    ("object", [(1, "a"), (1, "b")]),
    ("string[python]", ["a", "b"]),
    ("string[pyarrow]", ["a", "b"]),
    ("category", ["a", "b"]),
    ("category", [1, 2]),
    ("Int64", [2**60, 2**60 + 1]),
    ("int64[pyarrow]", [2**60, 2**60 + 1]),
    ("boolean", [False, True]),
    ("float64", [0.5, 2.0]),
    ("datetime64[ns]", DAYS),
    ("date32[pyarrow]", [day.date() for day in DAYS]),
]


@dataclasses.dataclass(frozen=True)
class Bundle:
    parts: frozenset[str]


def column(values: list[Any], dtype: str) -> pd.Series:
    if "pyarrow" in dtype:
        pytest.importorskip("pyarrow")
    return pd.Series(values, index=["columns"] * len(values), dtype=dtype)


@seeded
@given(st.lists(st.lists(labels, max_size=4), max_size=5))
def test_round_trip(subsets: list[list[Any]]) -> None:
    masks, items = encode(subsets)
    assert masks.dtype == np.int32 and masks.shape == (len(subsets), len(items))
    assert masks.tolist() == [[item in subset for item in items] for subset in subsets]
    assert list(map(set, decode(masks, items))) == list(map(set, subsets))
    assert encode([subset[::-1] for subset in subsets[::-1]])[1] == items


@seeded
@given(st.lists(st.tuples(st.sampled_from([3, 1, "1", (0, 1)]), labels), max_size=10))
def test_long_rows_follow_first_appearance(pairs: list[tuple[Any, Any]]) -> None:
    groups: dict[Any, list[Any]] = {}
    for subset, item in pairs:
        groups.setdefault(subset, []).append(item)
    masks, items = encode_long((pair[0] for pair in pairs), (pair[1] for pair in pairs))
    expected_masks, expected_items = encode(groups.values())
    np.testing.assert_array_equal(masks, expected_masks, strict=True)
    assert items == expected_items


@pytest.mark.parametrize("outer", [list, tuple, iter, pd.Series])
@pytest.mark.parametrize("inner", [list, tuple, set, iter, np.array, jnp.array, pd.Index])
def test_containers(outer: Callable, inner: Callable) -> None:
    masks, items = encode(outer([inner([10, 2, 10]), inner([]), inner([3])]))
    assert masks.tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
    assert repr(items) == "[2, 3, 10]"


@pytest.mark.parametrize(("dtype", "values"), COLUMNS)
def test_pandas_columns(dtype: str, values: list[Any]) -> None:
    a, b = values
    masks, items = encode_long(column([b, a, b, b], dtype), column([b, b, a, b], dtype))
    assert masks.tolist() == [[1, 1], [0, 1]]
    assert repr(items) == repr(values)
    assert repr(decode([1, 1], column(values, dtype))) == repr(values)


@pytest.mark.parametrize(("dtype", "values"), COLUMNS)
def test_missing_values_in_pandas_columns(dtype: str, values: list[Any]) -> None:
    holed = column([*values, None], dtype)
    with pytest.raises(ValueError, match=r"Missing value .* position 2 of subset_ids"):
        encode_long(holed, [1, 2, 3])
    with pytest.raises(ValueError, match=r"Missing value .* position 2 of item_ids \(subset 3\)"):
        encode_long([1, 2, 3], holed)


@pytest.mark.parametrize(
    "missing", [None, np.nan, np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT", "s")]
)
def test_missing_labels(missing: Any) -> None:
    name = re.escape(repr(missing))
    with pytest.raises(ValueError, match=f"Missing value {name} in subset 2"):
        encode([["a"], [], ["b", missing]])
    with pytest.raises(ValueError, match=f"Missing value {name} at position 1 of items"):
        encode([["a"]], ["a", missing])
    with pytest.raises(ValueError, match="subset 1 is the missing value"):
        encode([["a"], missing])


def test_labels_come_back_as_they_went_in() -> None:
    mixed = [0.5, 1, 2**70, datetime.date(2024, 1, 1), frozenset("a"), "1", (1, None)]
    assert repr(encode([mixed[::-1]])[1]) == repr(mixed)
    times = np.array(DAYS, "datetime64[ns]")
    assert repr(encode([times])[1]) == repr(encode_long([0, 0], times)[1]) == repr(list(times))


def test_given_items_fix_the_columns() -> None:
    masks, items = encode(np.array([["a", "c"], ["a", "a"]]), np.array(["c", "b", "a"]))
    assert masks.tolist() == [[1, 0, 1], [0, 0, 1]]
    assert repr(items) == "['c', 'b', 'a']"
    assert encode_long([0], ["a"], iter("ba"))[0].tolist() == [[0, 1]]
    assert encode([], set("hgfedcba"))[1] == list("abcdefgh")


def test_nothing_to_encode() -> None:
    assert encode([])[0].shape == encode_long([], [])[0].shape == (0, 0)
    assert encode([], ["a"])[0].shape == encode_long([], [], ["a"])[0].shape == (0, 1)
    assert decode(*encode([[], []])) == [[], []]


def test_labels_without_a_total_order() -> None:
    sets = [frozenset("ab"), frozenset("ac"), frozenset("b")]
    cases: list[list[Any]] = [sets, [Bundle(parts) for parts in sets]]
    for expected in cases:
        assert all(encode([order])[1] == expected for order in itertools.permutations(expected))
    anonymous = [object() for _ in range(5)]
    assert encode([anonymous])[1] == anonymous
    assert encode([anonymous[::-1]])[1] == anonymous[::-1]


def test_order_ignores_the_hash_seed_and_import_leaves_pandas_alone() -> None:
    code = f"""
import runpy, sys
encode = runpy.run_path({encoding.__file__!r})["encode"]
assert "pandas" not in sys.modules
labels = [1, "a", "b", b"c", ("a", 1), (1, "a"), frozenset("az"), frozenset("by"), frozenset("cx")]
print([labels.index(item) for item in encode([set(labels)])[1]])
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(outputs) == 1


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("dtype", [bool, np.int32, np.float32, jnp.bfloat16])
def test_decode_nests_like_the_leading_axes(array: Callable, dtype: Any) -> None:
    items = [(0, 1), (2, 3)]
    masks = array([[[1, 1], [0, 0]], [[0, 1], [1, 0]]], dtype=dtype)
    assert decode(masks, items) == [[items, []], [[(2, 3)], [(0, 1)]]]
    assert decode(masks[0, 0], items) == items
    assert decode(masks[:, :0], items) == [[], []]
    assert decode(masks[:0], items) == []


TABLE = pd.DataFrame({"a": [1, 0], "b": [0, 1]})


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (encode, ([["a"], ["a", "z"]], ["a"]), "'z' in subset 1 is not in items"),
        (encode, ([[1, 2, 3]], ["1"]), "1 in subset 0 is not in items, ['1'], nor are 2 more"),
        (encode, (["milk", "eggs"],), "subset 0 is the string 'milk'"),
        (encode, ("milk",), "subsets is the string 'milk'"),
        (encode, ([["a"]], "ab"), "items is the string 'ab'"),
        (encode, ([[1], 2],), "subset 1 is the single value 2"),
        (encode, ([np.array(2)],), "subset 0 is the single value"),
        (encode, ([[1]], 5), "items is the single value 5"),
        (encode, (TABLE,), "subsets is a DataFrame"),
        (encode, ({(1, 2): ["a"]},), "subsets is a dict"),
        (encode, ([{"a": 0}],), "subset 0 is a dict"),
        (encode, ([["a"]], {"a": 1, "b": 0}), "items is a dict"),
        (encode, ([], ["a", "b", "b"]), "'b' twice, at positions 1 and 2"),
        (encode, ([[], [["a"]]],), "['a'] in subset 1 is an unhashable list"),
        (encode, ([], ["a", {"b"}]), "position 1 of items is an unhashable set"),
        (encode, ([[("a", np.nan)]],), "Missing value ('a', nan) in subset 0"),
        (encode_long, ([7, 8], ["a", "z"], ["a"]), "'z' at position 1 of item_ids (subset 8)"),
        (encode_long, ([1, 2], ["a"]), "length 2 but item_ids has length 1"),
        (encode_long, (TABLE, TABLE["b"]), "subset_ids is a DataFrame"),
        (encode_long, ("ab", "cd"), "subset_ids is the string 'ab'"),
        (encode_long, ([1, 2], {"a", "b"}), "item_ids is a set"),
        (encode_long, ([1], np.ones((1, 1))), "unhashable list"),
        (decode, ([[0, 1], [2, 0]], ["a", "b"]), "masks[1, 0] is 2"),
        (decode, ([0, -1], ["a", "b"]), "masks[1] is -1"),
        (decode, ([0.5, 1], ["a", "b"]), "masks[0] is 0.5"),
        (decode, ([1, np.nan], ["a", "b"]), "masks[1] is nan"),
        (decode, ([1, None], ["a", "b"]), "dtype object"),
        (decode, ([1, 0, 1], ["a", "b"]), "shape (3,), but its last axis must have length 2"),
        (decode, ([[1, 0], [1]], ["a", "b"]), "rows of unequal length"),
        (decode, (1, ["a"]), "shape ()"),
        (decode, (TABLE, ["b", "a"]), "masks is a DataFrame"),
        (decode, ([1, 0], {"a", "b"}), "items is a set"),
        (decode, ([1, 0], ["a", "a"]), "'a' twice"),
    ],
)
def test_bad_input(function: Callable, arguments: tuple, message: str) -> None:
    with pytest.raises(ValueError, match=re.escape(message)):
        function(*arguments)


def test_a_huge_result_is_refused_before_it_is_allocated() -> None:
    ids = range(45_000)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"8\.1 GB.*index vector.*d\.indexed\(\)"):
            encode_long(ids, ids)
        assert tracemalloc.get_traced_memory()[1] < 1e8
    finally:
        tracemalloc.stop()
    with pytest.raises(ValueError, match="45,000 subsets of 45,000 items"):
        encode([[]] * len(ids), ids)


def test_docstring_examples() -> None:
    result = doctest.testmod(encoding)
    assert result.attempted and not result.failed
