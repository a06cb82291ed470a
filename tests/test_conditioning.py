"""condition, against the enumerated law with the other sets struck out."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from cases import KERNELS, gram
from numpyro.infer.util import log_density
from reference import M, all_masks, as_masks, check_fit, differences, enumerate_law

from dppdist import DPP, GDPP, KDPP, kernels
from dppdist.diagnostics import mixing_report

N, KEY = 6, jax.random.key(0)
MASKS = all_masks(N)
L = gram(np.random.default_rng(0), N)
PI = np.array([0.5, 1.0, 2.0, 3.0, 2.0])


def given(probs, include, exclude):
    kept = probs * MASKS[:, include].all(1) * ~MASKS[:, exclude].any(1)
    return kept / kept.sum()


def test_items_keep_their_numbers():
    logs = DPP(M).condition([0]).log_prob(all_masks(3))
    np.testing.assert_allclose(13 * np.exp(logs), [0, 0, 0, 0, 2, 4, 3, 4], atol=1e-12)


@pytest.mark.parametrize(
    ("name", "law"),
    [("dense", "gdpp"), ("dense", "marginal"), ("low_rank", "kdpp"), ("low_rank_diagonal", "dpp")],
)
def test_every_member_equals_enumeration(name, law):
    kernel, matrix = KERNELS[name](np.random.default_rng(1), N, (0.9, 0.6))
    d, pi = {
        "gdpp": lambda: (GDPP(kernel, PI), PI),
        "marginal": lambda: (GDPP.from_size_marginal(kernel, PI), PI),
        "kdpp": lambda: (KDPP(kernel, 3), [0, 0, 0, 1]),
        "dpp": lambda: (DPP(kernel), np.ones(N + 1)),
    }[law]()
    before = enumerate_law(matrix(), pi, law == "marginal", kernel.max_rank)[0]
    probs, d = given(before, [4, 1], [2]), d.condition([4, 1], [2])
    np.testing.assert_allclose(np.exp(d.log_prob(MASKS)), probs, atol=1e-11)
    np.testing.assert_allclose(d.mean, probs @ MASKS, atol=1e-11)
    sizes = np.bincount(MASKS.sum(1), probs)[: d.max_size + 1]
    np.testing.assert_allclose(d.size_probs, sizes, atol=1e-11)


def test_queries_and_further_conditions():
    probs, d = given(enumerate_law(L, PI)[0], [4, 1], [2]), GDPP(L, PI).condition([4, 1], [2])
    chance = probs @ (MASKS[:, 0] * (1 - MASKS[:, 3]))
    np.testing.assert_allclose(d.inclusion_prob([0, 1], [2, 3]), chance)
    assert d.inclusion_prob([2, 1], [0, 3]) == d.inclusion_prob([0, 3], [1, 2]) == 0
    twice = GDPP(L, PI).condition([4]).condition([1, 4], [2])
    np.testing.assert_allclose(np.exp(twice.log_prob(MASKS)), probs, atol=1e-12)
    assert GDPP(L, PI).condition([4]).condition([[1], [2]]).batch_shape == (2,)
    np.testing.assert_allclose(d.indexed().log_prob([1, 0, 4, -1]), np.log(probs[0b110010]))
    assert d.indexed().log_prob([1, 0, 3, -1]) == -np.inf


def test_both_samplers_fit():
    probs, d = given(enumerate_law(L, PI)[0], [4], [2]), GDPP(L, PI).condition([4], [2])
    check_fit(d.sample(KEY, (30_000,)), probs)
    draws = d.indexed().sample_mcmc(KEY, 7500, thinning=40, init=[0, 4, -1, -1])
    check_fit(as_masks(draws, N).reshape(-1, N), probs)
    report = mixing_report(d.indexed(), draws[:, :500])
    assert report.ok and report.marginals["exact"][[2, 4]].tolist() == [0, 1]
    with pytest.raises(ValueError, match="init must hold"):
        d.sample_mcmc(KEY, 1, init=[1, 0, 0, 0, 0, 0])


def test_batched_and_traced_conditions():
    include = np.array([[0, 0, 0, 0, 0, 0], [1, 0, 0, 1, 0, 0], [1, 1, 1, 1, 1, 0]], bool)
    before = enumerate_law(L, PI)[0]
    probs = np.stack([given(before, np.flatnonzero(row), [5]) for row in include[:2]], axis=1)

    @jax.jit
    def traced(include):
        d = GDPP(L, PI).condition(include, [5])
        return d.log_prob(MASKS[:, None]), d[np.array([1, 1, 0])].mean, d.greedy_map()

    logs, means, modes = traced(include)
    np.testing.assert_allclose(np.exp(logs), np.c_[probs, np.zeros(len(MASKS))], atol=1e-12)
    np.testing.assert_allclose(means, (probs.T @ MASKS)[[1, 1, 0]], atol=1e-12)
    assert (modes[1] >= include[1]).all() and not modes[:2, 5].any() and (modes[2] == -2).all()


def test_gradient_inside_a_model():
    points, baskets = np.arange(N) / 2, np.array([[1, 0, 1, 0, 0, 1], [0, 1, 0, 1, 0, 0]])
    known = np.array([[1, 0, 0, 0, 0, 1], [0, 0, 0, 1, 0, 0]], bool)

    def model(t):
        d = GDPP(kernels.RBF(points, t[0]), PI ** t[1]).condition(known)
        with numpyro.plate("basket", 2):
            numpyro.sample("y", d, obs=baskets)

    def enumerated(t):
        probs = enumerate_law(
            np.exp(-((points[:, None] - points) ** 2) / 2 / t[0] ** 2), PI ** t[1]
        )
        own = [given(probs[0], np.flatnonzero(row), []) for row in known]
        return np.log(own[0][0b101001] * own[1][0b010100])

    value, slope = jax.jit(jax.value_and_grad(lambda t: log_density(model, (t,), {}, {})[0]))(
        jnp.array([0.7, 1.2])
    )
    np.testing.assert_allclose(value, enumerated([0.7, 1.2]))
    np.testing.assert_allclose(slope, differences(enumerated, [0.7, 1.2]), rtol=1e-7)


def test_chains_and_map_need_no_matrix():
    d = KDPP(kernels.RBF(np.linspace(0, 1, 50_000), 0.1), 4).condition([7, 30_000]).indexed()
    draws = np.asarray(d.sample_mcmc(KEY, 20, num_chains=1))[0]
    assert ((draws == 7).any(1) & (draws == 30_000).any(1)).all() and len(np.unique(draws)) > 10
    assert d.greedy_map()[:2].tolist() == [7, 30_000]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DPP(L).condition([1], [1]), "Item 1 is included, but is excluded"),
        (lambda: DPP(L, available=np.arange(N) > 0).condition([0]), "not available"),
        (lambda: KDPP(L, 2).condition([0, 1, 2]), "no chance.*from 3 to 6"),
        (lambda: KDPP(L, 5).condition((), [0, 1]), "no chance.*from 0 to 4"),
        (lambda: DPP(L).condition([6]), "between 0 and 5"),
        (lambda: DPP(L).condition([1, 0, 0, 1, 0, 0]), "not as a mask"),
        (lambda: DPP(np.ones((N, N))).condition([0, 1]).sample(KEY), "dependent.*with_ridge"),
    ],
)
def test_impossible_conditions_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(("dtype", "lengthscale"), [("float32", 1.0), ("float64", 13.0)])
def test_a_condition_lost_to_rounding_gives_no_finite_answer(dtype, lengthscale):
    points = np.linspace(0, 1, 10) / lengthscale
    matrix = np.exp(-((points[:, None] - points) ** 2) / 2).astype(dtype)
    d = KDPP(matrix, 5).condition([0, 3, 6, 9])
    assert np.isnan(d.mean).all() and d.log_prob([1, 1, 0, 1, 0, 0, 1, 0, 0, 1]) == -np.inf


def test_dependent_items_give_minus_infinity():
    assert (DPP(np.ones((N, N))).condition([0, 1]).log_prob(MASKS) == -np.inf).all()
