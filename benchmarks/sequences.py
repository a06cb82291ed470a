"""SeqGDPP: the likelihood with its gradient, its growth in N, and the decoders."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from dppdist import SeqGDPP, kernels

from .timing import Row, check_agreement, compare, in_own_process, measure, peak_mb

LENGTHSCALE, ALPHA = 1.5, 1.0


def problem(n: int, length: int, share: float) -> tuple[np.ndarray, np.ndarray, float]:
    """Features in 8 dimensions, a sequence drawn from the model, and its target size."""
    points = np.random.default_rng(0).normal(size=(n, 8)) / 2
    d = SeqGDPP(kernels.RBF(points, LENGTHSCALE), length, share * n, ALPHA)
    return points, np.asarray(d.sample(jax.random.key(0))), share * n


def ours(t: Array, points: Any, mask: Any, length: int, target: float) -> Array:
    return SeqGDPP(kernels.RBF(points, t[0]), length, target, t[1]).log_prob(mask)


def scanned(t: Array, points: Any, mask: Any, length: int, target: float) -> Array:
    """A scan over the segments, with Cholesky factors and ``eigvalsh``."""
    xs, ys, eye = points.reshape(-1, length, 8), mask.reshape(-1, length), jnp.eye(length)
    sizes = jnp.arange(length + 1)

    def factor(matrix: Array, chosen: Array) -> Array:
        return jnp.linalg.cholesky(jnp.where(chosen[:, None] * chosen > 0, matrix, eye))

    def step(state: tuple, segment: tuple) -> tuple[tuple, Array]:
        (earlier, given, count), (x, y, left) = state, segment
        both = jnp.concatenate([earlier, x])
        matrix = jnp.exp(-jnp.sum((both[:, None] - both) ** 2, axis=-1) / (2 * t[0] ** 2))
        border = given[:, None] * matrix[:length, length:]
        root = solve_triangular(factor(matrix[:length, :length], given), border, lower=True)
        omega = matrix[length:, length:] - root.T @ root
        table = lax.scan(
            lambda e, value: (e + value * jnp.pad(e[:-1], (1, 0)), None),
            (sizes == 0).astype(float),
            jnp.linalg.eigvalsh(omega),
        )[0]
        prior = jax.nn.log_softmax(-t[1] * (sizes - (target - count) / left) ** 2)
        log_det = 2 * jnp.log(jnp.diagonal(factor(omega, y))).sum()
        return (x, y, count + y.sum()), prior[y.sum()] + log_det - jnp.log(table[y.sum()])

    start = xs[0], 0 * ys[0], jnp.zeros((), int)
    return lax.scan(step, start, (xs, ys, jnp.arange(len(xs), 0, -1)))[1].sum()


def gradient(
    log_prob: Callable, n: int, length: int, share: float, traced: bool = False
) -> Callable:
    points, mask, target = problem(n, length, share)
    function = jax.jit(
        jax.value_and_grad(lambda t, x, y: log_prob(t, x, y if traced else mask, length, target))
    )
    arguments = jnp.array([LENGTHSCALE, ALPHA]), jnp.asarray(points), jnp.asarray(mask)
    return lambda: function(*arguments)


def likelihood(n: int, length: int, share: float, target: float, traced: bool = False) -> Row:
    own, peer = measure(*(gradient(f, n, length, share, traced) for f in (ours, scanned)))
    check_agreement(own.result, peer.result)
    job = f"gradient, N = {n:,} by {length}, {share:.0%} chosen" + ", traced data" * traced
    return compare(job, own, peer, target)


def growth(n: int) -> Row:
    (timing,) = measure(gradient(ours, n, 10, 0.1), rounds=3)
    job = f"gradient, N = {n:,} by 10, alone"
    return {"job": job, "ours_ms": 1e3 * timing.seconds, "peak_mb": peak_mb()}


def numpy_classic(points: np.ndarray, quality: np.ndarray, target: float) -> np.ndarray:
    """Each segment's 1,024 minors by one batched ``det`` for each size."""
    subsets = [np.array(list(itertools.combinations(range(10), k))) for k in range(1, 11)]
    mask, given = np.zeros(len(points), int), np.zeros(0, int)
    for start in range(0, len(points), 10):
        items, w = np.r_[given, start : start + 10], len(given)
        x, q = points[items], quality[items]
        matrix = q[:, None] * q * np.exp(-((x[:, None] - x) ** 2).sum(-1) / (2 * LENGTHSCALE**2))
        omega = matrix[w:, w:] - matrix[w:, :w] @ np.linalg.solve(matrix[:w, :w], matrix[:w, w:])
        centre = (target - mask[:start].sum()) / ((len(points) - start) // 10)
        best, given = -ALPHA * centre**2, np.zeros(0, int)
        for k, sets in enumerate(subsets, 1):
            minors = np.linalg.det(omega[sets[:, :, None], sets[:, None]])
            score = np.log(minors.max() / minors.sum()) - ALPHA * (k - centre) ** 2
            if score > best:
                best, given = score, start + sets[minors.argmax()]
        mask[given] = 1
    return mask


def decoders(n: int = 3600) -> Iterator[Row]:
    rng = np.random.default_rng(1)
    points, quality = rng.normal(size=(n, 8)) / 2, rng.lognormal(0, 0.2, n)
    d = SeqGDPP(kernels.RBF(points, LENGTHSCALE).with_quality(quality), 10, n // 10, ALPHA)
    own, peer = measure(d.decode_classic, lambda: numpy_classic(points, quality, n // 10))
    np.testing.assert_array_equal(own.result, peer.result)
    row = compare(f"classic decoding, N = {n:,}", own, peer, 20)
    yield {**row, "log_prob": float(d.log_prob(own.result))}
    size, key = own.result.sum(), jax.random.key(0)
    others = {
        "whole-sequence decoding, same length": lambda: d.decode(size),
        "one exact draw": lambda: d.sample(key),
        "100 exact draws": lambda: d.sample(key, (100,)),
    }
    for job, timing in zip(others, measure(*others.values(), rounds=3), strict=True):
        row = {"job": job, "ours_ms": 1e3 * timing.seconds, "compile_s": timing.compile_seconds}
        yield {**row, "log_prob": float(d.log_prob(timing.result).mean())}


def run() -> Iterator[Row]:
    for n in (3600, 36_000, 360_000):  # first, since a process inherits its parent's peak
        yield in_own_process(growth, n)
    yield likelihood(3600, 10, 0.1, 5)
    yield likelihood(3600, 10, 0.02, 5)
    yield likelihood(3600, 10, 0.3, 5)
    yield likelihood(3600, 10, 0.1, 2, traced=True)
    yield likelihood(120, 6, 0.2, 2)
    yield likelihood(3600, 50, 0.05, 2)
    yield likelihood(3600, 200, 0.02, 2)
    yield likelihood(3600, 200, 0.1, 2)
    yield from decoders()
