"""Query-focused summaries of the UTE videos, leaving one video out.

The annotations (Sharghi, Laurel and Gong 2017) state no licence, so they are not shipped.
DPPDIST_DATA names a folder that holds ute_qfvs/tags.npz, with `concepts` and `P01_tags` to
`P04_tags`, and ute_qfvs/summaries.json, a list of {video, query, oracle, users}.

The features are the tags from which the metric is computed, so the scores cannot be set against
published ones. The filter curves are written to summarization_curves.png.
"""

import dataclasses
import itertools
import json
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from dppdist.models import summarization as s
from dppdist.models.summarization.evaluation import WIDTHS

from .data import data_file
from .timing import Row, measure

MAX_STEPS, PATIENCE = 600, 3
MISSED, FALSE = 0.2, 0.02  # a detector's chance to miss a concept, and to see an absent one
HEADLINE = "SeqGDPP, chosen in each fold"
RATES = 0.01, 0.003
BOTH = "mode", "consensus"


class Task(NamedTuple):
    """One query on one video."""

    fold: int
    tags: np.ndarray  # the true ones, for the metric
    video: s.Video
    length: int  # that of the data set's oracle summary


class System(NamedTuple):
    model: s.Summarizer
    decoders: tuple[str, ...]
    margin: bool = False  # whether it also has a large-margin variant
    noisy: bool = False


SYSTEMS = {
    "SeqGDPP": System(s.SeqGDPPSummarizer(), BOTH, margin=True),
    "SeqGDPP, noisy tags": System(s.SeqGDPPSummarizer(), ("consensus",), noisy=True),
    "SeqDPP": System(s.SeqDPPSummarizer(), BOTH, margin=True),
    "MemNet": System(s.MemNetSummarizer(), BOTH, margin=True),
    "SH-DPP": System(s.SHDPPSummarizer(), ("mode",)),
    "LSTM-DPP": System(s.LSTMDPPSummarizer(), ("mode",)),
    "Bayesian SeqGDPP": System(s.BayesianSummarizer(), ("consensus",)),
}


def load(noisy: bool = False) -> list[Task]:
    stored = dict(np.load(data_file("ute_qfvs/tags.npz", __doc__)))
    records = json.loads(data_file("ute_qfvs/summaries.json", __doc__).read_text())
    rng, tasks = np.random.default_rng(0), []
    for fold, name in enumerate(sorted({record["video"] for record in records})):
        tags = stored[f"{name}_tags"] > 0
        seen = tags ^ (rng.random(tags.shape) < np.where(tags, MISSED, FALSE)) if noisy else tags
        for record in records:
            if record["video"] == name:
                query = np.isin(stored["concepts"], record["query"])
                video = s.Video(seen, query, record["users"])
                tasks.append(Task(fold, tags, video, len(record["oracle"])))
    return tasks


def _row(name: str, tasks: list[Task], pairs: Iterable[Iterable[tuple[Any, Any]]]) -> Row:
    """Mean scores in percent. ``pairs`` lists each task's (system, reference) summaries."""
    scores, windows, gaussians = [], [], []
    for task, own in zip(tasks, pairs, strict=True):
        calls = [(*pair, task.tags) for pair in own]
        scores.append(np.mean([s.score(*call) for call in calls], axis=0))
        windows.append(np.mean([s.filter_curve(*call) for call in calls], axis=0))
        gaussians.append(np.mean([s.filter_curve(*call, gaussian=True) for call in calls], axis=0))
    folds = np.array([task.fold for task in tasks])
    areas, f1s = 100 * s.auc(windows), 100 * np.array(scores)[:, 2]
    row: Row = {"system": name, "decoder": ""}
    row |= dict(zip(("precision", "recall", "f1"), 100 * np.mean(scores, axis=0), strict=True))
    row |= {"auc": areas.mean(), "gaussian_auc": 100 * s.auc(gaussians).mean()}
    for key, values in ("auc", areas), ("f1", f1s):
        row[f"{key}_by_video"] = " ".join(f"{values[folds == f].mean():.1f}" for f in set(folds))
    return row | {"curves": 100 * np.mean([windows, gaussians], axis=1)}


def _against_users(name: str, tasks: list[Task], summaries: list[np.ndarray]) -> Row:
    both = zip(tasks, summaries, strict=True)
    return _row(name, tasks, ([(own, user) for user in t.video.summaries] for t, own in both))


def references(tasks: list[Task]) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    random = [rng.choice(len(task.video), task.length, replace=False) for task in tasks]
    even = [np.linspace(0, len(task.video) - 1, task.length).astype(int) for task in tasks]
    yield _against_users("random", tasks, random)
    yield _against_users("evenly spaced", tasks, even)
    pairs = (itertools.permutations(task.video.summaries, 2) for task in tasks)
    yield _row("user against user", tasks, pairs)


def _inner(tasks: list[Task], fold: int) -> tuple[list[Task], list[Task]]:
    """The fold's training tasks, as those to fit and those of one video to validate on."""
    held = (fold + 1) % (tasks[-1].fold + 1)
    return [t for t in tasks if t.fold not in (fold, held)], [t for t in tasks if t.fold == held]


