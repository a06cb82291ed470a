"""Timing two sides in one run."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

Row = dict[str, Any]


class Timing(NamedTuple):
    seconds: float  # the median of the warm calls
    compile_seconds: float  # what the first call took beyond that
    result: Any


def _once(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def measure(*functions: Callable[[], Any], rounds: int = 5, seconds: float = 0.2) -> list[Timing]:
    """Time the functions in turns, so that a slow spell of the machine hits them all."""
    firsts = [_once(function) for function in functions]
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds):
        for function, own in zip(functions, times, strict=True):
            end = time.perf_counter() + seconds
            own.append(_once(function)[0])
            while time.perf_counter() < end:
                own.append(_once(function)[0])
    medians = [statistics.median(own) for own in times]
    return [
        Timing(median, max(first - median, 0.0), result)
        for median, (first, result) in zip(medians, firsts, strict=True)
    ]


def peak_mb() -> float:
    """The most memory that this process has held, with Python, JAX and the compiler."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def in_own_process(function: Callable[..., Row], *args: Any) -> Row:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def check_agreement(a: Any, b: Any, tolerance: float = 1e-8) -> None:
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y).max())


def compare(
    job: str, ours: Timing, peer: Timing, target: float, per: tuple[int, int] = (1, 1)
) -> Row:
    """A row of a table. ``per`` is the number of sets or draws in one call of each side."""
    own, other = ours.seconds / per[0], peer.seconds / per[1]
    return {
        "job": job,
        "ours_ms": 1e3 * own,
        "peer_ms": 1e3 * other,
        "ratio": other / own,
        "target": target,
        "met": other / own >= target,
        "compile_s": ours.compile_seconds,
        "peer_compile_s": peer.compile_seconds,
    }
