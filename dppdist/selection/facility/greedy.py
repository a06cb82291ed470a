"""Lazy greedy facility location.

A site's gain can only fall as others are added, so an old gain bounds the present one (Minoux,
1978). Only sites whose bound beats the best gain so far are looked at again.
"""

import numpy as np

from .costs import Costs, Test

_FIRST_BATCH = 48


def _sweep(
    bounds: np.ndarray, queue: np.ndarray, test: Test, floor: float, size: int
) -> np.ndarray:
    """Test sites from the end of a rising queue, until the rest cannot win. Returns the tested."""
    stale, stop = bounds[queue], len(queue)
    hopeless = min(int(stale.searchsorted(floor, "right")), stop - 1)
    while stop > hopeless:
        start = max(stop - size, hopeless)
        batch = queue[start:stop]
        bounds[batch] = tighter = np.minimum(stale[start:stop], test(batch))
        hopeless = max(hopeless, int(stale.searchsorted(tighter[tighter.argmax()], "right")))
        stop, size = start, 4 * size
    return queue[stop:]


def best_site(bounds: np.ndarray, tests: list[Test], least: float = -np.inf) -> int | None:
    """The first site with the highest score, if that is above ``least``. Tightens ``bounds``."""
    passed = np.zeros(len(bounds), np.int8)  # how many of the tests each site has had
    passed[_sweep(bounds, bounds.argsort(), tests[0], least, _FIRST_BATCH)] = 1
    sizes, reached = [_FIRST_BATCH] + [1] * (len(tests) - 1), 1
    while bounds[top := int(bounds.argmax())] > least:
        level = int(passed[top])
        if level == len(tests):
            return top
        floor = np.inf if level == reached else max(bounds[passed > level].max(), least)
        if bounds[top] <= floor:  # it has no rival at this level yet, or ties with the best
            bounds[top] = min(bounds[top], tests[level](np.array([top]))[0])
            passed[top], reached = level + 1, max(reached, level + 1)
            continue
        queue = ((passed == level) & (bounds > floor)).nonzero()[0]
        sizes[level] *= 4  # a loose screen would otherwise hand on a few sites at a time
        queue = queue[bounds[queue].argsort()]
        passed[_sweep(bounds, queue, tests[level], floor, sizes[level])] += 1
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
