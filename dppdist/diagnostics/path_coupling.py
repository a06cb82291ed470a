"""A bound on the add-delete chain's mixing time, by path coupling."""

import math

import numpy as np

from ..distributions.gdpp import GDPP
from ..distributions.indexed import Indexed
from .exact import check_eps
from .transitions import Moves, StateSpace, add_delete

MAX_ITEMS = 16
_MIN_ALPHA = 1e-12  # rounding would decide the sign of a smaller one


def _contraction(space: StateSpace, toggles: Moves, chances: np.ndarray) -> float:
    """α, the least of α₁ and α₂ over the adjacent pairs of states."""
    # accept[i, S] is the paper's p⁻(S, i) for a member and p⁺(S, i) otherwise. It is zero for a
    # move to an impossible set, which makes the paper's brackets on the size needless.
    accept = np.zeros((space.num_items, len(space)))
    accept[np.maximum(toggles.leaving, toggles.entering), toggles.source] = chances
    accept *= 2 * space.num_items

    # Each pair once: S is T with one more item s, or S and T differ by a swap of s for t.
    first, second, s, t = space.moves.where(space.moves.leaving > space.moves.entering)
    swapped = t >= 0
    both_delete = np.minimum(accept[s, first], accept[t, second])
    both_add = np.minimum(accept[t, first], accept[s, second])
    alphas = np.where(swapped, both_delete + both_add, 1.0)
    for item, rates in enumerate(accept):
        excess = rates[first] - rates[second]
        # Nested sets part only if the smaller shrinks alone, or the larger grows alone.
        nested = np.maximum(np.where(space.masks[first, item], -excess, excess), 0.0)
        alphas -= np.where(swapped, np.abs(excess), nested) * ((s != item) & (t != item))
    return float(alphas.min())


def path_coupling_bound(d: GDPP | Indexed, eps: float = 0.25) -> int | float:
    """⌈2N log(k_max / eps) / α⌉, a bound on the mixing time of `AddDelete` on ``d``.

    This corrects Theorem 1 in the supplement to "Improving Sequential Determinantal Point
    Processes for Supervised Video Summarization": α is the *least* of its α₁ and α₂ over adjacent
    sets. The result is ``math.inf`` where the theorem says nothing: if α ≤ 0, or if the chain
    cannot reach every set. Finding α visits every set, so N may be at most 16.

    >>> from dppdist import DPP, KDPP
    >>> path_coupling_bound(DPP(np.eye(4))), path_coupling_bound(KDPP(np.eye(4), 2))
    (23, inf)
    """
    check_eps(eps)
    space = StateSpace(d, max_items=MAX_ITEMS, max_sets=2**MAX_ITEMS)
    if len(space) == 1:
        return 0
    toggles, chances = add_delete(space)
    if space.classes(toggles).any():
        return math.inf
    alpha = _contraction(space, toggles, chances)
    if alpha < _MIN_ALPHA:
        return math.inf
    return math.ceil(2 * space.num_items * math.log(space.sizes.max() / eps) / alpha)
