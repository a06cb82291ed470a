"""The point-pattern model, against the same law written in NumPy from its definition."""

import contextlib
import io
from pathlib import Path
from unittest import mock

import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy import optimize, special, stats

from dppdist import DPP
from dppdist.diagnostics import groups_of, load_fit, plot_pattern, to_arviz
from dppdist.examples import point_pattern
from dppdist.models import spatial

PLOT = point_pattern.PLOT
TREES = point_pattern.grow_trees().to_numpy()
SQUARE = (0, 1), (0, 1)


def reference(grid, cells, count, repulsion):
    """log P(cells) and the marginal kernel's eigenvalues, from a Gaussian wrapped in space."""
    t = optimize.brentq(lambda t: 1 + np.expm1(-t) / t - repulsion**2, 1e-9, 50, xtol=1e-14)
    lengthscale = np.sqrt(t * grid.area / (2 * np.pi * count))
    minor = odds = count / grid.num_cells * np.expm1(t) / t
    for size, step, places in zip(
        grid.shape, grid.cell_sides, np.unravel_index(cells, grid.shape), strict=True
    ):
        images = step * (np.arange(size) + size * np.arange(-4, 4)[:, None])
        row = np.exp(-((images / lengthscale) ** 2) / 2).sum(0)
        minor = minor * row[places[:, None] - places] / row[0]
        odds = np.multiply.outer(odds, np.fft.fft(row / row[0]).real)
    return np.linalg.slogdet(minor)[1] - np.log1p(odds).sum(), odds / (1 + odds)


def quadrature(grid, points):
    """The log Bayes factor, and the posterior means and deviations of intensity and repulsion."""
    cells = np.flatnonzero(grid.encode(points))
    logs, step = np.linspace(-0.8, 0.8, 21, retstep=True)
    counts, repulsions = len(points) * np.exp(logs), 0.97 * (np.arange(20) + 0.5) / 20
    prior = stats.norm.logpdf(np.log(counts), np.log(100), 2.5) + np.log(step)
    laws = [reference(grid, cells, count, value) for value in repulsions for count in counts]
    joint = np.array([law[0] for law in laws]) + np.tile(prior, 20) - np.log(20)
    values = np.array([[law[1].sum() / grid.area for law in laws], np.repeat(repulsions, 21)])
    chances = counts / (counts + grid.num_cells)
    poisson = len(cells) * np.log(chances) + (grid.num_cells - len(cells)) * np.log1p(-chances)
    weights = special.softmax(joint)
    mean = values @ weights
    evidence = special.logsumexp(joint) - special.logsumexp(poisson + prior)
    return evidence, mean, np.sqrt(values**2 @ weights - mean**2)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """What the example printed, the fit that it saved, and the patterns that it simulated."""
    folder, output = tmp_path_factory.mktemp("example"), io.StringIO()
    spy = mock.patch.object(spatial.inference, "plot_pattern", wraps=plot_pattern)
    with contextlib.chdir(folder), contextlib.redirect_stdout(output), spy as plot:
        point_pattern.main()
    assert (folder / "trees.png").read_bytes().startswith(b"\x89PNG")
    return output.getvalue(), load_fit(folder / "trees.nc"), plot.call_args.args[1]


@pytest.mark.parametrize("fault", ["chains apart", "diverged"])
def test_a_fit_that_has_not_converged_says_so(example, fault):
    groups = groups_of(example[1])
    if "diverged" in fault:
        groups["sample_stats"] = groups["sample_stats"][["diverging"]] | True
    else:
        groups["posterior"] = groups["posterior"] + groups["posterior"]["chain"]
    with (
        mock.patch.object(spatial.inference, "run_nuts", return_value=to_arviz(groups)),
        pytest.warns(UserWarning, match="not reliable"),
    ):
        spatial.fit(TREES, PLOT)


def test_the_example_converges_and_finds_repulsion(example):
    output, fit, _ = example
    assert ": clear repulsion" in output
    assert max(float(value) for value in az.rhat(fit).data_vars.values()) <= 1.01
    assert not fit.sample_stats["diverging"].any()


def test_the_fit_matches_quadrature_on_its_own_grid_and_on_a_finer_one(example):
    fit = example[1]
    draws = np.array(
        [fit.posterior[name].to_numpy().ravel() for name in ("intensity", "repulsion")]
    )
    for cells, slack in (128, 1), (256, 4):
        evidence, mean, deviation = quadrature(spatial.Grid(PLOT, cells), TREES)
        assert abs(spatial.log_bayes_factor(fit) - evidence) < 0.06 * slack
        assert (abs(draws.mean(1) - mean) < 0.06 * slack * deviation).all()
        np.testing.assert_allclose(draws.std(1), deviation, rtol=0.05 * slack)


