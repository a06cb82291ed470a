"""Faults are named when the input is concrete, and give -inf when it is traced."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from cases import Brownian
from numpy.testing import assert_allclose
from reference import M

from dppdist import DPP, GDPP, KDPP, kernels

KEY = jax.random.key(0)
LINE = np.arange(3.0)
INDEFINITE = np.array([[1, 0.9, 0], [0.9, 1, 0.9], [0, 0.9, 1]])


def with_stray_entry():
    matrix = np.eye(200)
    matrix[150, 160] = 1e-5
    return matrix


def huge():
    return kernels.RBF(np.arange(100_000.0), 1.0)


FAULTS = [
    (lambda: DPP(np.ones((2, 3))), r"square.*\(2, 3\).*LowRank"),
    (lambda: DPP(np.ones(3)), r"shape \(\.\.\., N, N\)"),
    (lambda: DPP(np.ones((0, 0))), "not empty"),
    (lambda: DPP([[1, 0.5j], [-0.5j, 1]]), "complex"),
    (lambda: DPP([[1, 2], [-2, 1]]), "not symmetric"),
    (lambda: DPP(with_stray_entry()), r"not symmetric: entry \[150, 160\]"),
    (lambda: DPP(1e-50 * INDEFINITE), "indefinite.*nearest_psd"),
    (lambda: DPP([[1, np.nan], [np.nan, 1]]), r"NaN.*\[0, 1\]"),
    (lambda: DPP([[1, 0], [0]]), "rectangular"),
    (lambda: DPP([["a"]]), "must hold numbers"),
    (lambda: DPP(None), "shape"),
    (lambda: KDPP(M, 4), "k = 4 is above the number of items, 3"),
    (lambda: KDPP(kernels.LowRank(M[:, :1]), 2), "k = 2 is above the kernel's rank, 1.*with_ridge"),
    (lambda: KDPP(M, 1.5), "whole number"),
    (lambda: KDPP(M, [1, -1]), r"whole number.*-1 at \[1\]"),
    (lambda: KDPP(M, 2, max_size=1), "above max_size"),
    (lambda: KDPP(M, 2, available=[[1, 1, 0], [0, 0, 1]]), r"at least 2.* is 1 at \[1\]"),
    (lambda: GDPP(M, [0, 0]), "no mass"),
    (lambda: GDPP(M, [0, 0, 0, 0, 1]), "no mass"),
    (lambda: GDPP(M, dist.DiscreteUniform(5, 9)), "no mass"),
    (lambda: GDPP(M, [1, -1]), "not be negative"),
    (lambda: GDPP(M, 2), "KDPP"),
    (lambda: GDPP(M, []), "empty"),
    (lambda: GDPP(M, dist.Normal(2, 1)), "counts.*Normal"),
    (lambda: GDPP(M, [1, 1], max_size=-1), "max_size"),
    (lambda: GDPP(np.stack([M, M]), np.ones((3, 2))), r"kernel has \(2,\), size has \(3,\)"),
    (lambda: DPP(M, available=[1, 1]), "available.*3 items"),
    (lambda: DPP(M, available=[1, 2, 0]), "zeros and ones"),
    (lambda: DPP(M).log_prob([1, 0]), r"3 items.*\(2,\).*indexed"),
    (lambda: DPP(np.stack([M, M])).log_prob(np.ones((3, 3))), "does not broadcast"),
    (lambda: DPP(M).indexed().log_prob([True, False]), "item numbers"),
    (lambda: KDPP(M, 2).indexed(1), "below the least size"),
    (lambda: DPP(100 * M).indexed(1).sample(KEY), "room for 1.*width"),
    (lambda: DPP(M).inclusion_prob([-2]), "between 0 and 2"),
    (lambda: DPP(M).inclusion_prob([1, 0, 1]), "repeats item 1.*mask"),
    (lambda: DPP(M).inclusion_prob([True]), "3 items"),
    (lambda: kernels.LowRank(LINE), "N, d"),
    (lambda: kernels.LowRank(M, [1, -1, 1]), "not be negative"),
    (lambda: kernels.LowRank(M, [1, 1]), "3 items"),
    (lambda: kernels.Spectral([1, 1, 1], M), "orthonormal"),
    (lambda: kernels.Spectral([1, -1e-3, 1], np.eye(3)), "not be negative"),
    (lambda: kernels.Spectral([1, 1], np.eye(3)), "one column for each"),
    (lambda: kernels.RBF(LINE, 0.0), "positive"),
    (lambda: kernels.RBF([0, np.inf], 1.0), "infinity"),
    (lambda: kernels.RBF(M, [1, 1], per_dimension=True), "3 dimensions"),
    (lambda: kernels.Matern(LINE, 1.0, 2), "0.5, 1.5 or 2.5"),
    (lambda: kernels.from_marginal(np.full((2, 2), 0.5)), "below 1.*KDPP"),
    (lambda: kernels.from_marginal(M), "below 1"),
    (lambda: kernels.nearest_psd([[1, 2], [0, 1]]), "not symmetric"),
    (lambda: -1 * kernels.Dense(M), "not be negative"),
    (lambda: kernels.Dense(M) * kernels.Dense(M), "not by another kernel"),
    (lambda: kernels.Dense(M) + np.eye(2), "on 3 and on 2 items"),
    (lambda: kernels.Dense(M).with_quality([1, 1]), "3 items"),
    (lambda: kernels.Dense(M).with_ridge(-1), "not be negative"),
    (lambda: kernels.Dense(M).restrict([0, 3]), "between 0 and 2"),
    (lambda: kernels.Dense(M).restrict([0.5]), "integer"),
    (lambda: jax.jit(lambda t: kernels.RBF(LINE, t).low_rank(1e-3))(1.0), "max_rank"),
    (lambda: kernels.Pairwise(lambda x, y: abs(x - y) + 0.1, LINE).low_rank(0), "semidefinite"),
    (lambda: DPP(kernels.Pairwise(lambda x, y: x + 1, LINE)).log_prob(LINE), "not symmetric"),
    (lambda: DPP(kernels.Pairwise(lambda x, y: x * y, M)).log_prob(LINE), r"shape \(\)"),
    (lambda: KDPP(Brownian(LINE - 1), 1).sample(KEY), "indefinite"),
    (lambda: DPP(huge()).indexed(2).log_prob([0, 1]), "100,000 x 100,000.*low_rank"),
    (lambda: KDPP(huge(), 2).sample(KEY), "100,000 x 100,000.*low_rank"),
    (lambda: huge().to_dense(), "100,000 x 100,000"),
    (lambda: GDPP(kernels.LowRank(np.ones((9000, 1)), 1), dist.Poisson(2.0)).mean, "max_size"),
]


@pytest.mark.parametrize(("call", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_fault_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_concrete_fault_is_named_under_jit_too():
    with pytest.raises(ValueError, match="indefinite"):
        jax.jit(lambda pi: GDPP(INDEFINITE, pi).log_normalizer)(np.ones(3))


@pytest.mark.parametrize(
    ("build", "good", "bad"),
    [
        (DPP, M, [INDEFINITE, np.triu(M), np.nan * M, np.diag([np.inf, 1, 1])]),
        (lambda m: KDPP(m, 1), M, [INDEFINITE, np.triu(M), np.nan * M]),
        (lambda b: KDPP(kernels.LowRank(b), 1), M[:, :2], [np.nan * M[:, :2]]),
        (lambda t: DPP(Brownian(t)), LINE + 1, [LINE[::-1] - 1]),
        (lambda c: KDPP(c * kernels.Dense(M), 1), 1.0, [-1.0, 0.0, np.nan]),
        (lambda t: KDPP(kernels.RBF(LINE, t), 1), 1.0, [-1.0, 0.0]),
        (lambda pi: GDPP(M, pi), LINE, [-LINE, 0 * LINE, np.nan * LINE]),
        (lambda pi: GDPP.from_size_marginal(M, pi), LINE, [-LINE, 0 * LINE]),
        (lambda k: KDPP(M, k), 1, [-1, 4]),
        (lambda g: KDPP(np.stack([M, M]), 1)[g], 1, [2]),
        (lambda i: KDPP(kernels.Dense(np.eye(4)).restrict(i), 1), np.arange(3), [np.arange(2, 5)]),
    ],
)
def test_traced_fault_gives_minus_infinity_and_no_draw(build, good, bad):
    @jax.jit
    def run(x):
        d = build(x)
        return d.log_prob(np.array([1, 0, 0])), d.support(d.sample(KEY))

    log_prob, drawn = run(good)
    assert np.isfinite(log_prob)
    assert drawn
    for x in bad:
        log_prob, drawn = run(x)
        assert log_prob == -np.inf
        assert not drawn


def test_a_bad_concrete_group_is_an_index_error():
    with pytest.raises(IndexError, match=r"batch of shape \(2,\).*2"):
        DPP(np.stack([M, M]))[np.array([0, 2])]


def test_single_precision_mode_is_refused():
    kernel = kernels.Dense(M)
    jax.config.update("jax_enable_x64", False)
    try:
        with pytest.raises(ValueError, match="jax_enable_x64"):
            DPP(kernel)
    finally:
        jax.config.update("jax_enable_x64", True)
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        DPP(kernel)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        pd.DataFrame,
        lambda x: pd.DataFrame(x).astype("Int64"),
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(np.float32),
        lambda x: jax.numpy.asarray(x, jax.numpy.bfloat16),
        np.asfortranarray,
    ],
)
def test_data_as_people_hold_it(convert):
    masks = np.array([[1.0, 0, 0], [1, 0, 1]])
    log_probs = DPP(convert(M), available=convert(np.ones((2, 3)))).log_prob(convert(masks))
    assert log_probs.dtype == np.float64
    assert_allclose(log_probs, np.log([2 / 21, 4 / 21]), rtol=1e-14)


def test_changing_an_array_later_does_not_change_the_kernel():
    factor = M.copy()
    kernel = kernels.LowRank(factor)
    factor[:] = 0
    assert_allclose(kernel.to_dense(), M @ M)
