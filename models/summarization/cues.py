"""What sets a shot apart in its video, in numbers that mean the same in every video.

Raw features say what a shot shows, which a few training videos cannot cover. These say whether it
is new, rare, at a change of scene, or near the query.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_REACH = 256  # the shots compared on each side, so that the cost is linear in the video's length
_TINY = 1e-12


def _unit(rows: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(rows, axis=-1, keepdims=True)
    return rows / np.where(norms > _TINY, norms, np.inf)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", a, b)


def _means_around(rows: np.ndarray, span: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the ``span`` rows before each row, and of those after it."""
    sums = np.pad(rows, ((span + 1, span), (0, 0))).cumsum(0)
    means = (sums[span:] - sums[:-span]) / span
    return means[: len(rows)], means[span + 1 :]


def _neighbours(units: np.ndarray) -> list[np.ndarray]:
    """How like each shot are the shots before it, and those after it, over several spans."""
    padded, blocks = np.pad(units, ((_REACH, _REACH), (0, 0))), []
    for start in range(0, len(units), _REACH):
        own = units[start : start + _REACH]
        cosines = own @ padded[start : start + len(own) + 2 * _REACH].T
        band = sliding_window_view(cosines.ravel(), 2 * _REACH + 1)[:: cosines.shape[1] + 1]
        columns = []
        for side in band[:, _REACH - 1 :: -1], band[:, _REACH + 1 :]:
            columns += [side[:, :span].max(1) for span in (1, 4, 16, 64, _REACH)]
            columns.append(np.log1p(np.exp(10 * (side - 1)).sum(1)))
        blocks.append(np.stack(columns))
    return list(np.concatenate(blocks, axis=1))


def _standardized(features: np.ndarray) -> np.ndarray:
    return (features - features.mean(0)) / (features.std(0) + 0.01)


def _of_video(features: np.ndarray) -> list[np.ndarray]:
    units, place = _unit(features), np.arange(len(features))
    unusual = np.abs(_standardized(features))
    columns = [
        np.linalg.norm(features, axis=1),
        units @ _unit(units.mean(0)),
        np.log1p(np.square(unusual).mean(1)),
        np.log1p(unusual.max(1)),
        np.exp(-place / 10),
        np.exp(-place[::-1] / 10),
        *_neighbours(units),
    ]
    for span in 4, 32:
        before, after = map(_unit, _means_around(units, span))
        columns += [_dot(units, before), _dot(units, after), _dot(before, after)]
    return columns


def _of_query(features: np.ndarray, query: np.ndarray) -> list[np.ndarray]:
    """An entry of ``matches`` is one concept of the query in one shot."""
    asked = np.flatnonzero(query) if query.any() else [0]
    matches, rare = features[:, asked] * query[asked], _standardized(features[:, asked])
    rare, relevance = rare * query[asked], matches.sum(1)
    columns = [
        relevance,
        matches.max(1),
        _unit(features) @ _unit(query),
        np.arcsinh(rare.sum(1)),
        np.arcsinh(rare.max(1)),
        np.full(len(features), relevance.mean()),
    ]
    for span in 1, 4, 32:
        for around in _means_around(matches, span):
            columns += [(matches - around).max(1).clip(0), around.sum(1)]
    return columns


def cues(features: np.ndarray, query: np.ndarray) -> np.ndarray:
    """(N, C), for features (N, D) and a query (D,), which may be zero. Their units cancel."""
    features = features / (np.sqrt(np.square(features).sum(1).mean()) or 1.0)
    return np.stack(_of_video(features) + _of_query(features, query), axis=1, dtype=np.float32)
