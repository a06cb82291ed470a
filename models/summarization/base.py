"""What all the summarizers share: `fit`, `summarize`, `save` and `load`."""

import dataclasses
import math
import numbers
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from ..fitting import as_count
from ..saving import load_model, save_model
from ..training import Check, Params, train
from .consensus import consensus
from .data import Example, Shots, Video, as_shots, in_order, scales_of, with_queries
from .losses import margin_loss

_MARGIN_RATE = 0.1  # of the learning rate: the margin refines a fit by maximum likelihood
_MAX_SEGMENT = 64
_DRAWS = 64
_KINDS: dict[str, type["Summarizer"]] = {}


@dataclass
class _Trained:
    params: Params = field(default_factory=dict)
    scales: Params = field(default_factory=dict)
    history: list[Check] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of the features, if they came in frames


@dataclass(frozen=True)
class _Objective:
    """A model's loss, equal for equal settings, so that fits share their compilation."""

    model: "Summarizer"

    def __call__(self, params: Params, example: Example, key: Array) -> Array:
        return self.model._loss(params, example, key)


class _Examples(Sequence[Example]):
    """Every summary of every video, padded only when it is needed."""

    def __init__(self, videos: list[Video], scales: Params, segment: int, total: int) -> None:
        self.pairs = [(video, summary) for video in videos for summary in video.summaries]
        self.scales, self.segment, self.share = scales, segment, 1 / total

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: Any) -> Any:
        video, summary = self.pairs[index]
        shots = as_shots(video, self.scales, self.segment, len(summary))
        return Example(shots, np.bincount(summary, minlength=len(shots.real)) > 0, self.share)


@partial(jax.jit, static_argnums=0)
def _forward(model: "Summarizer", params: Params, shots: Shots) -> Any:
    return model._forward(params, shots)


def _labelled(videos: Any, name: str) -> list[Video]:
    videos = list(videos) if isinstance(videos, Iterable) else [videos]
    for index, video in enumerate(videos):
        if not isinstance(video, Video) or not video.summaries:
            raise ValueError(
                f"{name}[{index}] must be a Video with at least one summary: "
                "Video(features, summaries=[[3, 17, 40]])."
            )
    return videos


