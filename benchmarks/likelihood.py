"""The log-likelihood and its gradient on the `feeding` baby registries, normalizer included.

The data (Gillenwater, Kulesza, Fox and Taskar, 2014) state no licence, so they are not shipped.
DPPDIST_DATA names a folder that holds baby_registries/feeding.npz, with the masks under "X".
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.infer.util import log_density

from dppdist import DPP, GDPP, kernels

from . import hand_written
from .data import data_file
from .timing import Row, check_agreement, compare, measure

RANK = 10
TFP_SETS = 8


def registries() -> np.ndarray:
    return np.load(data_file("baby_registries/feeding.npz", __doc__))["X"]


def model(observe: Callable[..., None], baskets: Any, max_size: int) -> None:
    """Quality times a similarity of rank 10 plus the identity, with a free π."""
    n = baskets.shape[1]
    factor = numpyro.sample("factor", dist.Normal().expand([n, RANK]).to_event())
    quality = numpyro.sample("quality", dist.LogNormal().expand([n]).to_event())
    pi = numpyro.sample("pi", dist.Dirichlet(jnp.ones(max_size + 1)))
    observe(factor, quality, pi, baskets)


def ours(factor: Array, quality: Array, pi: Array, baskets: Any, law: Any = GDPP) -> None:
    kernel = kernels.LowRank(factor, 1.0).with_quality(quality)
    with numpyro.plate("basket", len(baskets)):
        numpyro.sample("y", law(kernel, pi), obs=baskets)


def _matrix(factor: Array, quality: Array) -> Array:
    return quality[:, None] * (factor @ factor.T + jnp.eye(len(factor))) * quality


def by_hand(padded: tuple[Array, Array], factor: Array, quality: Array, pi: Array, _: Any) -> None:
    numpyro.factor("y", hand_written.log_probs(_matrix(factor, quality), pi, padded).sum())


def by_tfp(factor: Array, quality: Array, _: Array, baskets: Any) -> None:
    from tensorflow_probability.substrates import jax as tfp

    peer = tfp.distributions.DeterminantalPointProcess(*jnp.linalg.eigh(_matrix(factor, quality)))
    numpyro.factor("y", peer.log_prob(jnp.asarray(baskets, jnp.int32)).sum())


def run() -> Iterator[Row]:
    baskets = registries()
    n, width = baskets.shape[1], int(baskets.sum(1).max())
    rng = np.random.default_rng(0)
    params = jax.device_put({
        "factor": rng.normal(size=(n, RANK)) / 3,
        "quality": np.sqrt(baskets.mean(0)),
        "pi": rng.dirichlet(np.ones(width + 1)),
    })  # fmt: skip

    def gradient(observe: Callable[..., None], params: Any, baskets: Any) -> Any:
        return jax.value_and_grad(
            lambda p: log_density(model, (observe, baskets, width), {}, p)[0]
        )(params)

    def fixed(observe: Callable[..., None], baskets: Any) -> Callable[[], Any]:
        return functools.partial(jax.jit(lambda p: gradient(observe, p, baskets)), params)

    def peer_of(baskets: np.ndarray) -> Callable[[], Any]:
        call = jax.jit(lambda p, padded: gradient(functools.partial(by_hand, padded), p, baskets))
        return functools.partial(call, params, hand_written.pad(baskets, width))

    def traced(baskets: np.ndarray) -> Callable[[], Any]:
        call = jax.jit(functools.partial(gradient, ours))
        return functools.partial(call, params, jnp.asarray(baskets))

    own, own_traced, peer = measure(fixed(ours, baskets), traced(baskets), peer_of(baskets))
    check_agreement((own.result, own_traced.result), (peer.result, peer.result))
    yield compare("19,001 sets / hand-written", own, peer, 50)
    yield compare("19,001 sets, traced / hand-written", own_traced, peer, 8)

    for size in (4096, 1024, 256):
        batch = baskets[rng.choice(len(baskets), size, replace=False)]
        own_traced, peer = measure(traced(batch), peer_of(batch))
        check_agreement(own_traced.result, peer.result)
        yield compare(f"minibatch of {size:,}, traced / hand-written", own_traced, peer, 8)

    # TFP has no size prior, so this row is a plain DPP on both sides.
    plain = functools.partial(ours, law=lambda kernel, _: DPP(kernel))
    own, peer = measure(fixed(plain, baskets), fixed(by_tfp, baskets[:TFP_SETS]))
    check_agreement(fixed(plain, baskets[:TFP_SETS])(), peer.result, 1e-6)
    yield compare("DPP, per set / TFP", own, peer, 1000, per=(len(baskets), TFP_SETS))
