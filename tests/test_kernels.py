"""What kernels do beyond their entries, which test_enumeration checks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import M, differences

from dppdist import DPP, KDPP, kernels

POINTS = np.random.default_rng(0).uniform(size=(400, 2))


@pytest.mark.parametrize("tol", [1.0, 1e-6])
def test_low_rank_meets_its_tolerance_and_no_more(tol):
    kernel = kernels.RBF(POINTS, 0.2)
    approximation = kernel.low_rank(tol)
    error = np.asarray(kernel.to_dense() - approximation.to_dense())
    assert_allclose(approximation.trace_error, error.trace(), atol=1e-11)
    assert np.linalg.eigvalsh(error)[0] > -1e-11
    assert error.trace() <= tol < error.trace() + np.sum(approximation.factor[:, -1] ** 2)


def test_low_rank_never_forms_the_matrix():
    approximation = kernels.RBF(np.linspace(0, 1, 100_000), 0.3).low_rank(1e-6)
    assert approximation.max_rank < 20
    assert approximation.trace_error <= 1e-6


def test_low_rank_with_a_cap_reports_what_it_missed():
    capped = kernels.RBF(POINTS, np.array([0.1, 5.0])).low_rank(1e-6, max_rank=12)
    assert capped.factor.shape == (2, 400, 12)
    assert capped.trace_error[0] > 1 > 1e-6 > capped.trace_error[1]


def test_low_rank_keeps_its_structure():
    kernel = kernels.LowRank(M[:, :2]).with_ridge(0.5).with_quality([1, 2, 3])
    assert isinstance(kernel, kernels.LowRank)
    assert_allclose(kernel.diagonal, [0.5, 2, 4.5])


def test_operators():
    kernel = kernels.Dense(M)
    assert_allclose(sum([kernel, kernel]).to_dense(), 2 * M)
    assert_allclose((M + kernel * jnp.array(2)).to_dense(), 3 * M)
    assert (jnp.ones(2) * kernel).batch_shape == (np.ones(2) * kernel).batch_shape == (2,)
    assert_allclose(kernel.block([0], [2, 1]), [[0, 1]])
    with pytest.raises(AttributeError):
        kernel.matrix = M


def test_distances_do_not_mind_a_distant_origin():
    points = np.round(POINTS[:5].repeat(3, axis=1) * 1024) / 1024
    far = kernels.RBF(points + 2.0**30, 0.7 * np.ones(6), per_dimension=True)
    assert_allclose(far.to_dense(), kernels.RBF(points, 0.7).to_dense(), rtol=1e-13)


@pytest.mark.parametrize(("nu", "bend"), [(1.5, -3), (2.5, -5 / 3)])
def test_matern_is_smooth_at_equal_points(nu, bend):
    def entry(x):
        return kernels.Matern(jnp.stack([x, 0.0]), 1.0, nu).to_dense()[0, 1]

    assert jax.grad(entry)(0.0) == 0
    assert_allclose(jax.grad(jax.grad(entry))(0.0), bend)


def test_spectral_takes_what_eigh_returns():
    matrix = np.ones((5, 5)) + np.eye(5) * (np.arange(5) < 1)
    for dtype in (np.float64, np.float32):
        d = KDPP(kernels.Spectral(*np.linalg.eigh(matrix.astype(dtype))), 2)
        assert_allclose(np.exp(d.log_prob([1, 0, 0, 1, 0])), 1 / 4, rtol=1e-5)


def test_pairwise_takes_closures_and_tinygp():
    import tinygp

    x, mask = POINTS[:5, 0], np.array([1, 0, 1, 0, 0])
    builders = [
        lambda t: kernels.Pairwise(lambda a, b: jnp.exp(-((a - b) ** 2) / (2 * t[0] ** 2)), x),
        lambda t: kernels.Pairwise(tinygp.kernels.ExpSquared(t[0]).evaluate, x),
    ]

    def log_prob(kernel):
        return KDPP(kernel, 2).log_prob(mask)

    expected = differences(lambda t: log_prob(kernels.RBF(x, t[0])), [0.5])
    for build in builders:
        gradient = jax.grad(lambda t, build=build: log_prob(build(t)))
        assert_allclose(gradient(np.array([0.5])), expected, rtol=1e-7)
        assert_allclose(jax.jit(gradient)(np.array([0.5])), expected, rtol=1e-7)


def test_pairwise_keeps_integer_points_as_indices():
    table = jnp.asarray(M)
    assert_allclose(
        DPP(kernels.Pairwise(lambda i, j: table[i, j], [0, 1, 2])).log_normalizer, np.log(21)
    )
