"""Tables as people hold them give the clean result, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from dppdist.models import baskets
from dppdist.models.baskets.batches import batches, index_vectors
from dppdist.models.baskets.design import describe

LISTS = [["tea", "jam"], ["egg"], ["jam", "egg", "bun"]]
ITEMS = ["bun", "egg", "jam", "tea"]
MASKS = np.array([[0, 0, 1, 1], [0, 1, 0, 0], [1, 1, 1, 0]])
TABLE = pd.DataFrame(
    {
        "order": [2, 0, 1, 2, 0, 2, 0],
        "product": ["jam", "tea", "egg", "egg", "jam", "bun", "tea"],
        "store": ["b", "a", "b", "b", "a", "b", "a"],
    },
    index=[5, 5, 3, 9, 1, 0, 2],
)
DATA = baskets.from_lists(LISTS)
STORES = ["a", "b", "b"]


def from_table(table=TABLE, **options):
    return baskets.from_table(table, "order", "product", **options)


@pytest.mark.parametrize(
    "data",
    [
        from_table(group="store"),
        from_table(TABLE.astype("category"), group="store"),
        from_table(TABLE.convert_dtypes(), group="store"),
        baskets.from_lists(LISTS, groups=pd.Series(STORES, [7, 8, 9])),
        baskets.from_lists(map(set, LISTS), groups=np.array(STORES)),
        baskets.from_lists(dict(enumerate(LISTS)), groups={2: "b", 0: "a", 1: "b"}),
        baskets.from_lists(TABLE.groupby("order")["product"].unique(), groups=STORES),
        baskets.from_masks(MASKS * 1.0, items=ITEMS, groups=STORES),
        baskets.from_masks(
            pd.DataFrame(MASKS, columns=ITEMS).iloc[:, ::-1], items=ITEMS, groups=STORES
        ),
        baskets.from_masks(sparse.csc_matrix(MASKS), items=ITEMS, groups=STORES),
        baskets.from_masks(
            pd.crosstab(TABLE["order"].to_numpy(), TABLE["product"].to_numpy()) > 0,
            groups=TABLE.set_index("order")["store"],
        ),
    ],
)
def test_every_form_gives_the_same_baskets(data):
    assert data.to_frame().to_numpy().tolist() == MASKS.tolist()
    assert (data.items.tolist(), data.ids.tolist()) == (ITEMS, [0, 1, 2])
    assert data.groups[data.group_codes].tolist() == STORES


def test_a_split_keeps_every_basket_and_every_name():
    train, test = from_table(items=[*ITEMS, "oil"]).split(0.34)
    assert sorted([*train.ids, *test.ids]) == [0, 1, 2]
    assert train.items.tolist() == test.items.tolist() == [*ITEMS, "oil"]


def test_tables_about_items_are_matched_by_name():
    kinds = pd.Series(["x", "y", "z", "x", "x", None], ["tea", "egg", "bun", "jam", "tea", "oil"])
    design, coords = describe(DATA, kinds, None, None, dict(tea=4, jam=3, egg=2, bun=1), "free", 1)
    assert design.kinds.tolist() == [-1, -1, 0, 0]  # a kind of one item has no similarity to learn
    assert coords["kind"].tolist() == ["x"]
    assert design.covariates.tolist() == [[1], [2], [3], [4]]


def fit(**options):
    return baskets.fit(DATA, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_table(TABLE.replace("egg", None)), "2 of the items are missing"),
        (lambda: from_table(TABLE.replace({"order": {1: np.nan}})), "'order' are missing"),
        (lambda: from_table(TABLE.assign(product=[7, "7", 1, 2, 3, 4, 5])), "dtype=str"),
        (lambda: from_table(TABLE.assign(store=list("abbbaba")), group="store"), "values for 2"),
        (lambda: from_table(group="shop"), "one of the columns"),
        (lambda: from_table(items=ITEMS[:3]), r"Unknown items: \['tea'\]"),
        (lambda: baskets.from_lists(["tea", "jam"]), "list of labels"),
        (lambda: baskets.from_lists(MASKS), "from_masks"),
        (lambda: baskets.from_lists(LISTS, groups=["a"]), "a row for each"),
        (lambda: baskets.from_masks(2 * MASKS), "masks > 0"),
        (lambda: baskets.from_masks([[1, np.nan]]), "zeros and ones"),
        (lambda: baskets.from_masks(MASKS, items=ITEMS[:3]), "4 columns"),
        (lambda: DATA.split(20), "between 0 and 1"),
        (lambda: baskets.fit(TABLE), "from_table"),
        (lambda: baskets.fit(DATA[:0]), "not empty"),
        (lambda: baskets.fit(baskets.from_lists([range(5001)])), "limit is 5,000"),
        (
            lambda: baskets.fit(baskets.from_masks(sparse.eye_array(800), groups=range(800))),
            "Merge groups",
        ),
        (lambda: fit(kinds="type"), "name of a column"),
        (lambda: fit(kinds={"tea": 1, "jam": 1}), r"no value .* \['bun', 'egg'\]"),
        (lambda: fit(kinds=[1, 1, 1, 1]), "two kinds"),
        (lambda: fit(kinds=[1, 1, 2, 2], rank=2), "Pass one"),
        (lambda: fit(features=list("abcd")), "get_dummies"),
        (lambda: fit(covariates=[1, 2, 3, np.inf]), "finite"),
        (lambda: fit(covariates=[1, 1, 1, 1]), "constant"),
        (lambda: fit(covariates=np.eye(2)[[0, 1, 1, 0]]), "linear function"),
        (lambda: fit(rank=10_000), "limited to 5,000"),
        (lambda: fit(size="poisson"), "negative_binomial"),
        (lambda: fit(segments=2, method="nuts"), "method='svi'"),
        (lambda: fit(num_warmup=5), "method='nuts'"),
        (lambda: fit(prior=lambda design: None), "must return a Law"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("one_shape", [False, True])
def test_batches_hold_each_basket_once_and_huge_ones_apart(one_shape):
    rng = np.random.default_rng(0)
    sizes = np.append(rng.geometric(0.05, 5000), [0, 700, 1110])
    groups = rng.integers(3, size=len(sizes))
    matrix = sparse.csr_array(np.arange(1110) < sizes[:, None])
    parts = list(batches(sizes, groups, 1110, 1 << 13, one_shape))
    assert sorted(np.concatenate([part.rows for part in parts])) == list(range(len(sizes)))
    for part in parts:
        found = (index_vectors(matrix[part.rows], part.width) >= 0).sum(1)
        assert found.tolist() == sizes[part.rows].tolist()
        assert found.min() >= part.least and (groups[part.rows] == part.group).all()
    assert sum(part.length * part.width for part in parts) < 5 * sizes.sum()