def test_the_kernel_is_the_wrapped_gaussian_and_its_parameters_mean_what_they_say():
    grid = spatial.Grid(PLOT, (128, 80))  # cells that are not square
    repulsions = np.array([0.01, 0.05, 0.5, 0.9, 0.97])
    mask = grid.encode(TREES)
    ours = DPP(spatial.kernel(grid, 40, repulsions)).log_prob(mask)
    for value, repulsion in zip(ours, repulsions, strict=True):
        exact, chances = reference(grid, np.flatnonzero(mask), 40, repulsion)
        assert abs(value - exact) < (1e-3 if repulsion < 0.02 else 1e-6)
        assert abs(chances.sum() - 40) < 0.8
        assert abs((chances**2).sum() / chances.sum() - repulsion**2) < 0.01
    with pytest.raises(ValueError, match=r"repulsion from 0 to 0\.97"):
        spatial.kernel(grid, 40, 1.0)


def test_simulations_follow_the_posterior_and_do_not_crowd_the_edges(example):
    _, fit, patterns = example
    mean = 1800 * fit.posterior["intensity"].to_numpy()
    variance = mean.var() + np.mean(mean * (1 - fit.posterior["repulsion"].to_numpy() ** 2))
    sizes = np.array([len(pattern) for pattern in patterns])
    assert abs(sizes.mean() - mean.mean()) < 3 * np.sqrt(variance / len(sizes))
    assert 0.7 < sizes.var() / variance < 1.3  # the posterior's spread is about half of it
    pooled = np.concatenate(patterns)
    assert len(np.unique(pooled[:, 0])) == len(pooled)  # not the centres of cells
    for values, (low, high) in zip(pooled.T, PLOT, strict=True):
        assert stats.chisquare(np.histogram(values, 20, (low, high))[0]).pvalue > 0.01


def test_only_a_vast_grid_is_coarsened_for_simulation():
    assert spatial.inference._affordable(spatial.Grid(PLOT, 256), 160).shape == (256, 128)
    assert spatial.inference._affordable(spatial.Grid(SQUARE, 1024), 1360).shape == (333, 333)


def test_a_fit_in_the_first_format_still_opens(example):
    stored = load_fit(Path(__file__).with_name("fit_format_1.nc"))
    assert set(groups_of(stored)) == set(groups_of(example[1]))
    np.testing.assert_allclose(stored.constant_data["points"], TREES)
    assert abs(spatial.log_bayes_factor(stored) - spatial.log_bayes_factor(example[1])) < 0.3
    with pytest.raises(ValueError, match="not a fit of a point pattern"):
        spatial.simulate(to_arviz({"posterior": xr.Dataset({"a": 1.0})}))


def test_the_default_grid_separates_close_points_and_loses_none():
    points = np.random.default_rng(0).random((500, 2))
    with pytest.raises(ValueError, match=r"rows \d+ and \d+ share a cell .* cells=\d+"):
        spatial.fit(points, SQUARE, cells=128)
    grid = spatial.choose_grid(points, SQUARE)
    mask = grid.encode(points)
    assert mask.sum() == 500 and grid.shape[0] < 400
    np.testing.assert_array_equal(grid.encode(grid.decode(mask, np.random.default_rng(0))), mask)
    with pytest.raises(ValueError, match="a zero or a one"):
        grid.decode(np.flatnonzero(mask), np.random.default_rng(0))


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        ([[0.1, 0.2], [0.5, 0.5], [0.1, 0.2]], {}, "rows 0 and 2.*exact duplicates"),
        ([[0.1, 0.2], [0.1, 0.2]], {"cells": 16}, "exact duplicates"),
        ([[0.123456, 0.345678], [0.123456, 0.345678001]], {}, "only 1e-09 apart"),
        (np.mgrid[0:1:8j, 0:1:8j].reshape(2, -1).T, {}, "widen the window"),
        ([[0.5, 0.5]], {}, "from 2 to 1,000"),
        (np.zeros((1001, 2)), {}, "from 2 to 1,000"),
        ([[0.1, 0.2], [0.5, 0.5]], {"cells": 5000}, "cells must be"),
        ([[0.1, 0.2], [0.5, 0.5]], {"cells": 12.5}, "cells must be"),
    ],
)
def test_patterns_that_cannot_be_fitted_are_refused(points, options, message):
    with pytest.raises(ValueError, match=message):
        spatial.fit(points, SQUARE, **options)
