"""Time and peak memory of log_prob and its gradient on large structured kernels.

Each row runs in a process of its own, and the memory is that whole process's.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from dppdist import DPP, GDPP, KDPP, kernels

from .timing import Row, in_own_process, measure, peak_mb

LAWS = {
    "DPP": lambda kernel, k: DPP(kernel),
    "KDPP": KDPP,
    "GDPP": lambda kernel, k: GDPP(kernel, dist.Poisson(k)),
}


def _low_rank(n: int, diagonal: float | None = None) -> tuple[Any, Any, np.ndarray]:
    """100 sets of 20, as indices, with the gradient in the whole N x 50 factor."""
    rng = np.random.default_rng(0)
    sets = np.stack([rng.choice(n, 20, replace=False) for _ in range(100)])
    factor = jnp.asarray(rng.standard_normal((n, 50)) / np.sqrt(n))
    return lambda factor: kernels.LowRank(factor, diagonal), factor, sets


def _grid(n: int) -> tuple[Any, Any, np.ndarray]:
    """One pattern of 100 points, as a mask, with the gradient in the lengthscale and scale."""
    axis = np.arange(round(n**0.5))
    mask = np.zeros(n, int)
    mask[np.random.default_rng(0).choice(n, 100, replace=False)] = 1

    def kernel(t: jax.Array) -> kernels.Kernel:
        return t[1] * kernels.Kronecker(kernels.RBF(axis, t[0]), kernels.RBF(axis, t[0]))

    return kernel, jnp.array([3.0, 0.01]), mask


STRUCTURES = {
    "LowRank": _low_rank,
    "LowRank + diagonal": lambda n: _low_rank(n, 10 / n),
    "Kronecker": _grid,
}


def _row(structure: str, law: str, n: int, limit_mb: int | None) -> Row:
    kernel, params, sets = STRUCTURES[structure](n)

    def total(params: jax.Array) -> jax.Array:
        if structure == "Kronecker":
            return LAWS[law](kernel(params), 100).log_prob(sets)
        return LAWS[law](kernel(params), 20).indexed().log_prob(sets).sum()

    call = functools.partial(jax.jit(jax.value_and_grad(total)), params)
    (timing,) = measure(call, rounds=3)
    if not all(np.isfinite(leaf).all() for leaf in timing.result):
        raise AssertionError("The value or the gradient is not finite.")
    memory = peak_mb()
    return {
        "kernel": structure,
        "law": law,
        "N": n,
        "ms": 1e3 * timing.seconds,
        "us_per_item": 1e6 * timing.seconds / n,
        "compile_s": timing.compile_seconds,
        "peak_mb": memory,
        "limit_mb": limit_mb,
        "met": None if limit_mb is None else memory < limit_mb,
    }


def run() -> Iterator[Row]:
    jobs = [
        *(("LowRank", law, n, 3000) for law in ("GDPP", "DPP") for n in (10**4, 10**5, 10**6)),
        *(("LowRank + diagonal", law, n, None) for law in ("KDPP", "DPP") for n in (10**4, 10**5)),
        *(("Kronecker", law, 128**2, 500) for law in LAWS),
    ]
    for job in jobs:
        yield in_own_process(_row, *job)
