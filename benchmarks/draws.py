"""Exact k-DPP draws with the spectrum known, against DPPy in its fastest mode."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from dppy.finite_dpps import FiniteDPP

from dppdist import KDPP, kernels

from .timing import Row, compare, measure

BATCH = 4000


def spectrum(n: int, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal columns with uneven rows, and eigenvalues over two decades."""
    rng = np.random.default_rng(n)
    rows = rng.lognormal(sigma=0.5, size=(n, 1)) * rng.normal(size=(n, rank))
    return rng.lognormal(size=rank), np.linalg.qr(rows)[0]


def check_rates(draws: Any, mean: np.ndarray) -> None:
    """Both sides must draw from the law: the count of likely items in a draw has the right mean."""
    likely = mean > np.median(mean)
    counts = likely[np.asarray(draws)].sum(1)
    error = abs(counts.mean() - mean[likely].sum()) / (counts.std() / np.sqrt(len(counts)))
    if not error < 5:
        raise AssertionError(f"The draws are {error:.1f} standard errors off.")


def against_dppy(
    n: int, rank: int, k: int, jobs: dict[str, tuple[Callable, int, float]]
) -> Iterator[Row]:
    values, vectors = spectrum(n, rank)
    d, key = KDPP(kernels.Spectral(values, vectors), k), jax.random.key(0)
    peer, state = FiniteDPP("likelihood", L_eig_dec=(values, vectors)), np.random.RandomState(0)
    modes = [
        functools.partial(peer.sample_exact_k_dpp, k, mode=mode, random_state=state)
        for mode in ("GS", "GS_bis")
    ]
    calls = [functools.partial(call, d, key) for call, _, _ in jobs.values()]
    *timings, first, second = measure(*calls, *modes)
    mean = np.asarray(d.mean)
    check_rates(peer.list_of_samples, mean)
    check_rates(d.indexed().sample(key, (BATCH,)), mean)
    best = min(first, second, key=lambda timing: timing.seconds)
    for (job, (_, count, target)), own in zip(jobs.items(), timings, strict=True):
        yield compare(f"{job}, N = {n:,}, k = {k}", own, best, target, per=(count, 1))


def run() -> Iterator[Row]:
    batch = {"batch of masks": (lambda d, key: d.sample(key, (BATCH,)), BATCH, 30.0)}
    for n in (100, 1000):
        for k in (10, 20, 30, 50):
            yield from against_dppy(n, n, k, batch)
    indices = {
        "batch of indices": (lambda d, key: d.indexed().sample(key, (BATCH,)), BATCH, 1000.0)
    }
    yield from against_dppy(100_000, 50, 20, indices)
    yield from against_dppy(
        1000, 1000, 20, {"one eager draw": (lambda d, key: d.sample(key), 1, 5.0)}
    )
