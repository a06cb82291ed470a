"""The oracle summary of a UTE video, against one matching for every candidate and person."""

import json
import time
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from dppdist.models.summarization import oracle

from .data import data_file
from .timing import Row, measure

TARGET = 20.0


def naive_oracle(
    people: Sequence[Sequence[int]], tags: np.ndarray, window: float = np.inf
) -> list[int]:
    """The definition, except that the pairs' weights are computed only once."""
    shots, tags = np.arange(len(tags)), tags.astype(bool)
    tables = [
        (1 - cdist(tags, tags[person], "jaccard"))
        * tags.any(1, keepdims=True)
        * (5 * np.abs(shots[:, None] - person) <= window)
        for person in map(np.array, people)
    ]

    def total(summary: list[int]) -> float:
        blocks = [table[summary] for table in tables]
        return sum(2 * w[linear_sum_assignment(-w)].sum() / sum(w.shape) for w in blocks)

    chosen = sorted(set.intersection(*map(set, people)))
    while rest := sorted(set(range(len(tags))) - set(chosen)):
        totals = {shot: total([*chosen, shot]) for shot in rest}
        top = max(totals.values())
        if top <= total(chosen) + 1e-10:
            break
        tied = [shot for shot in rest if totals[shot] >= top - 1e-10]
        chosen.append(max(tied, key=lambda shot: sum(shot in person for person in people)))
    return sorted(chosen)


def against_naive(video: str, people: list[list[int]], tags: np.ndarray, window: float) -> Row:
    (ours,) = measure(lambda: oracle(people, tags, window=window), rounds=3)
    start = time.perf_counter()
    expected = naive_oracle(people, tags, window)
    seconds = time.perf_counter() - start
    np.testing.assert_array_equal(ours.result, expected)
    return {
        "job": f"{video}, {len(tags):,} shots, window {window:g} s, length {len(expected)}",
        "ours_ms": 1e3 * ours.seconds,
        "peer_ms": 1e3 * seconds,
        "ratio": seconds / ours.seconds,
        "target": TARGET,
        "met": seconds / ours.seconds >= TARGET,
    }


def run() -> Iterator[Row]:
    queries = json.loads(data_file("ute_qfvs/summaries.json").read_text(encoding="utf-8"))
    with np.load(data_file("ute_qfvs/tags.npz")) as tags:
        for video, window in (("P03", np.inf), ("P04", np.inf), ("P04", 30)):
            first = next(query for query in queries if query["video"] == video)
            yield against_naive(video, first["users"], tags[f"{video}_tags"], window)


def headline(rows: list[Row]) -> dict[str, float]:
    return {"ratio": min(row["ratio"] for row in rows)}
