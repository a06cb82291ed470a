"""The mixing report fails wrong chains, and passes right ones."""

import tracemalloc

import jax
import numpy as np
import pytest

from dppdist import DPP, GDPP, KDPP, kernels
from dppdist.diagnostics import comparisons, mixing_report

N, SHAPE = 12, (4, 1000)
POINTS = np.arange(float(N))
KERNEL = kernels.RBF(POINTS, 1.0).to_dense()
FIXED = KDPP(KERNEL, 4)
TWO_MODES = GDPP(KERNEL, [0, 1 / 12, 1 / 60, 0, 0, 0, 1 / 130, 1 / 60])


def exact(d, seed=0, shape=SHAPE):
    return np.array(d.sample(jax.random.key(seed), shape))


def sticky(draws, stay, seed=0):
    """A Markov chain with the same law, which keeps its set with the chance ``stay``."""
    moves = np.random.default_rng(seed).random(draws.shape[:2]) >= stay
    last = np.maximum.accumulate(moves * np.arange(draws.shape[1]), axis=1)
    return np.take_along_axis(draws, last[..., None], axis=1)


def fails(report, *phrases):
    assert not report.ok
    for phrase in phrases:
        assert any(phrase in problem for problem in report.problems), report


@pytest.fixture(params=["spectrum", "no spectrum"])
def spectrum(request, monkeypatch):
    if request.param == "no spectrum":
        monkeypatch.setattr(kernels.structure, "MAX_AFFORDABLE", 0)
    return request.param == "spectrum"


def test_contents(spectrum):
    import arviz as az

    draws = exact(TWO_MODES)
    report = mixing_report(TWO_MODES, draws)
    assert report.ok and report.problems == []
    assert "passed" in str(report) and ("Skipped" not in str(report)) == spectrum
    assert list(report.summary.index[:3]) == ["size", "log_density", "item[0]"]
    np.testing.assert_array_equal(report.idata.posterior["item"], draws)
    np.testing.assert_array_equal(report.idata.posterior["size"], draws.sum(-1))
    assert len(az.summary(report.idata)) == N + 2
    if not spectrum:
        assert report.marginals is None
        return
    assert list(report.marginals) == ["estimate", "error", "exact"]
    np.testing.assert_allclose(report.marginals["estimate"], draws.mean((0, 1)))
    np.testing.assert_allclose(report.marginals["exact"], TWO_MODES.mean)
    np.testing.assert_allclose(report.marginals["error"], np.sqrt(TWO_MODES.variance / 4000), 0.2)


def test_passes_exact_draws():
    assert sum(mixing_report(TWO_MODES, exact(TWO_MODES, seed)).ok for seed in range(100)) >= 95


def test_passes_autocorrelated_draws():
    reports = [mixing_report(FIXED, sticky(exact(FIXED, seed), 0.7, seed)) for seed in range(20)]
    assert sum(report.ok for report in reports) >= 19
    assert reports[0].summary["ess"].max() < 1000
    assert (reports[0].marginals["error"] > 2 * np.sqrt(FIXED.variance / 4000)).all()


@pytest.mark.parametrize("d", [FIXED, TWO_MODES], ids=["fixed", "two modes"])
def test_passes_the_default_chain(d):
    report = mixing_report(d, d.sample_mcmc(jax.random.key(0), 1000))
    assert report.ok, report


def test_fails_frozen_chains(spectrum):
    draws = exact(FIXED)
    fails(mixing_report(FIXED, sticky(draws, 1.0)), "4 of 4 chains are frozen", "R-hat")
    same = mixing_report(FIXED, np.broadcast_to(draws[0, 0], draws.shape))
    fails(same, "4 of 4 chains are frozen")
    assert same.summary["ess"].isna().all()
    draws[2] = draws[2, 0]
    fails(mixing_report(FIXED, draws), "frozen at one set (chain 2)")


def test_fails_slow_chains(spectrum):
    fails(mixing_report(FIXED, sticky(exact(FIXED), 0.97)), "effective sample size")


def test_fails_chains_stuck_in_a_mode(spectrum):
    pool = exact(TWO_MODES).reshape(-1, N)
    small, large = (pool[mode][:1000] for mode in (pool.sum(-1) < 4, pool.sum(-1) > 4))
    fails(mixing_report(TWO_MODES, np.reshape([small, large], (4, -1, N))), "in size", "chain=None")
    for mode in small, large:
        report = mixing_report(TWO_MODES, mode.reshape(4, -1, N))
        fails(report, "size has the wrong law" if spectrum else "No chain visits", "chain=None")


def test_fails_slightly_different_qualities():
    quality = np.where(POINTS == 5, 1.2, 1.0)
    other = KDPP(KERNEL * np.outer(quality, quality), 4)
    fails(mixing_report(FIXED, exact(other)), "item 5 is in")


def test_fails_a_slightly_different_lengthscale():
    for lengthscale, direction in (0.85, "lower"), (1.15, "higher"):
        other = KDPP(kernels.RBF(POINTS, lengthscale).to_dense(), 4)
        fails(mixing_report(FIXED, exact(other)), f"log-density is {direction}")


