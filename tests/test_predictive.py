"""Predictive checks of sets and of point patterns, against direct counts and known laws."""

import itertools

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import sparse, stats

from dppdist.diagnostics import (
    check_item_rates,
    check_l_function,
    check_nearest_neighbours,
    check_pair_rates,
    check_sizes,
    plot_item_rates,
    plot_pair_rates,
    plot_pattern,
    plot_sizes,
    read_pattern,
    to_arviz,
)

RATES = np.array([0.5, 0.4, 0.3, 0.2, 0.1])
NAMES = ["$5 or $6 \\tea", "_jam", "茶", 7, "oil"]
SETS = (np.random.default_rng(0).random((401, 300, 5)) < RATES).astype(np.int8)
CHECKS = check_sizes, check_item_rates, check_pair_rates


def test_tables_match_direct_counts_and_binomial_intervals():
    sizes, items, pairs = (check(SETS[0], SETS[1:]) for check in CHECKS)
    for size, row in sizes.iterrows():
        counts = (SETS.sum(2) == size).sum(1)
        assert (row["observed"], row["predicted"]) == (counts[0], counts[1:].mean())
    for i, j in itertools.combinations(range(5), 2):
        assert pairs.loc[(i, j), "observed"] == np.mean(SETS[0, :, i] & SETS[0, :, j])
    exact = np.transpose(stats.binom.interval(0.9, 300, RATES))
    np.testing.assert_allclose(300 * items[["low", "high"]], exact, atol=3)


def test_only_the_pair_check_sees_a_fault_in_one_pair():
    observed = SETS[0].copy()
    observed[:, 0].sort()
    observed[::-1, 1].sort()  # the same rates, but never together
    assert check_item_rates(observed, SETS[1:])["p_value"].min() > 0.02
    p_values = check_pair_rates(observed, SETS[1:], NAMES)["p_value"]
    assert list(p_values.index[p_values < 0.005]) == [tuple(NAMES[:2])]


@pytest.mark.parametrize("check", CHECKS)
def test_every_form_of_the_data_gives_one_table(check):
    frame = pd.DataFrame(SETS[0].astype(bool), columns=NAMES)
    expected = check(frame, SETS[1:])
    coords = {"product": frame.columns}
    draws = SETS[1:].reshape(2, 200, 300, 5)
    fit = to_arviz(
        {
            "observed_data": xr.Dataset({"y": (("basket", "product"), SETS[0])}, coords),
            "posterior_predictive": xr.Dataset(
                {"y": (("chain", "draw", "basket", "product"), draws)}, coords
            ),
        }
    )
    for table in check(fit), check(frame, draws), check(frame, map(sparse.csr_array, SETS[1:])):
        pd.testing.assert_frame_equal(table, expected)


def test_frames_in_another_order_are_matched_by_name():
    frames = [pd.DataFrame(sets, columns=NAMES).iloc[:, ::-1] for sets in SETS[:9]]
    expected = check_item_rates(SETS[0], SETS[1:9], NAMES)
    pd.testing.assert_frame_equal(check_item_rates(frames[0], SETS[1:9], NAMES), expected)
    pd.testing.assert_frame_equal(check_item_rates(frames[0][NAMES], frames[1:]), expected)


def test_shortened_names_stay_distinct():
    names = [f"soft drinks 556984{i} (12 OZ)" for i in range(3)]
    ax = plot_pair_rates(SETS[0, :, :3], SETS[1:9, :, :3], names, ax=Figure().subplots())
    assert len({label.get_text() for label in ax.get_yticklabels()}) == 3


def test_a_long_tail_of_sizes_is_binned_and_none_is_lost():
    sizes = np.random.default_rng(0).lognormal(2.5, 1.5, (11, 200, 1)).clip(1, 1110)
    sets = np.arange(1200) < sizes
    table = check_sizes(sets[0], sets[1:])
    assert len(table) <= 32 and table["observed"].sum() == 200
    assert np.isclose(table["predicted"].sum(), 200)
    assert list(table["up_to"][:-1] + 1) == list(table.index[1:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SETS[0],), "either a fit alone"),
        ((SETS[0], SETS[1]), "shape of observed"),
        ((SETS[0], SETS[1:, :10]), "shape of observed"),
        ((SETS[0], SETS[1:2]), "several replicates"),
        ((SETS[0], SETS[1:] - 2), "zeros and ones"),
        ((SETS[0] * np.nan, SETS[1:]), "zeros and ones"),
        (([["tea"], ["tea", "jam"]], SETS[1:]), "dppdist.encode"),
        ((SETS[0], SETS[1:], NAMES[:2]), "has 2 names"),
        ((to_arviz({"observed_data": xr.Dataset({"y": 1})}),), "posterior_predictive"),
    ],
)
def test_bad_sets_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        check_item_rates(*arguments)


