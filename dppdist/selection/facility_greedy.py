"""Lazy greedy facility location.

A site's gain can only fall as others are added, so an old gain bounds the present one (Minoux,
1978). Only sites whose bound beats the best gain so far are looked at again.
"""

import numpy as np

from .facility_costs import Costs, Test

_FIRST_BATCH = 32


def _sweep(bounds: np.ndarray, queue: np.ndarray, test: Test, floor: float, size: int) -> int:
    """Tighten bounds down the sorted queue, until the rest cannot win. Returns how many."""
    negated, done, stop = -bounds[queue], 0, len(queue)
    while done < stop:
        batch = queue[done : min(done + size, stop)]
        bounds[batch] = tighter = np.minimum(bounds[batch], test(batch))
        floor = max(floor, tighter.max())
        done, size, stop = done + len(batch), 4 * size, int(negated.searchsorted(-floor))
    return done


def best_site(bounds: np.ndarray, tests: list[Test], least: float = -np.inf) -> int | None:
    """The first site with the highest score, if that is above ``least``. Tightens ``bounds``."""
    passed = np.zeros(len(bounds), np.int8)  # how many of the tests each site has had
    sizes = [_FIRST_BATCH] + [1] * (len(tests) - 1)
    tested = np.zeros(0, int)
    while bounds[top := bounds.argmax()] > least:
        level = passed[top]
        if level == len(tests):
            return int(top)
        floor = bounds[tested[passed[tested] > level]].max(initial=least)
        queue = ((passed == level) & (bounds > floor)).nonzero()[0]
        queue = queue[np.argsort(-bounds[queue])] if len(queue) else np.array([top])
        queue = queue[: _sweep(bounds, queue, tests[level], floor, sizes[level])]
        passed[queue] += 1
        sizes[level] *= 4  # a loose screen would otherwise hand on a few sites at a time
        if level == 0:
            tested = np.concatenate([tested, queue])
    return None


def greedy(costs: Costs, existing: np.ndarray, k: int | None, penalty: float) -> np.ndarray:
    """New sites in the order of picking: ``k`` of them, or all that gain more than ``penalty``."""
    if k == 0:
        return np.zeros(0, int)
    repeats, chosen = costs.repeats(), []
    if not len(existing):
        bounds = np.full(costs.num_sites, np.inf)
        bounds[repeats] = -np.inf
        chosen.append(best_site(bounds, costs.tests(None)))
    sites = np.array([*existing, *chosen])
    nearest = costs.assign(sites)[1]
    bounds = np.full(costs.num_sites, np.inf)
    bounds[repeats] = 0  # its twin gains as much, and comes first
    bounds[sites] = -np.inf
    while len(chosen) != k:
        site = best_site(bounds, costs.tests(nearest), penalty if k is None else -np.inf)
        if site is None:
            break
        chosen.append(site)
        bounds[site] = -np.inf
        nearest = np.minimum(nearest, costs.block(np.array([site]))[0])
    return np.array(chosen, int)
