"""The matching metric against brute force, and the oracle against its definition."""

import itertools
import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from benchmarks.data import data_folder
from benchmarks.oracle import naive_oracle
from dppdist.models.summarization import auc, filter_curve, oracle, score

TAGS = np.eye(6, dtype=int)


def brute_force(system, reference, tags, factor):
    def weight(i, j):
        a, b = set(np.flatnonzero(tags[i])), set(np.flatnonzero(tags[j]))
        return len(a & b) / len(a | b) * factor(i, j) if a | b else 0

    short, long = sorted([system, reference], key=len)
    return max(sum(map(weight, short, order)) for order in itertools.permutations(long, len(short)))


def random_case(seed, shots, people, longest):
    rng = np.random.default_rng(seed)
    tags = rng.random((shots, 5)) < 0.4  # few tags, so there are ties and empty shots
    sizes = rng.integers(1, longest + 1, people)
    return tags, [rng.choice(shots, size, replace=False).tolist() for size in sizes]


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({}, lambda i, j: 1),
        ({"window": 10}, lambda i, j: abs(i - j) <= 2),
        ({"gaussian": 10}, lambda i, j: math.exp(-((i - j) ** 2) / 8)),
        ({"gaussian": 0}, lambda i, j: i == j),
        ({"window": 0.3, "times": 0.1 * np.arange(12)}, lambda i, j: abs(i - j) <= 3),
        (
            {"window": 60, "times": pd.to_timedelta(np.arange(12), "min")},
            lambda i, j: abs(i - j) <= 1,
        ),
    ],
)
def test_score_equals_brute_force_matching(options, factor):
    for seed in range(25):
        tags, (a, b) = random_case(seed, 12, 2, 5)
        weight = brute_force(a, b, tags, factor)
        expected = weight / len(a), weight / len(b), 2 * weight / (len(a) + len(b))
        assert score(a, b, tags, **options) == pytest.approx(expected)


def test_curves_are_scores_at_each_width():
    tags, (a, b) = random_case(3, 40, 2, 12)
    for name in ("window", "gaussian"):
        expected = [score(a, b, tags, **{name: s}).f1 for s in range(0, 65, 5)]
        curve = filter_curve(a, b, tags, gaussian=name == "gaussian")
        assert curve == pytest.approx(expected)
        assert curve[-1] > curve[0]
        assert auc([curve] * 2) == pytest.approx([(curve[1:] + curve[:-1]).mean() / 2] * 2)


def test_every_form_of_a_summary_scores_the_same():
    mask = np.array([0, 1, 0, 0, 1, 0])
    forms = [mask, mask > 0, mask * 1.0, [4, 1], {1, 4}, [1, 4, -1], np.uint8([1, 4])]
    for form in [*forms, pd.Series(mask), pd.Series([4, 1], dtype=object)]:
        assert score(form, [1, 2, 3], pd.DataFrame(TAGS)) == (1 / 2, 1 / 3, 2 / 5)
    assert score([1], [1, 2], sparse.csr_array(TAGS)).recall == 1 / 2
    assert oracle({"Ann": [1, 2], "Bo": [1]}, TAGS).tolist() == [1]
    assert score([], [1], TAGS) == score([], [], TAGS) == (0, 0, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: score([6], [1], TAGS), "numbered from 0 to 5"),
        (lambda: score([0.5], [1], TAGS), "holds 0.5"),
        (lambda: score([np.nan], [1], TAGS), "holds nan"),
        (lambda: score([0, 1, 0], [1], TAGS), "more than once"),
        (lambda: score([True], [1], TAGS), "mask of length 1"),
        (lambda: score([1], [[1], [2]], TAGS), "reference must be one list"),
        (lambda: score([0, 1], [1], TAGS[:2]), "mask or shot numbers"),
        (lambda: score([1], [1], TAGS / 2), "zeros and ones"),
        (lambda: score([0], [1], [[pd.NA], [1], [0]]), "Fill missing values"),
        (lambda: score([1], [1], TAGS, window=pd.Timedelta("5s")), "number of seconds"),
        (lambda: oracle(pd.DataFrame({"Ann": [1], "Bo": [2]}), TAGS), "is a frame"),
        (lambda: score([1], [1], TAGS[0]), "shots, tags"),
        (lambda: score([1], [1], TAGS, window=-1), "0 or more"),
        (lambda: score([1], [1], TAGS, gaussian=True), "number of seconds"),
        (lambda: score([1], [1], TAGS, times=[0, 1]), "6 finite numbers"),
        (lambda: score(range(6000), range(6000), np.ones((6000, 1))), "pairs of shots"),
        (lambda: filter_curve([1], [1], TAGS, gaussian=10), "True or False"),
        (lambda: auc([1, 2]), "13 widths"),
        (lambda: auc([1, 2], [5, 0]), "rising"),
        (lambda: oracle([], TAGS), "empty"),
        (lambda: oracle([1, 2], TAGS), r"summaries\[0\] must be one list"),
        (lambda: oracle([[1]], TAGS, length=7), "from 0 to 6"),
        (lambda: oracle([[1]], TAGS, metric=lambda *_: np.nan), "must be finite"),
        (lambda: oracle([[1]], TAGS, metric=lambda *_: 0, window=5), "inside your metric"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("window", [np.inf, 15])
def test_oracle_equals_the_naive_one(window):
    for seed in range(40):
        tags, people = random_case(seed, 30, 1 + seed % 5, 16)
        assert oracle(people, tags, window=window).tolist() == naive_oracle(people, tags, window)


@pytest.mark.parametrize("length", [None, 1, 14])
def test_the_fast_oracle_equals_that_of_f1_as_a_metric(length):
    def f1(system, reference, concepts):
        return score(system, reference, concepts, gaussian=12).f1

    for seed in range(3):
        tags, people = random_case(seed, 16, 3, 14)
        fast = oracle(people, tags, length=length, gaussian=12)
        assert fast.tolist() == oracle(people, tags, length=length, metric=f1).tolist()
        assert length in (None, len(fast))


def test_oracle_by_hand():
    def jaccard(system, reference, _):
        return len({*system} & {*reference}) / len({*system} | {*reference})

    assert oracle([[0, 2], [2, 3], [3, 5]], TAGS, metric=jaccard).tolist() == [2, 3]
    assert oracle([[1, 3, 4], [1, 3, 4, 5]], TAGS, length=2).tolist() == [1, 3]
    assert oracle([[2], []], TAGS).tolist() == [2]
    # All shots look the same, so the tie goes to the one that two people chose.
    assert oracle([[4], [4], [2]], np.ones((6, 1))).tolist() == [4]


@pytest.mark.skipif(not (data_folder() / "ute_qfvs").exists(), reason="needs the UTE data")
def test_known_scores_on_the_ute_queries():
    folder = data_folder() / "ute_qfvs"
    with np.load(folder / "tags.npz") as file:
        videos = dict(file)
    even, people = [], []
    for query in json.loads((folder / "summaries.json").read_text(encoding="utf-8")):
        tags, users = videos[query["video"] + "_tags"], query["users"]
        spaced = np.linspace(0, len(tags) - 1, len(query["oracle"])).astype(int)
        even += [(spaced, user, tags) for user in users]
        people += [(a, b, tags) for a, b in itertools.combinations(users, 2)]
    for pairs, expected in ((even, (47.8, 10.8)), (people, (56.6, 37.5))):
        found = np.mean([(score(*pair).f1, auc(filter_curve(*pair))) for pair in pairs], axis=0)
        assert 100 * found == pytest.approx(expected, abs=0.05)
