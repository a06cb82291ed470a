"""A video or a document, as a user gives it and as a model reads it."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .cues import cues


def _as_numbers(value: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
        if array.dtype.kind in "cmM":
            raise TypeError(f"their type is {array.dtype}")
        array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from error
    if not np.isfinite(array).all():
        place = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ValueError(f"{name} has NaN or infinity at {place}. Fill it in, or drop it.")
    array.flags.writeable = False
    return array


def _as_summary(value: Any, count: int) -> np.ndarray:
    value = sorted(value) if isinstance(value, set | frozenset) else value
    shots = _as_numbers(value, "A summary")
    if shots.ndim != 1:
        raise ValueError(
            "summaries must be a list with one list of shot numbers for each person. For one "
            "person, pass [summary]."
        )
    if np.asarray(value).dtype == bool and len(shots) == count:
        return np.flatnonzero(shots)
    bad = (shots < 0) | (shots >= count) | (shots != np.floor(shots))
    if bad.any():
        raise ValueError(
            f"A summary has the shot {shots[bad][0]:g}, but shots are numbered 0 to {count - 1}."
        )
    if len(np.unique(shots)) < len(shots):
        raise ValueError(
            "A summary lists a shot twice. If it is a mask of 0 and 1, pass np.flatnonzero(mask)."
        )
    return np.sort(shots).astype(int)


class Video:
    """Shots in order, or a document's sentences, with an optional query and people's summaries.

    :param features: (N, D), one row for each shot.
    :param query: (D,), in the space of the features: 1 on the concepts asked for, or an embedding.
    :param summaries: for each person, the numbers of the shots chosen, or a boolean mask.

    >>> video = Video([[1, 0], [1, 1], [0, 1]], query=[0, 1], summaries=[[2, 0], [1]])
    >>> len(video), video.summaries[0].tolist()
    (3, [0, 2])
    """

    def __init__(
        self,
        features: ArrayLike,
        query: ArrayLike | None = None,
        summaries: Iterable[ArrayLike] | None = None,
    ) -> None:
        self.features = _as_numbers(features, "features")
        if self.features.ndim != 2 or not self.features.size:
            raise ValueError(
                f"features must have the shape (shots, dimensions), with at least one of each, but "
                f"has {self.features.shape}."
            )
        self.query = None if query is None else _as_numbers(query, "query")
        if self.query is not None and self.query.shape != self.features.shape[1:]:
            raise ValueError(
                f"query must have the shape of one shot's features, {self.features.shape[1:]}, but "
                f"has {self.query.shape}."
            )
        people = () if summaries is None else summaries
        self.summaries = tuple(_as_summary(summary, len(self)) for summary in people)

    def __len__(self) -> int:
        return len(self.features)

    def __repr__(self) -> str:
        query = "no" if self.query is None else "a"
        return f"<Video of {len(self)} shots, {query} query, {len(self.summaries)} summaries>"

    @cached_property
    def _focus(self) -> np.ndarray:
        query = np.zeros(self.features.shape[1]) if self.query is None else self.query
        return query / (np.abs(query).max() or 1.0)

    @cached_property
    def _cues(self) -> np.ndarray:
        return cues(self.features, self._focus)


class Shots(NamedTuple):
    """A video, scaled as in training, and padded with zeros to P shots."""

    features: Any  # (P, D), with a mean squared norm of 1 in training
    query: Any  # (D,), with a largest entry of 1 in size, or zero
    cues: Any  # (P, C), standardized
    real: Any  # (P,), false for the padding
    size: Any = 1  # the length of the summary that is asked for


class Example(NamedTuple):
    """One person's summary of one video."""

    shots: Shots
    chosen: Any  # (P,), boolean
    share: Any  # 1 / the number of training examples, which weighs a prior


def padded_length(count: int, segment: int) -> int:
    """One of a few lengths, so that videos share compilations: 6, 24, 96, 384, 768... segments."""
    length = 6 * segment
    while length < count:
        length *= 4 if length < 384 * segment else 2
    return length


def scales_of(videos: list[Video]) -> dict[str, np.ndarray]:
    """What a model must remember of its training videos, to read new ones."""
    mean = np.mean([video._cues.mean(0, dtype=float) for video in videos], axis=0)
    spread = np.sqrt(np.mean([np.square(video._cues - mean).mean(0) for video in videos], axis=0))
    norm = np.sqrt(np.mean([np.square(video.features).sum(1).mean() for video in videos]))
    return {
        "query_share": np.array(np.mean([video._focus.any() for video in videos])),
        "cue_mean": mean,
        # A cue that never varied has learned no weight, so it must not count later.
        "cue_factor": 1 / np.where(spread > 1e-6, np.maximum(spread, 0.01), np.inf),
        "feature_factor": np.full(videos[0].features.shape[1], 1 / (norm or 1.0)),
    }


def as_shots(video: Video, scales: dict[str, np.ndarray], segment: int, size: int = 1) -> Shots:
    length = padded_length(len(video), segment)
    padding = (0, length - len(video)), (0, 0)
    standard = (video._cues - scales["cue_mean"]) * scales["cue_factor"]
    return Shots(
        np.pad(video.features * scales["feature_factor"], padding),
        video._focus,
        np.pad(standard.clip(-6, 6), padding),
        np.arange(length) < len(video),
        size,
    )
