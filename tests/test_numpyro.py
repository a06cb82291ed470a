"""The distributions inside NumPyro's handlers and inference."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import Brownian
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, log_likelihood
from numpyro.infer.autoguide import AutoLaplaceApproximation, AutoNormal
from numpyro.infer.util import initialize_model, log_density
from reference import M, all_masks, enumerate_law

from dppdist import DPP, GDPP, KDPP, kernels

KEY = jax.random.key(0)
POINTS, WEIGHTS, MASKS = np.arange(6.0), np.array([1, 2, 4, 2.0]), all_masks(6)


def law(log_scale):
    matrix = np.exp(-((POINTS[:, None] - POINTS) ** 2) / (2 * np.exp(2 * log_scale)))
    return enumerate_law(matrix, WEIGHTS)[0]


ROWS = np.random.default_rng(0).choice(64, 300, p=law(0.3))
DATA = MASKS[ROWS]


def model(masks=None, subsample_size=None):
    log_scale = numpyro.sample("log_scale", dist.Normal())
    with numpyro.plate("set", len(DATA), subsample_size=subsample_size):
        masks = None if masks is None else numpyro.subsample(masks, event_dim=1)
        numpyro.sample("y", GDPP(kernels.RBF(POINTS, jnp.exp(log_scale)), WEIGHTS), obs=masks)


@pytest.fixture(scope="module")
def posterior():
    """The mean and standard deviation of log_scale, by quadrature."""
    grid = np.linspace(-0.3, 0.9, 241)
    logs = np.array([np.log(law(x)[ROWS]).sum() for x in grid]) - grid**2 / 2
    weights = np.exp(logs - logs.max()) / np.exp(logs - logs.max()).sum()
    return weights @ grid, np.sqrt(weights @ grid**2 - (weights @ grid) ** 2)


@pytest.mark.parametrize(
    "options",
    [
        {"chain_method": "sequential"},
        {"chain_method": "parallel"},
        {"chain_method": "vectorized"},
        {"chain_method": "vectorized", "jit_model_args": True},
    ],
    ids=str,
)
def test_nuts_finds_the_posterior(options, posterior):
    if options["chain_method"] == "parallel" and jax.local_device_count() < 2:
        pytest.skip("needs two devices")
    mcmc = MCMC(
        NUTS(model), num_warmup=200, num_samples=1000, num_chains=2, progress_bar=False, **options
    )
    mcmc.run(KEY, DATA)
    draws, (mean, sd) = mcmc.get_samples()["log_scale"], posterior
    assert abs(draws.mean() - mean) < 0.15 * sd
    assert abs(draws.std() / sd - 1) < 0.12


def test_svi_with_minibatches(posterior):
    guide = AutoNormal(model)
    optimizer = numpyro.optim.Adam(lambda step: 0.05 * 0.997**step)
    fit = SVI(model, guide, optimizer, Trace_ELBO()).run(
        KEY, 1500, jnp.asarray(DATA), 100, progress_bar=False
    )
    assert abs(guide.median(fit.params)["log_scale"] - posterior[0]) < 0.5 * posterior[1]


def test_laplace_approximation(posterior):
    guide = AutoLaplaceApproximation(model)
    fit = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO()).run(
        KEY, 500, DATA, progress_bar=False
    )
    assert_allclose(guide.get_posterior(fit.params).scale_tril[0, 0], posterior[1], rtol=0.05)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_and_log_likelihood(parallel):
    scales = {"log_scale": np.repeat([-1.0, 1.0], 30)}
    draws = Predictive(model, scales, parallel=parallel)(KEY)["y"]
    logs = log_likelihood(model, scales, DATA, parallel=parallel)["y"]
    assert draws.shape == (60, 300, 6)
    for half, log_scale in ((slice(30), -1.0), (slice(30, 60), 1.0)):
        assert_allclose(draws[half].mean((0, 1)), law(log_scale) @ MASKS, atol=0.02)
        assert_allclose(logs[half][0], np.log(law(log_scale)[ROWS]))


@pytest.mark.parametrize("view", [lambda d: d, lambda d: d.indexed()])
def test_masked_rows_keep_the_gradient_finite(view):
    """A masked row is replaced by the first two items, which are identical here."""
    points = np.array([0.0, 0, 1, 2])
    values = view(KDPP(kernels.RBF(points, 1.0), 2)).sample(KEY, (2,)).at[1].set(7)

    def total(scale, masked):
        d = view(KDPP(kernels.RBF(points, scale), 2))
        return (
            d.mask(np.array([True, False])).log_prob(values) if masked else d.log_prob(values[0])
        ).sum()

    both = jax.jit(jax.value_and_grad(total), static_argnums=1)
    assert_allclose(both(1.0, True), both(1.0, False))


@pytest.mark.parametrize(
    "build",
    [
        lambda t: GDPP(kernels.RBF(POINTS, t), WEIGHTS),
        lambda t: DPP(t * Brownian(POINTS + 1), available=np.ones((2, 6))),
        lambda t: GDPP(kernels.RBF(POINTS, t * np.arange(1, 4)), dist.Poisson(t))[np.array([2, 0])],
        lambda t: GDPP(kernels.Pairwise(lambda x, y: t * (x == y), POINTS), WEIGHTS).indexed(),
    ],
    ids=["plain", "custom with stock", "groups", "indexed"],
)
def test_scan_equals_a_loop(build):
    steps = np.array([0.5, 1.0, 1.5])

    def sequence(values=None):
        scale = numpyro.sample("scale", dist.LogNormal())

        def step(_, x):
            with numpyro.plate("row", 2):
                return None, numpyro.sample("y", build(scale * x[0]), obs=x[1])

        scan(step, None, (steps, values))

    values = numpyro.handlers.trace(
        numpyro.handlers.seed(numpyro.handlers.condition(sequence, {"scale": 0.8}), 0)
    ).get_trace()["y"]["value"]
    expected = sum(build(0.8 * t).log_prob(y).sum() for t, y in zip(steps, values, strict=True))
    found = log_density(sequence, (np.asarray(values),), {}, {"scale": 0.8})[0]
    assert np.isfinite(expected)
    assert_allclose(found - dist.LogNormal().log_prob(0.8), expected)


def test_a_valid_model_starts_for_every_seed():
    """Many of the lengthscales that NumPyro tries first leave a rank below k."""
    points = np.linspace(0, 1, 100)
    pattern = np.arange(100) % 10 == 5

    def repulsion():
        kernel = kernels.RBF(points, numpyro.sample("lengthscale", dist.LogNormal()))
        numpyro.sample("y", KDPP(kernel, 10), obs=pattern)

    assert KDPP(kernels.RBF(points, 2.0), 10).log_prob(pattern) == -np.inf
    for seed in range(20):
        assert np.isfinite(
            initialize_model(jax.random.key(seed), repulsion).param_info.potential_energy
        )


def test_nested_plates():
    def nested():
        with numpyro.plate("store", 2, dim=-1), numpyro.plate("day", 5, dim=-2):
            return numpyro.sample("y", KDPP(M, np.array([1, 2])))

    assert (numpyro.handlers.seed(nested, 0)().sum(-1) == np.tile([1, 2], (5, 1))).all()