def test_plots_keep_names_as_text_and_name_the_worst_of_many():
    figure = Figure()
    axes = figure.subplots(3)
    plot_sizes(SETS[0], SETS[1:], ax=axes[0])
    plot_item_rates(SETS[0, :, :2], SETS[1:, :, :2], NAMES[:2], ax=axes[1])
    many = np.random.default_rng(0).random((41, 200, 2000), "f") < np.geomspace(0.3, 0.003, 2000)
    many[0, :, 3] = many[0, :, 9] = many[0, :, 3] | many[0, :, 9]
    plot_pair_rates(many[0], many[1:], [f"${i}" for i in range(2000)], ax=axes[2])
    figure.draw_without_rendering()  # as mathematics, \tea would fail here
    assert axes[2].texts[-1].get_text().splitlines()[1] == r"1  \$3 + \$9"


WINDOW = (10, 14), (-1, 1)


def uniform(rng, *shape):
    return rng.uniform(*np.transpose(WINDOW), (*shape, 2))


def test_edge_corrections_give_the_poisson_curves():
    """Uncorrected, G would be up to 0.04 too low here, and L 0.13."""
    patterns = uniform(np.random.default_rng(0), 500, 60)
    nearest = check_nearest_neighbours(patterns[0], patterns[1:], WINDOW).table
    exact = 1 - (1 - np.pi * nearest.index**2 / 8) ** 59
    np.testing.assert_allclose(nearest["predicted"], exact, atol=0.012)
    pairs = check_l_function(patterns[0], patterns[1:], WINDOW, radii=[0.3, 0.6, 0.9]).table
    np.testing.assert_allclose(pairs["predicted"], 0, atol=0.004)


def test_the_global_envelope_has_its_level_and_finds_a_hard_core():
    rng = np.random.default_rng(0)
    patterns = list(uniform(rng, 20, 30))
    # Among exchangeable patterns, exactly a tenth must be rejected at a level of a tenth.
    turns = [
        check_l_function(own, patterns[:i] + patterns[i + 1 :], WINDOW, prob=0.9)
        for i, own in enumerate(patterns)
    ]
    assert sum(turn.p_value <= 0.1 for turn in turns) == 2
    for turn in turns:
        inside = turn.table.eval("low <= observed <= high").all()
        assert inside == (turn.p_value > 0.1)

    spaced = uniform(rng, 1)
    while len(spaced) < 60:
        point = uniform(rng, 1)
        spaced = np.vstack([spaced, point]) if np.hypot(*(spaced - point).T).min() > 0.2 else spaced
    for check in check_l_function, check_nearest_neighbours:
        assert check(spaced, uniform(rng, 199, 60), WINDOW).p_value < 0.05


def test_a_pattern_plot_takes_empty_simulations():
    rng = np.random.default_rng(0)
    simulated = (uniform(rng, count) for count in range(20))
    figure = plot_pattern(uniform(rng, 5), simulated, WINDOW, figure=Figure())
    assert [ax.get_title() for ax in figure.axes[:2]] == [
        "observed, 5 points",
        "simulated, 0 points",
    ]
    with pytest.raises(ValueError, match="at least 19 simulated"):
        check_l_function(uniform(rng, 5), uniform(rng, 18, 5), WINDOW)


@pytest.mark.parametrize(
    "points",
    [
        [(0.1, 1), (0, 0)],
        np.float32([[0.1, 1], [0, 0]]),  # 0.1 rounds to outside the window
        pd.DataFrame({"kind": ["a", "b"], "Y": [1, 0], "X": [0.1, 0]}, index=[5, 5]),
        pd.DataFrame({"east": [0.1, 0], "north": [1, 0]}).convert_dtypes(),
    ],
)
def test_coordinates_as_people_hold_them(points):
    np.testing.assert_array_equal(read_pattern(points, (0, 0.1, 0, 1))[0], [[0.1, 1], [0, 0]])


@pytest.mark.parametrize(
    ("points", "window", "message"),
    [
        ([[11, 0], [9.999, 0]], WINDOW, "outside the window .* row 1"),
        ([[11, 0], [np.nan, 0]], WINDOW, "NaN .* row 1"),
        (pd.DataFrame({"x": [11, None], "y": 0}).convert_dtypes(), WINDOW, "NaN .* row 1"),
        (np.ma.masked_equal([[11, 0], [12, 1]], 12), WINDOW, "NaN .* row 1"),
        (np.ones((2, 5)), WINDOW, r"shape \(2, 5\)"),
        (pd.DataFrame({"x": ["a"], "y": ["b"]}), WINDOW, "must be numbers"),
        ([[11, 0]], (10, -1, 14, 1), "xmin, xmax"),
        ([[11, 0]], None, "xmin, xmax"),
    ],
)
def test_bad_patterns_are_refused(points, window, message):
    with pytest.raises(ValueError, match=message):
        read_pattern(points, window)
