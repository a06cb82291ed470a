"""One summary to train on, from the summaries of several people."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from .evaluation import Shots
from .summaries import each_summary

TIE = 1e-10  # totals that differ by less are equal, so that rounding decides nothing

Metric = Callable[[np.ndarray, np.ndarray, np.ndarray], float]
# From the chosen shots and the candidates, the total now and with each candidate added.
Totals = Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray]]


def oracle(
    summaries: Iterable[ArrayLike],
    concepts: ArrayLike,
    *,
    length: int | None = None,
    window: float | None = None,
    gaussian: float | None = None,
    times: ArrayLike | None = None,
    metric: Metric | None = None,
) -> np.ndarray:
    """The sorted shot numbers of a summary that agrees well with all of ``summaries``.

    It starts from the shots that everyone chose, and keeps adding the shot that most raises the
    sum of the F1 scores. Ties go to the shot that more people chose, and then to the earlier one.

    Args:
        summaries: one list of shot numbers, or one mask, for each person.
        concepts, window, gaussian, times: as for `score`.
        length: the exact length. By default the search stops when no shot raises the sum.
        metric: ``metric(system, reference, concepts)``, a number to maximize in place of F1. It
            gets sorted shot numbers, and is called for every candidate at every step.

    >>> concepts = np.eye(5)
    >>> oracle([[0, 1], [0, 1, 3], [0, 4]], concepts)
    array([0, 1])
    """
    video = Shots(concepts, times)
    people = [video.indices(*named) for named in each_summary(summaries)]
    if not people:
        raise ValueError("summaries is empty. Pass one summary for each person.")
    if length is not None and length not in range(video.count + 1):
        raise ValueError(f"length must be a whole number from 0 to {video.count}, not {length!r}.")
    if metric is None:
        totals = _matching_totals(video, people, window, gaussian)
    elif window is None and gaussian is None and times is None:
        totals = _metric_totals(metric, people, video.concepts)
    else:
        raise ValueError("window, gaussian and times belong to F1. Apply them inside your metric.")
    votes = np.bincount(np.concatenate(people), minlength=video.count)
    return _greedy(totals, votes, votes == len(people), length)


def _greedy(
    totals: Totals, votes: np.ndarray, common: np.ndarray, length: int | None
) -> np.ndarray:
    chosen, allowed = common.copy(), np.ones_like(common)
    if length is not None and length < common.sum():
        chosen, allowed = np.zeros_like(common), common
    while chosen.sum() < (len(votes) if length is None else length):
        candidates = np.flatnonzero(allowed & ~chosen)
        now, after = totals(np.flatnonzero(chosen), candidates)
        tie = TIE * np.abs(after).max()
        if length is None and after.max() <= now + tie:
            break
        best = candidates[after >= after.max() - tie]
        chosen[best[votes[best].argmax()]] = True
    return np.flatnonzero(chosen)


def _metric_totals(metric: Metric, people: list[np.ndarray], concepts: np.ndarray) -> Totals:
    def total(shots: np.ndarray) -> float:
        value = sum(float(metric(np.sort(shots), person, concepts)) for person in people)
        if not np.isfinite(value):
            raise ValueError(f"metric must be finite, but gave {value} for the shots {shots}.")
        return value

    def totals(chosen: np.ndarray, candidates: np.ndarray) -> tuple[float, np.ndarray]:
        # Many metrics are undefined on an empty summary, so it loses to any other.
        now = total(chosen) if len(chosen) else -np.inf
        return now, np.array([total(np.append(chosen, shot)) for shot in candidates])

    return totals


def _matching_totals(
    video: Shots, people: list[np.ndarray], window: float | None, gaussian: float | None
) -> Totals:
    """One matching for each person gives the F1 of every candidate.

    A new shot c stays unmatched or takes a reference shot j from the others, so
    W(S + c) = W(S) + max(0, max_j w_cj - price_j).
    """
    shots = np.arange(video.count)
    tables = [video.weights(person, shots, window, gaussian) for person in people if len(person)]

    def totals(chosen: np.ndarray, candidates: np.ndarray) -> tuple[float, np.ndarray]:
        now, after = 0.0, np.zeros(video.count)
        for table in tables:
            weight, prices = _weight_and_prices(table[:, chosen].T)
            gains = (table - prices[:, None]).max(0, initial=0)
            now += 2 * weight / (len(chosen) + len(table))
            after += 2 * (weight + gains) / (len(chosen) + 1 + len(table))
        return now, after[candidates]

    return totals


def _weight_and_prices(weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The best matching's weight, and what it would lose without each column.

    The row that loses its column goes without, or takes another at that one's price. This is a
    shortest path, which Bellman-Ford finds in at most one round for each matched row.
    """
    rows, columns = linear_sum_assignment(weights, maximize=True)
    held, offers = weights[rows, columns], weights[rows]
    prices = np.zeros(weights.shape[1])
    prices[columns] = held
    for _ in rows:
        lower = held - (offers - prices).max(1, initial=0)
        if (lower > prices[columns] - 1e-15).all():
            break
        prices[columns] = lower
    return float(held.sum()), prices
