"""Every kernel and kind of π against a sum over all subsets."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from cases import KERNELS, gram, laws
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import M, all_masks, enumerate_law
from scipy import stats

from dppdist import DPP, GDPP, KDPP

seeds = st.integers(0, 2**32)
parameters = st.tuples(st.floats(0.5, 2), st.floats(0.5, 2))


def check_law(d, matrix, weights, marginal, rank, name=""):
    masks = all_masks(len(matrix))
    probs, total = enumerate_law(matrix, weights, marginal, rank)
    log_probs = np.asarray(d.log_prob(masks))
    close = {"rtol": 0, "atol": 1e-9, "err_msg": name}
    assert_allclose(np.exp(log_probs), probs, **close)
    assert_allclose(d.mean, probs @ masks, **close)
    size_probs = np.bincount(masks.sum(1), probs)
    assert_allclose(d.size_probs, size_probs[: d.max_size + 1], **close)
    assert_allclose(d.log_normalizer, np.log(total), **close)
    assert (log_probs[probs == 0] == -np.inf).all()
    values = np.linalg.eigvalsh(matrix)
    if values[0] > 1e-6 * values[-1]:
        assert_allclose(log_probs[probs > 0], np.log(probs[probs > 0]), **close)
    return masks, probs


# Each N costs a compilation of each kernel, so the kernels share the sizes out among them.
@pytest.mark.parametrize(
    ("name", "n"),
    [(name, 10 if i % 2 else 6) for i, name in enumerate(KERNELS)]
    + [("dense", 1), ("low_rank", 1), ("quality", 2), ("low_rank", 3)],
)
@settings(max_examples=8)
@given(seed=seeds, t=parameters)
def test_law_equals_enumeration(name, n, seed, t):
    rng = np.random.default_rng(seed)
    kernel, matrix = KERNELS[name](rng, n, np.array(t))
    assert_allclose(kernel.to_dense(), matrix(), rtol=1e-10, atol=1e-12)
    for kind, d, weights, marginal in laws(rng, kernel, n):
        check_law(d, matrix(), weights, marginal, kernel.max_rank, kind)


@pytest.mark.parametrize("name", ["dense", "low_rank", "low_rank_diagonal", "kronecker"])
@settings(max_examples=8)
@given(seed=seeds)
def test_inclusion_prob_equals_enumeration(name, seed):
    rng = np.random.default_rng(seed)
    kernel, matrix = KERNELS[name](rng, 6, np.ones(2))
    roles = rng.choice(3, size=(20, 6), p=[0.5, 0.25, 0.25])
    roles[0], roles[1] = 0, 1
    include, exclude = roles == 1, roles == 2
    masks = all_masks(6)
    fits = ((masks >= include[:, None]) & (masks <= ~exclude[:, None])).all(-1)
    for kind, d, weights, marginal in laws(rng, kernel, 6):
        expected = fits @ enumerate_law(matrix(), weights, marginal, kernel.max_rank)[0]
        assert_allclose(d.inclusion_prob(include, exclude), expected, atol=1e-9, err_msg=kind)


def test_inclusion_prob_takes_lists_and_traced_arguments():
    d = DPP(M)  # det(I + M) = 21, and the sets that hold item 0 weigh 2 + 3 + 4 + 4
    assert_allclose(d.inclusion_prob([0]), 13 / 21)
    assert_allclose(d.inclusion_prob({0}, exclude=(1, 2)), 2 / 21)
    assert_allclose(d.inclusion_prob([], []), 1)
    assert_allclose(d.log_inclusion_prob([[0, 1], [2, 0]]), np.log([7 / 21, 8 / 21]))
    assert d.inclusion_prob([0], [0]) == 0
    traced = jax.jit(d.inclusion_prob)
    assert_allclose(traced(np.array([True, False, False]), np.array([2])), 5 / 21)
    assert traced(np.array([3]), np.array([2])) == 0
    assert KDPP(M, 1).inclusion_prob([0, 1]) == 0
    assert KDPP(M, 1).log_inclusion_prob([0, 1]) == -np.inf


@pytest.mark.parametrize("name", ["dense", "low_rank", "kronecker_ridge", "decomposed"])
@settings(max_examples=8)
@given(seed=seeds)
def test_available_is_a_quality_of_zero(name, seed):
    rng = np.random.default_rng(seed)
    kernel, matrix = KERNELS[name](rng, 6, np.ones(2))
    stock, weights = rng.integers(2, size=6), rng.uniform(0.1, 1, 7)
    left, rank = stock[:, None] * matrix() * stock, min(stock.sum(), kernel.max_rank)
    check_law(DPP(kernel, available=stock), left, np.ones(7), False, rank)
    check_law(GDPP(kernel, weights, available=stock), left, weights, False, rank)
    check_law(GDPP.from_size_marginal(kernel, weights, available=stock), left, weights, True, rank)


SIZES = np.arange(7)


@pytest.mark.parametrize(
    ("size", "weights"),
    [
        (dist.Categorical(np.array([0.2, 0, 0.8])), [0.2, 0, 0.8]),
        (dist.Categorical(logits=np.log([1.0, 2, 1])), [0.25, 0.5, 0.25]),
        (dist.DiscreteUniform(2, 4), [0, 0, 1 / 3, 1 / 3, 1 / 3]),
        (dist.BetaBinomial(2.0, 3.0, 4), stats.betabinom.pmf(SIZES, 4, 2, 3)),
        (dist.Binomial(9, 0.3), stats.binom.pmf(SIZES, 9, 0.3)),
        (dist.NegativeBinomial2(2.0, 3.0), stats.nbinom.pmf(SIZES, 3, 0.6)),
        (dist.Geometric(0.3), stats.geom.pmf(SIZES + 1, 0.3)),
        (dist.Bernoulli(0.3), [0.7, 0.3]),
        (dist.Delta(3), [0, 0, 0, 1]),
        (dist.ZeroInflatedPoisson(0.5, 2.0), (stats.poisson.pmf(SIZES, 2) + (SIZES == 0)) / 2),
        (list(range(12)), SIZES),
    ],
    ids=lambda x: type(x).__name__,
)
def test_size_may_be_any_distribution_on_counts(size, weights):
    matrix = gram(np.random.default_rng(0), 6)
    check_law(GDPP(matrix, size), matrix, weights, False, 6)
    traced = jax.jit(lambda size: GDPP(matrix, size).log_normalizer)(size)
    assert_allclose(traced, np.log(enumerate_law(matrix, weights)[1]))


def test_max_size_truncates():
    matrix = gram(np.random.default_rng(0), 6)
    weights = stats.poisson.pmf(range(3), 2)
    check_law(GDPP(matrix, dist.Poisson(2.0), max_size=2), matrix, weights, False, 6)
    d = GDPP.from_size_marginal(matrix, dist.Poisson(2.0), max_size=2)
    check_law(d, matrix, weights, True, 6)
    assert_allclose(d.variance, d.mean * (1 - d.mean))
    assert [GDPP(matrix, [1, 1, 0, 0]).max_size, GDPP(matrix, dist.Binomial(4, 0.5)).max_size] == [
        1,
        4,
    ]