def _best(trial: s.Summarizer) -> Any:
    return min(trial.history, key=lambda check: check.validation)


def _fit(
    model: s.Summarizer, tasks: list[Task], fold: int, starts: Any, rates: Any = RATES[:1]
) -> list[s.Summarizer]:
    """Find the rate and the steps on one training video, then train on all three with them."""
    rest, validation = ([task.video for task in part] for part in _inner(tasks, fold))
    options: Row = {"steps": MAX_STEPS, "patience": PATIENCE, "start": starts[0], "progress": False}
    trials = {
        rate: dataclasses.replace(model).fit(rest, validation, learning_rate=rate, **options)
        for rate in rates
    }
    rate = min(trials, key=lambda rate: _best(trials[rate]).validation)
    options |= {"steps": _best(trials[rate]).step, "start": starts[1], "learning_rate": rate}
    return [trials[rate], dataclasses.replace(model).fit(rest + validation, [], **options)]


def _speed(model: s.Summarizer, task: Task) -> float:
    """The warm time from 3,600 rows of features to 60 shots, with nothing kept between calls."""
    features = np.resize(task.video.features, (3600, task.tags.shape[1]))
    return measure(lambda: model.summarize(s.Video(features, task.video.query), 60))[0].seconds


def evaluate(name: str, tasks: list[Task]) -> Iterator[Row]:
    """A system's rows, and those of its large-margin variant, which starts from its fit."""
    system, folds = SYSTEMS[name], range(tasks[-1].fold + 1)
    fits: list[Any] = [(None, None) for _ in folds]
    for loss in ("likelihood", "margin")[: 1 + system.margin]:
        label, start = name if loss == "likelihood" else f"LM-{name}", time.process_time()
        model = dataclasses.replace(system.model, loss=loss)
        fits = [_fit(model, tasks, fold, fits[fold]) for fold in folds]
        training = {
            "steps": " ".join(str(final.history[-1].step) for _, final in fits),
            "training_cpu_s": time.process_time() - start,
        }
        # The large-margin loss trains the mode, so that is what it is judged by.
        for decoder in system.decoders if loss == "likelihood" else ("mode",):
            start = time.process_time()
            found = [fits[t.fold][1].summarize(t.video, t.length, decoder=decoder) for t in tasks]
            cost = {"decoder": decoder, "decoding_cpu_s": time.process_time() - start}
            yield _against_users(label, tasks, found) | training | cost


def _better_decoder(trial: s.Summarizer, validation: list[Task]) -> str:
    def merit(decoder: str) -> float:
        found = [trial.summarize(t.video, t.length, decoder=decoder) for t in validation]
        row = _against_users("", validation, found)
        return row["auc"] + row["f1"]

    return max(BOTH, key=merit)


def chosen_in_each_fold(tasks: list[Task]) -> Row:
    """The SeqGDPP whose rate, steps and decoder are chosen without the fold's test video."""
    found, decoders = [], []
    for fold in range(tasks[-1].fold + 1):
        trial, final = _fit(s.SeqGDPPSummarizer(), tasks, fold, (None, None), RATES)
        decoders.append(_better_decoder(trial, _inner(tasks, fold)[1][::6]))
        own = [task for task in tasks if task.fold == fold]
        found += [final.summarize(t.video, t.length, decoder=decoders[-1]) for t in own]
    return _against_users(HEADLINE, tasks, found) | {
        "decoder": " ".join(dict.fromkeys(decoders)),
        "seconds_for_3600_shots": _speed(final, tasks[0]),
    }


def plot_curves(rows: list[Row], path: str) -> None:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    names = list(dict.fromkeys(row["system"] for row in rows if row["decoder"]))
    greys = iter(("0.75", "0.5", "0"))
    for row in rows:
        name, decoder = row["system"], row["decoder"]
        style = {
            "color": f"C{names.index(name)}" if decoder else next(greys),
            "linestyle": {"": ":", "mode": "--", "consensus": "-"}[decoder],
            "label": f"{name} ({decoder})" if decoder else name,
        }
        for axes, curve in zip(panels, row["curves"], strict=True):
            axes.plot(WIDTHS, curve, **style)
    for axes, title in zip(panels, ("window filter", "Gaussian filter"), strict=True):
        axes.set(title=title, xlabel="width in seconds", xlim=(0, WIDTHS[-1]))
    panels[0].set(ylabel="F1 in percent", ylim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", fontsize=8)
    figure.savefig(path, dpi=80)


def run() -> Iterator[Row]:
    tasks = load()
    rows = list(references(tasks))
    for name, system in SYSTEMS.items():
        rows += evaluate(name, load(noisy=True) if system.noisy else tasks)
    plot_curves(rows, "summarization_curves.png")
    for row in [*rows, chosen_in_each_fold(tasks)]:
        yield {key: value for key, value in row.items() if key != "curves"}


def headline(rows: list[Row]) -> dict[str, float]:
    """The scores of a row that is named beforehand, and not picked by its score."""
    row = next(row for row in rows if row["system"] == HEADLINE)
    return {key: row[key] for key in ("auc", "f1", "seconds_for_3600_shots")}
