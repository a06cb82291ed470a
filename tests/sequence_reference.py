"""The sequential laws by their definitions, in plain NumPy."""

import functools
import itertools

import numpy as np
from reference import all_masks


def step_law(matrices, weights, given, items, logits):
    """P(x) for the subsets x of `items`. `logits(k)` is the size's weight, or None in a SeqDPP."""
    subsets = [x for k in range(len(items) + 1) for x in itertools.combinations(items, k)]
    sizes, parts, reached = np.array([len(x) for x in subsets]), [], []
    for matrix in matrices:
        border = matrix[list(given)]
        omega = matrix - border.T @ np.linalg.pinv(border[:, list(given)], 1e-10) @ border
        blocks = [omega[np.ix_(x, x)] for x in subsets]
        dets = np.array([np.linalg.det(b) * (np.linalg.eigvalsh(b) > 1e-10).all() for b in blocks])
        totals = np.bincount(sizes, dets)[sizes] if logits else np.full(len(dets), dets.sum())
        parts.append(dets / np.where(totals > 0, totals, 1))
        reached.append(totals > 0)
    mass = np.dot(weights, reached)
    probs = np.dot(weights, parts) / np.where(mass > 0, mass, 1)
    if logits:
        probs = probs * np.array([np.exp(logits(k)) for k in sizes])
    return dict(zip(subsets, probs / (probs.sum() or 1), strict=True))


def stepper(matrices, lengths, target=None, alpha=1.0, shift=0.0, exact=False, **options):
    """The segments' items, and the law of segment t given the last choice and the count."""
    matrices = np.reshape(np.asarray(matrices), (-1, sum(lengths), sum(lengths)))
    weights = options.get("weights", [1.0])
    available = options.get("available", np.ones(sum(lengths)))
    segments = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    own = [tuple(int(i) for i in segment if available[i]) for segment in segments]

    @functools.cache
    def law(t, given, count):
        def logits(k):
            if exact and not 0 <= target - count - k <= sum(map(len, own[t + 1 :])):
                return -np.inf
            left = max(sum(map(bool, own[t:])), 1)
            centre = (target - count) / left + np.broadcast_to(shift, len(lengths))[t]
            return -alpha * (k - centre) ** 2

        return step_law(matrices, weights, given, own[t], None if target is None else logits)

    return segments, law


def chance(mask, segments, law):
    given, count, product = (), 0, 1.0
    for t, segment in enumerate(segments):
        choice = tuple(int(i) for i in segment if mask[i])
        product *= law(t, given, count).get(choice, 0.0)
        if product == 0:
            break
        given, count = choice, count + len(choice)
    return product


def sequence_law(matrices, lengths, *args, **options):
    """P(S) for all_masks."""
    steps = stepper(matrices, lengths, *args, **options)
    return np.array([chance(mask, *steps) for mask in all_masks(sum(lengths))])


def classic(matrices, lengths, *args, **options):
    segments, law = stepper(matrices, lengths, *args, **options)
    mask, given = np.zeros(sum(lengths), int), ()
    for t in range(len(segments)):
        probs = law(t, given, mask.sum())
        given = max(probs, key=probs.get)
        mask[list(given)] = 1
    return mask
