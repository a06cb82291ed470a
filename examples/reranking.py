"""Diverse re-ranking: a page of results that are relevant, and not all about the same thing.

Run it with ``python -m dppdist.examples.reranking``. The articles are simulated, so that their
topics are known.
"""

import itertools

import numpy as np
from numpy.typing import ArrayLike

from dppdist import KDPP, kernels

ARTICLES, DIMENSIONS, TOPICS = 5000, 64, 40
PAGE, FEED, WINDOW = 10, 500, 5


def search_results() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Unit embeddings, their topics, and their cosines with a query near a few of the topics."""
    rng = np.random.default_rng(0)
    centres, topics = rng.normal(size=(TOPICS, DIMENSIONS)), rng.integers(TOPICS, size=ARTICLES)
    embeddings = centres[topics] + 0.4 * rng.normal(size=(ARTICLES, DIMENSIONS))
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    query = 0.85 ** np.arange(TOPICS) @ centres
    return embeddings, topics, embeddings @ query / np.linalg.norm(query)


def main() -> None:
    embeddings, topics, scores = search_results()

    def kernel(weight: float) -> kernels.Kernel:
        """log det L_S is ``weight`` times the total score, plus the log-volume of the set."""
        return kernels.LowRank(embeddings).with_quality(np.exp(weight * scores / 2))

    def show(name: str, ranking: ArrayLike) -> None:
        items = np.asarray(ranking)
        repeats = np.mean([a == b for a, b in itertools.pairwise(topics[items])])
        print(
            f"{name:<26}{scores[items].mean():>11.3f}{len(set(topics[items])):>8}{repeats:>20.0%}"
        )

    print(f"{'':<26}{'mean score':>11}{'topics':>8}{'same as the last':>20}")
    by_score = np.argsort(-scores)
    show(f"top {PAGE} by score", by_score[:PAGE])
    for weight in (30, 10, 3):
        show(f"k-DPP, weight {weight}", KDPP(kernel(weight), PAGE).indexed().greedy_map())

    # 64 dimensions hold at most 64 independent articles. The ridge makes every size possible, and
    # in a window only the latest picks repel the next.
    feed = KDPP(kernel(3).with_ridge(1e-6), FEED).indexed().greedy_map(window=WINDOW)
    show(f"top {FEED} by score", by_score[:FEED])
    show(f"feed of {FEED}, window {WINDOW}", feed)


if __name__ == "__main__":
    main()
