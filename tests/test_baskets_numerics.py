"""Large sets under low rank plus a diagonal, against NumPy's dense algebra."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import log_polynomials

from dppdist import DPP, KDPP, kernels

N = 300


@jax.jit
def minors_and_slopes(factor, diagonal, sets):
    def minors(factor, diagonal):
        d = DPP(kernels.LowRank(factor, diagonal))
        return d.indexed(sets.shape[1]).log_prob(sets) + d.log_normalizer

    values, pull = jax.vjp(minors, factor, diagonal)
    return values, pull(np.eye(len(sets))[0])


@pytest.mark.parametrize("bare", [0, 2, 5], ids="{} items with no diagonal".format)
def test_large_minors(bare):
    rng = np.random.default_rng(0)
    quality = np.exp(rng.normal(size=N)) * (np.arange(N) != 299)
    factor, diagonal = quality[:, None] * rng.normal(size=(N, 3)), quality**2 * 0.1
    diagonal[:bare] = 0
    sets = np.full((5, 80), -1)
    sets[0], sets[1, 10:50] = rng.permutation(80), np.arange(100, 140)
    sets[2, [3, 40]], sets[3, :2] = 7, [299, 20]  # a repeat; an item of quality zero
    values, (by_factor, by_diagonal) = minors_and_slopes(factor, diagonal, sets)

    matrix = factor @ factor.T + np.diag(diagonal)
    first = np.linalg.slogdet(matrix[:80, :80])[1] if bare <= 3 else -np.inf
    expected = [first, np.linalg.slogdet(matrix[100:140, 100:140])[1], -np.inf, -np.inf, 0]
    assert_allclose(values, expected, atol=1e-8)
    if bare <= 3:
        inverse = np.linalg.inv(matrix[:80, :80])
        assert_allclose(by_factor[:80], 2 * inverse @ factor[:80], rtol=1e-6, atol=1e-8)
        assert_allclose(by_diagonal, np.pad(np.diag(inverse), (0, N - 80)), rtol=1e-6, atol=1e-8)


def test_normalizers_of_large_sets():
    """The size has a variance near 100, so most of each circle's nodes are left out."""
    rng = np.random.default_rng(0)
    factor, diagonal = rng.normal(size=(800, 3)), np.exp(rng.normal(size=800))
    sizes = np.arange(150, 330)
    expected = log_polynomials(np.linalg.eigvalsh(factor @ factor.T + np.diag(diagonal)), 330)
    found = KDPP(kernels.LowRank(factor, diagonal), sizes).log_normalizer
    assert_allclose(found, expected[sizes], rtol=0, atol=1e-7)
