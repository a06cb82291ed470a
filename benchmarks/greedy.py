"""Greedy MAP, against the faster of pyversity and an incremental Cholesky in NumPy."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from pyversity import diversify

from dppdist import KDPP, kernels

from .timing import Row, compare, measure

RIDGE = 1e-6


def numpy_greedy(column: Callable[[Any], np.ndarray], diagonal: np.ndarray, k: int) -> list[Any]:
    """Algorithm 1 of Chen, Zhang and Zhou (2018)."""
    gains, rows, picks = diagonal.copy(), np.empty((k, len(diagonal))), [diagonal.argmax()]
    for t in range(k - 1):
        j = picks[-1]
        rows[t] = row = (column(j) - rows[:t, j] @ rows[:t]) / np.sqrt(gains[j])
        gains -= row * row
        gains[j] = -np.inf
        picks.append(gains.argmax())
    return picks


def numpy_feed(factor: np.ndarray, k: int, window: int) -> list[Any]:
    """Their Algorithm 2: Givens rotations take the oldest pick out of the factorization."""
    gains = np.einsum("nd,nd->n", factor, factor) + RIDGE
    rows, picks = np.zeros((window + 1, len(factor))), [gains.argmax()]
    for t in range(k - 1):
        j, held = picks[-1], min(t, window)
        column = factor @ factor[j]
        column[j] += RIDGE
        rows[held] = (column - rows[:held, j] @ rows[:held]) / np.sqrt(gains[j])
        gains -= rows[held] ** 2
        gains[j] = -np.inf
        if held == window:
            for slot, item in enumerate(picks[-window:]):
                a, b = rows[slot : slot + 2, item] / np.hypot(*rows[slot : slot + 2, item])
                rows[slot : slot + 2] = np.array([[a, b], [-b, a]]) @ rows[slot : slot + 2]
            gains += rows[window] ** 2
        picks.append(gains.argmax())
    return picks


def catalogue(n: int, d: int, topics: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Unit embeddings and scores: isotropic and uniform, or around topics and normal."""
    rng = np.random.default_rng(n + d)
    embeddings, scores = rng.normal(size=(n, d)), rng.uniform(size=n)
    if topics:
        embeddings += rng.normal(size=(topics, d))[rng.integers(topics, size=n)]
        scores = rng.normal(size=n)
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True), scores


def qualities(scores: Any, diversity: float) -> Any:
    """Those that pyversity uses."""
    standard = (scores - scores.mean()) / scores.std()
    return standard.__array_namespace__().exp((1 - diversity) * standard)


def check_picks(ours: Any, peer: list[Any], num_items: int) -> None:
    expected = np.isin(np.arange(num_items), peer) if len(ours) == num_items else peer
    np.testing.assert_array_equal(ours, expected)


def on_embeddings(
    n: int, d: int, k: int, topics: int = 0, diversity: float = 0.5, target: float = 2.0
) -> Iterator[Row]:
    embeddings, scores = catalogue(n, d, topics)
    single, q = embeddings.astype(np.float32), qualities(scores, diversity)

    def law(embeddings: Any, scores: Any) -> KDPP:
        return KDPP(kernels.LowRank(embeddings).with_quality(qualities(scores, diversity)), k)

    built, arrays = law(embeddings, scores), jax.device_put((embeddings, scores))
    jitted = jax.jit(lambda *arrays: law(*arrays).indexed().greedy_map())
    ours = {
        "warm": built.greedy_map,
        "jitted": lambda: jitted(*arrays),
        "with construction": lambda: law(embeddings, scores).indexed().greedy_map(),
    }
    *timings, by_numpy, by_pyversity = measure(
        *ours.values(),
        lambda: np.array(numpy_greedy(lambda j: embeddings @ (q[j] * embeddings[j]) * q, q**2, k)),
        lambda: diversify(single, scores, k, strategy="dpp", diversity=diversity).indices,
        rounds=3,
    )
    peer = min(by_numpy, by_pyversity, key=lambda timing: timing.seconds)
    name = f"N = {n:,}, d = {d}, k = {k}" + ", topics" * bool(topics)
    for way, own in zip(ours, timings, strict=True):
        check_picks(own.result, by_numpy.result, n)
        row = compare(f"{name}{', equal scores' * (diversity == 1)}: {way}", own, peer, target)
        # pyversity works in single precision, so near ties can part its picks from the exact ones.
        same = bool((by_pyversity.result == by_numpy.result).all())
        yield {**row, "peer": "NumPy" if peer is by_numpy else "pyversity", "peers_agree": same}


def on_matrix(n: int, k: int) -> Row:
    embeddings, scores = catalogue(n, 256, topics=30)
    factor = embeddings * qualities(scores, 0.5)[:, None]
    matrix = factor @ factor.T
    diagonal = matrix.diagonal().copy()
    own, peer = measure(
        KDPP(matrix, k).greedy_map,
        lambda: np.array(numpy_greedy(matrix.__getitem__, diagonal, k)),
        rounds=3,
    )
    check_picks(own.result, peer.result, n)
    return compare(f"matrix, N = {n:,}, k = {k}: warm", own, peer, 2.0)


def feed(n: int, d: int, k: int, window: int) -> Row:
    embeddings, scores = catalogue(n, d, topics=30)
    factor = embeddings * qualities(scores, 0.5)[:, None]
    ranked = KDPP(kernels.LowRank(factor, RIDGE), k).indexed()
    own, peer = measure(
        lambda: ranked.greedy_map(window=window),
        lambda: np.array(numpy_feed(factor, k, window)),
        rounds=3,
    )
    check_picks(own.result, peer.result, n)
    return compare(f"feed, N = {n:,}, d = {d}, k = {k}, window = {window}: warm", own, peer, 2.0)


def for_users(users: int, n: int, d: int, k: int) -> Row:
    embeddings, _ = catalogue(n, d)
    scores = np.random.default_rng(0).uniform(size=(users, n))
    q = np.array([qualities(own, 0.5) for own in scores])

    def rank(embeddings: Any, q: Any) -> Any:
        return KDPP(kernels.LowRank(embeddings).with_quality(q), k).indexed().greedy_map()

    def by_numpy(q: np.ndarray) -> list[Any]:
        return numpy_greedy(lambda j: embeddings @ (q[j] * embeddings[j]) * q, q**2, k)

    jitted, arrays = jax.jit(jax.vmap(rank, (None, 0))), jax.device_put((embeddings, q))
    own, peer = measure(lambda: jitted(*arrays), lambda: np.array([*map(by_numpy, q)]), rounds=3)
    np.testing.assert_array_equal(own.result, peer.result)
    job = f"{users} users, N = {n:,}, d = {d}, k = {k}: jitted, each"
    return compare(job, own, peer, 2.0, per=(users, users))


def run() -> Iterator[Row]:
    yield from on_embeddings(1000, 50, 20)
    yield from on_embeddings(100_000, 128, 50, target=3.0)
    yield from on_embeddings(300, 384, 10, topics=10)
    yield from on_embeddings(3000, 768, 30, topics=30)
    yield from on_embeddings(30_000, 96, 40, topics=100)
    yield from on_embeddings(1000, 50, 20, diversity=1.0)
    yield from on_embeddings(100_000, 128, 50, diversity=1.0)
    yield for_users(64, 1000, 50, 20)
    yield on_matrix(1000, 20)
    yield on_matrix(4000, 100)
    yield feed(5000, 64, 500, 10)


def headline(rows: list[Row]) -> dict[str, float]:
    return {"greedy_small_ratio": rows[0]["ratio"], "greedy_large_ratio": rows[3]["ratio"]}
