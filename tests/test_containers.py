"""Fits: how NUTS makes them, and how they are stored."""

import decimal
import uuid

import arviz as az
import h5py
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

from dppdist import KDPP
from dppdist.diagnostics import groups_of, load_fit, save_fit, to_arviz
from dppdist.models.fitting import run_nuts

WAITS = np.array([0.3, 1.2, 0.4, 2.5, 0.9])
DAYS = pd.to_datetime(["2020-01-01", "2021-06-30"])
SHOPS = ["thé", "茶", 7, "7", "$a$"]


def waiting(waits):
    rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
    numpyro.deterministic("mean", 1 / rate)
    numpyro.factor("nothing", 0.0)
    with numpyro.plate("shop", len(waits)):
        numpyro.sample("wait", dist.Exponential(rate), obs=waits)


@pytest.fixture(scope="module")
def fit():
    # The counts are not multiples of the sampler's block.
    return run_nuts(waiting, WAITS, num_warmup=210, num_samples=2003, coords={"shop": SHOPS})


def test_nuts_finds_a_conjugate_posterior(fit):
    rate = fit.posterior["rate"].to_numpy()
    assert rate.shape == (4, 2003) and len(set(rate[:, 0])) == 4
    thinned = rate[:, ::5].ravel()
    assert stats.kstest(thinned, stats.gamma(7, scale=1 / (1 + WAITS.sum())).cdf).pvalue > 0.01
    assert stats.kstest(thinned, stats.gamma(6, scale=1 / (1 + WAITS.sum())).cdf).pvalue < 1e-6
    assert np.ptp(fit.sample_stats["step_size"].to_numpy(), axis=1).max() == 0  # no warmup draws


def test_the_groups_agree_with_the_draws_and_arviz_reads_them(fit):
    rate = fit.posterior["rate"].to_numpy()
    np.testing.assert_allclose(fit.posterior["mean"], 1 / rate)
    expected = stats.expon.logpdf(WAITS, scale=1 / rate[..., None])
    np.testing.assert_allclose(fit.log_likelihood["wait"], expected)
    assert list(fit.log_likelihood.data_vars) == list(fit.observed_data.data_vars) == ["wait"]
    assert list(fit.observed_data["shop"].to_numpy()) == SHOPS
    assert float(az.rhat(fit)["rate"]) < 1.01


def latent_subset():
    numpyro.sample("subset", KDPP(np.eye(3), 1))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((waiting, WAITS), {"num_samples": 0}, "num_samples"),
        ((waiting, WAITS), {"num_chains": 1.5}, "num_chains"),
        ((waiting, WAITS), {"coords": {"shop": "ab"}}, "has 2 names"),
        ((latent_subset,), {}, "SubsetGibbs"),
        ((lambda: None,), {}, "no latent site"),
    ],
)
def test_nuts_refuses_before_it_compiles(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        run_nuts(*arguments, **options)


def test_nuts_says_when_no_start_is_possible():
    def impossible():
        numpyro.factor("wall", numpyro.sample("x", dist.Normal()) - np.inf)

    with pytest.raises(ValueError, match="not finite at any of"):
        run_nuts(impossible, key=jax.random.key(1), max_tree_depth=1)


def test_a_fit_comes_back_identical_and_arviz_opens_the_file(fit, tmp_path):
    path = tmp_path / "résultat.nc"
    save_fit(fit, path)
    loaded = load_fit(path)
    save_fit(loaded, path)  # over the file that it came from
    again = load_fit(path)
    np.testing.assert_array_equal(az.from_netcdf(path).posterior["rate"], fit.posterior["rate"])
    assert type(again) is type(fit) and again.attrs == fit.attrs
    assert set(groups_of(again)) == set(groups_of(fit))
    for name, group in groups_of(fit).items():
        xr.testing.assert_identical(groups_of(again)[name], group)


def named(names):
    draws = np.arange(400.0 * len(names)).reshape(2, 200, -1)
    return to_arviz({"posterior": xr.Dataset({"a": (("chain", "draw", "i"), draws)}, {"i": names})})


@pytest.mark.parametrize(
    "names",
    [
        ["thé", "茶", "", "nan", "007"],
        [3, -1, 2**60],
        pd.Index([85123, "85123A", 1.5]),
        pd.Index([("a", 1), ("b", 2)], tupleize_cols=False),
        pd.Index(["a", "b"], dtype="string"),
        pd.CategoricalIndex(["b", "a"]),
        pd.to_datetime(["2020-01-01", "2021-06-30"]),
        DAYS.date,
        DAYS.tz_localize("Europe/London"),
        DAYS.to_period("M"),
        DAYS.to_period("W"),
        pd.cut([1, 5], 2).categories,
        pd.Index([uuid.UUID(int=7), decimal.Decimal("1.10"), b"\xff"]),
    ],
)
def test_names_survive(names, tmp_path):
    save_fit(named(names), tmp_path / "fit.nc")
    assert list(load_fit(tmp_path / "fit.nc").posterior["a"].indexes["i"]) == list(names)


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "fit.nc"
    save_fit(named(["a"]), path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="not a string, a number"):
        save_fit(named([object()]), path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    with pytest.raises(ValueError, match="folder that exists"):
        save_fit(named(["a"]), tmp_path / "missing" / "fit.nc")
    with pytest.raises(ValueError, match="InferenceData or DataTree"):
        save_fit({"a": 1}, path)


def test_damaged_foreign_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "fit.nc"
    with pytest.raises(FileNotFoundError):
        load_fit(path)
    save_fit(named(["a"]), path)
    whole = path.read_bytes()
    one_draw = np.float64(123).tobytes()
    for damaged in b"", whole[: len(whole) // 2], whole.replace(one_draw, bytes(8)):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            load_fit(path)
    path.write_bytes(whole)
    with h5py.File(path, "r+") as file:
        file.attrs["dppdist_format"] = 2
    with pytest.raises(ValueError, match="Upgrade dppdist"):
        load_fit(path)
    xr.Dataset({"temperature": 3.0}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="not a fit"):
        load_fit(path)
