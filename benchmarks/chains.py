"""Effective draws a second of the default ``sample_mcmc``, against DPPy's best chain.

The effective sample size is the least over six linear statistics of the set, and the size. Our
time includes the starts and the warm-up. DPPy starts from one of our draws, with no warm-up.
Both sides' means are checked against the exact ones. A DPPy mode that is more than five standard
errors off is named under `peer_off`, and still counts for speed.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import arviz as az
import jax
import numpy as np
from dppy.finite_dpps import FiniteDPP
from scipy.optimize import brentq
from scipy.spatial.distance import cdist

from dppdist import DPP, KDPP, kernels

from .timing import Row, in_own_process, measure, peak_mb

K, DRAWS, TARGET = 20, 5000, 25
KEY = jax.random.key(0)
PEER_SECONDS = 6.0


def statistics(points: np.ndarray) -> np.ndarray:
    """(N + 1, 7) scores of the items, smooth and rough. The last row is for padding."""
    x, y = points.T / points.max()
    noise = np.random.default_rng(0).normal(size=(2, len(x)))
    scores = np.stack([x, y, (x - 0.5) ** 2, np.sin(9 * x + 5 * y), *noise, np.ones(len(x))], 1)
    return np.vstack([scores, np.zeros(7)])


def summarize(totals: np.ndarray, exact: np.ndarray) -> tuple[float, bool]:
    """The least effective sample size of the statistics that vary, and whether all are right."""
    varies = totals.std((0, 1)) > 1e-9
    totals = totals[..., varies]
    sizes = np.array([float(az.ess(x, method="mean")) for x in np.moveaxis(totals, -1, 0)])
    errors = np.abs(totals.mean((0, 1)) - exact[varies]) * np.sqrt(sizes) / totals.std((0, 1))
    return sizes.min(), bool(errors.max() < 5)


def peer_rate(
    run: Callable[[int], Any], scores: np.ndarray, exact: np.ndarray
) -> tuple[float, bool]:
    """Effective draws a second of one DPPy chain, and whether its means are right."""

    def timed(steps: int) -> tuple[float, Any]:
        start = time.perf_counter()
        chain = run(steps)
        return time.perf_counter() - start, chain

    seconds, chain = timed(int(2000 * PEER_SECONDS / timed(2000)[0]))
    size, right = summarize(np.array([[scores[items].sum(0) for items in chain]]), exact)
    return size / seconds, right


def rows(n: int) -> Iterator[Row]:
    points = np.random.default_rng(n).uniform(0, 10, size=(n, 2))
    matrix, scores = np.exp(-cdist(points, points, "sqeuclidean") / 2), statistics(points)
    factor = np.asarray(kernels.RBF(points, 1.0).low_rank(1e-7 * n).factor)
    values = np.linalg.eigvalsh(factor.T @ factor)
    scale = brentq(lambda c: np.sum(c * values / (1 + c * values)) - K, 1e-9, 1e3)
    for law, modes in (("k-DPP", ["E"]), ("DPP", ["AD", "AED"])):
        build: Any = functools.partial(KDPP, k=K) if law == "k-DPP" else DPP
        if law == "DPP":
            matrix, factor = scale * matrix, np.sqrt(scale) * factor
        d = build(matrix).indexed(3 * K)
        exact = np.asarray(build(kernels.LowRank(factor)).mean) @ scores[:-1]
        (own,) = measure(functools.partial(d.sample_mcmc, KEY, DRAWS), rounds=3)
        draws = np.asarray(own.result)
        totals, first = scores[draws].sum(-2), [int(i) for i in draws[0, -1] if i >= 0]
        peer, rates = FiniteDPP("likelihood", L=matrix), {}
        for mode in modes:

            def run(steps: int, mode: str = mode, peer: Any = peer, first: Any = first) -> Any:
                options = {"s_init": list(first), "nb_iter": steps, "random_state": 0}
                if mode == "E":
                    peer.sample_mcmc_k_dpp(K, **options)
                else:
                    peer.sample_mcmc(mode, **options)
                return peer.list_of_samples.pop()

            rates[mode] = peer_rate(run, scores, exact)
        size, right = summarize(totals, exact)
        if not right:
            raise AssertionError("Our means differ from the exact ones.")
        rate, target = size / own.seconds, TARGET if n == 1000 else 2
        best = max(rate for rate, _ in rates.values())
        yield {
            "job": f"{law}, N = {n:,}",
            "ess_per_s": rate,
            "peer_ess_per_s": best,
            "ratio": rate / best,
            "target": target,
            "met": bool(rate / best >= target),
            "compile_s": own.compile_seconds,
            "peer_off": " ".join(mode for mode, (_, right) in rates.items() if not right),
        }


def million_points() -> Row:
    points = np.random.default_rng(0).uniform(0, 10, size=(10**6, 2))
    d = KDPP(kernels.RBF(points, 1.0), K).indexed()
    (own,) = measure(lambda: d.sample_mcmc(KEY, DRAWS), rounds=1)
    memory, totals = peak_mb(), statistics(points)[np.asarray(own.result)].sum(-2)
    return {
        "job": "k-DPP, RBF on 1,000,000 points",
        "ess_per_s": summarize(totals, totals.mean((0, 1)))[0] / own.seconds,
        "met": memory < 1000,
        "compile_s": own.compile_seconds,
        "peak_mb": memory,
    }


def run() -> Iterator[Row]:
    last = in_own_process(million_points)  # first, since a process inherits its parent's peak
    for n in (100, 1000, 10_000):
        yield from rows(n)
    yield last