def _split(videos: list[Video], seed: int) -> tuple[list[Video], list[Video]]:
    """Hold out a fifth. Queries on the same shots stay together, if there are enough videos."""
    names = [hash(video.features.tobytes()) for video in videos]
    if len(set(names)) < 5:
        names = list(range(len(videos)))
    distinct = list(dict.fromkeys(names))
    count = max(len(distinct) // 5, min(len(distinct) - 1, 1))
    held = {
        distinct[index] for index in np.random.default_rng(seed).permutation(len(distinct))[:count]
    }
    pairs = list(zip(videos, names, strict=True))
    return [v for v, name in pairs if name not in held], [v for v, name in pairs if name in held]


def _aligned(videos: list[Video], start: _Trained | None) -> tuple[list[Video], list[str]]:
    """The videos with their features in one order, and the names of those features."""
    names = next((video._names for video in videos if video._names), [])
    width = videos[0].features.shape[1]
    if start is not None:
        names, width = start.names or names, len(start.scales["feature_factor"])
    return [in_order(video, names, width) for video in videos], names


def require_choice(value: Any, name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, but is {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Summarizer:
    """Learns from people's summaries. Its fields are its settings.

    A new model is a frozen dataclass that writes `_init`, `_forward` and `_law`. One that is not a
    sequential distribution writes `_loss` and `_select` in place of `_law`.

    :param segment: the number of shots in a segment.
    :param loss: "likelihood", or "margin", which refines that fit by the large-margin loss.
    """

    segment: int = 10
    loss: str = "likelihood"
    _trained: _Trained = field(default_factory=_Trained, init=False, repr=False, compare=False)

    _losses: ClassVar[tuple[str, ...]] = ("likelihood", "margin")

    def __init_subclass__(cls) -> None:
        _KINDS[cls.__name__] = cls

    def __post_init__(self) -> None:
        require_choice(self.loss, "loss", self._losses)
        for setting in dataclasses.fields(self):
            if setting.type is int:
                count = as_count(getattr(self, setting.name), setting.name, 1)
                object.__setattr__(self, setting.name, count)
        if self.segment > _MAX_SEGMENT:
            raise ValueError(f"segment must be at most {_MAX_SEGMENT}, but is {self.segment}.")

    def _init(self, rng: np.random.Generator, shots: Shots) -> Params:
        """The first parameters: a flat dict of NumPy arrays."""
        raise NotImplementedError

    def _forward(self, params: Params, shots: Shots) -> Any:
        """The arrays that `_law` needs. This is compiled, and `_law` is not when decoding."""
        raise NotImplementedError

    def _law(self, outputs: Any, real: Any, size: Any) -> Any:
        """The distribution of summaries of about ``size`` shots."""
        raise NotImplementedError

    def _loss(self, params: Params, example: Example, key: Array) -> Array:
        shots, chosen, _ = example
        law = self._law(self._forward(params, shots), shots.real, chosen.sum())
        if self.loss == "margin":
            return margin_loss(law, chosen, self.segment)
        return -law.log_prob(chosen)

    def _select(self, params: Params, shots: Shots, length: int) -> Any:
        """The mode among the summaries of ``length`` real shots, as a mask."""
        return self._law(self._outputs(params, shots), shots.real, length).decode(length)

    def _consensus(self, params: Params, shots: Shots, length: int) -> np.ndarray:
        law = self._law(self._outputs(params, shots), shots.real, length)
        draws = np.asarray(law.sample(jax.random.key(0), (_DRAWS,)))
        return consensus(draws[:, shots.real] > 0, shots.features[shots.real], length)

    def _outputs(self, params: Params, shots: Shots) -> Any:
        return _forward(dataclasses.replace(self), params, shots)

    def _fitted(self) -> _Trained:
        if not self._trained.params:
            raise ValueError(f"This {type(self).__name__} is not trained. Call fit or load first.")
        return self._trained

    def _read(self, video: Video | ArrayLike, length: int) -> tuple[Params, Shots, int]:
        """The parameters, the padded video and the checked length."""
        trained, length = self._fitted(), as_count(length, "length", 0)
        video = video if isinstance(video, Video) else Video(video)
        [video], _ = _aligned([video], trained)
        if video._focus.any() and not trained.scales["query_share"]:
            raise ValueError(
                "The video has a query, but no training video had one, so the model cannot follow "
                "it. Leave it out, or train on summaries that answer queries."
            )
        if length > len(video):
            raise ValueError(f"length is {length}, but the video has only {len(video)} shots.")
        return trained.params, as_shots(video, trained.scales, self.segment, length), length

    @property
    def history(self) -> list[Check]:
        """The training and validation loss at each check of the last stage of training."""
        return list(self._fitted().history)

    def _earlier_fit(self, start: "Summarizer") -> _Trained:
        if type(start) is not type(self) or dataclasses.replace(start, loss=self.loss) != self:
            raise ValueError(f"start must have the settings of {self}, but for its loss.")
        return start._fitted()

    def _starting_point(self, videos: list[Video], earlier: _Trained | None, seed: int) -> _Trained:
        if earlier is not None:
            return _Trained(earlier.params, with_queries(earlier.scales, videos))
        scales = scales_of(videos)
        shots = as_shots(videos[0], scales, self.segment)
        return _Trained(self._init(np.random.default_rng(seed), shots), scales)

    def fit(
        self,
        videos: Iterable[Video],
        validation: Iterable[Video] | None = None,
        *,
        steps: int = 1000,
        learning_rate: float = 0.01,
        patience: int = 4,
        start: "Summarizer | None" = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Self:
        """Train on the videos' summaries, one summary in each step, and return this summarizer.

        :param validation: the videos that decide when to stop. By default, a fifth of ``videos``
            is held out. With an empty list, or only one video, all the ``steps`` are taken.
        :param patience: stop after this many checks, 50 steps apart, without a gain.
        :param start: a trained summarizer to go on from, which is left as it is.
        """
        videos, seed = _labelled(videos, "videos"), as_count(seed, "seed", 0)
        if not videos:
            raise ValueError("videos is empty. Pass at least one Video with a summary.")
        if not (isinstance(learning_rate, numbers.Real) and 0 < learning_rate < math.inf):
            raise ValueError(f"learning_rate must be a number above 0, but is {learning_rate!r}.")
        steps, patience = as_count(steps, "steps", 1), as_count(patience, "patience", 1)
        earlier = None if start is None else self._earlier_fit(start)
        held = [] if validation is None else _labelled(validation, "validation")
        both, names = _aligned(videos + held, earlier)
        count = len(videos)
        videos, held = _split(both, seed) if validation is None else (both[:count], both[count:])

        first = self._starting_point(videos, earlier, seed)
        total = sum(len(video.summaries) for video in videos)
        sets = [_Examples(part, first.scales, self.segment, total) for part in (videos, held)]
        params = first.params
        for loss in dict.fromkeys(["likelihood", self.loss] if start is None else [self.loss]):
            params, history = train(
                _Objective(dataclasses.replace(self, loss=loss)),
                params,
                *sets,
                steps=steps,
                learning_rate=learning_rate * (_MARGIN_RATE if loss == "margin" else 1),
                patience=patience,
                seed=seed,
                progress=progress,
            )
        object.__setattr__(self, "_trained", _Trained(params, first.scales, history, names))
        return self

    def summarize(
        self, video: Video | ArrayLike, length: int, *, decoder: str | None = None
    ) -> np.ndarray:
        """The numbers of ``length`` shots, in order. Plain features are a video without a query.

        :param decoder: "consensus" for the summary that best matches the model's draws, or "mode"
            for the most probable one. The default is the first, if the model has it and was not
            trained by the large-margin loss, which trains only the mode.
        """
        drawable = type(self)._law is not Summarizer._law
        decoders = ("consensus", "mode") if drawable else ("mode",)
        if decoder is None:
            decoder = "mode" if self.loss == "margin" else decoders[0]
        require_choice(decoder, "decoder", decoders)
        params, shots, length = self._read(video, length)
        if length in (0, shots.real.sum()):
            return np.arange(length)
        select = self._select if decoder == "mode" else self._consensus
        return np.flatnonzero(select(params, shots, length))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, without pickle. If that fails, an earlier file stays whole."""
        trained = self._fitted()
        settings = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}
        arrays = {f"params/{name}": value for name, value in trained.params.items()}
        arrays |= {f"scales/{name}": value for name, value in trained.scales.items()}
        header = {"kind": type(self).__name__, "settings": settings, "history": trained.history}
        save_model(path, header | {"names": trained.names}, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. ``Summarizer.load`` reads a summarizer of any class."""
        header, arrays = load_model(path)
        kind = _KINDS.get(header.get("kind", ""))
        if kind is None or not issubclass(kind, cls):
            raise ValueError(
                f"{path} holds a {header.get('kind', 'model')}, which {cls.__name__} cannot load. "
                "Import its class, or upgrade dppdist, and use that class's load."
            )
        model = kind(**header["settings"])
        model._trained.history = [Check(*check) for check in header["history"]]
        model._trained.names = header.get("names", [])
        for name, array in arrays.items():
            group, name = name.split("/", 1)
            getattr(model._trained, group)[name] = array
        return model