def test_fails_impossible_draws(spectrum):
    for bad in [1] * 4 + [0] * 8, [1] * N, [2] + [0] * 11, [np.nan] * N:  # a gap in π comes first
        draws = exact(TWO_MODES).astype(float)
        draws[1, 7] = bad
        fails(mixing_report(TWO_MODES, draws), "1 of 4000 draws", "draw 7 of chain 1")


def test_index_vectors():
    view = FIXED.indexed(5)
    draws = exact(view)
    shuffled = np.random.default_rng(0).permuted(draws, axis=-1)
    assert mixing_report(view, shuffled).summary.equals(mixing_report(FIXED, exact(FIXED)).summary)
    for bad in [0, 0, 3, 6, -1], [0, 3, 6, N, -1], [-2] * 5:
        draws[0, 0] = bad
        fails(mixing_report(view, draws), "outside the support")


def test_a_law_of_one_set_may_be_frozen(spectrum):
    quality = np.where(POINTS % 3 == 0, 1e4, 1.0)
    nearly = KDPP(KERNEL * np.outer(quality, quality), 4)
    for d in KDPP(KERNEL, 0), nearly, KDPP(KERNEL, 4, available=POINTS % 3 == 0):
        report = mixing_report(d, exact(d))
        assert report.ok and "passed" in str(report), report
    fails(mixing_report(nearly, np.tile(POINTS < 4, (*SHAPE, 1))), "frozen")


def test_unavailable_items(spectrum):
    d = KDPP(KERNEL, 4, available=POINTS > 2)
    assert mixing_report(d, exact(d)).ok
    fails(mixing_report(d, exact(FIXED)), "probability zero")


def test_a_batch_must_be_indexed(monkeypatch):
    monkeypatch.setattr(kernels.structure, "MAX_AFFORDABLE", 0)
    d, draws = KDPP(KERNEL, 4, available=np.array([POINTS < 9, POINTS < N])), exact(FIXED)
    with pytest.raises(ValueError, match="Index it"):
        mixing_report(d, draws)
    assert mixing_report(d[1], draws).ok
    fails(mixing_report(d[1], sticky(draws, 1.0)), "frozen")


def test_one_chain(spectrum):
    draws = exact(TWO_MODES).reshape(-1, N)
    report = mixing_report(TWO_MODES, draws)
    assert report.ok and report.summary["r_hat"].notna().all() and "One chain" in str(report)
    fails(mixing_report(TWO_MODES, draws[np.argsort(draws.sum(-1))]), "R-hat")


def test_one_long_visit_to_a_rare_item_is_one_event():
    quality = np.where(POINTS == 0, 0.01, 1.0)
    d = KDPP(KERNEL * np.outer(quality, quality), 4)
    draws = exact(d)
    draws[0, 100:112] = POINTS % 3 == 0
    assert mixing_report(d, draws).ok
    draws[:, ::100] = POINTS % 3 == 0
    fails(mixing_report(d, draws), "item 0 is in")


def test_rare_items_are_pooled():
    features = np.random.default_rng(0).normal(size=(5000, 4))
    features[7] *= 30
    d = KDPP(kernels.LowRank(features), 3).indexed()
    report = mixing_report(d, exact(d))
    assert report.ok, report
    assert report.idata.posterior["item_id"].values.tolist() == [7]
    assert len(report.summary) < 30 and len(report.marginals) == 5000
    assert report.summary["mean"].iloc[2:].sum() == pytest.approx(3)
    features[-500:] *= 1.1
    fails(mixing_report(d, exact(KDPP(kernels.LowRank(features), 3).indexed())), "pooled")


def test_a_million_items_need_no_masks_and_no_normalizer():
    count = 10**6
    d = KDPP(kernels.RBF(np.arange(float(count)), 0.1), 4).indexed()
    # The kernel is the identity to 1e-21, so distinct uniform items are exact draws.
    draws = np.random.default_rng(0).choice(count, (*SHAPE, 4), replace=False)
    assert mixing_report(d, draws).ok
    tracemalloc.start()
    report = mixing_report(d, np.broadcast_to(draws[0, 0], draws.shape))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6
    fails(report, "frozen")
    assert report.marginals is None and "spectrum costs too much" in str(report)
    draws[0] //= 2
    fails(mixing_report(d, draws), "group[")


def test_a_cheap_spectrum_with_too_many_sizes_is_skipped():
    side = kernels.RBF(np.arange(200.0), 0.1)
    assert "max_size" in comparisons.exact_law(DPP(kernels.Kronecker(side, side)))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((N,), "must have the shape"),
        ((4, 100, N + 1), "must have the shape"),
        ((2, 4, 100, N), "must have the shape"),
        ((100, 4, N), "Too few draws"),
        ((0, 100, N), "Too few draws"),
    ],
)
def test_wrong_shapes(shape, message):
    with pytest.raises(ValueError, match=message):
        mixing_report(FIXED, np.zeros(shape))


def test_wrong_distribution():
    with pytest.raises(TypeError, match="must be a distribution of dppdist"):
        mixing_report(KERNEL, exact(FIXED))
