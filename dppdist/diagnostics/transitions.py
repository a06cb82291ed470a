"""Every possible set of a small distribution, and each chain's moves between them."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components

from .._numerics.sets import distinct_rows
from ..distributions.gdpp import GDPP
from ..distributions.indexed import Indexed
from ..mcmc import AddDelete, Chain, DownUp, Exchange, Swap, Target

MAX_SIZE = 100  # sets of nearly all N items are few, but each has N subsets to drop to
_ADVICE = "For a larger problem, use coupling_bound or mixing_report."


class Moves(NamedTuple):
    """Ordered pairs of states, and the item that leaves and the one that enters: -1 for none."""

    source: np.ndarray
    target: np.ndarray
    leaving: np.ndarray
    entering: np.ndarray

    def where(self, kept: np.ndarray) -> "Moves":
        return Moves(*(column[kept] for column in self))


def single(d: GDPP | Indexed) -> GDPP:
    base = d.base_dist if isinstance(d, Indexed) else d
    if not isinstance(base, GDPP):
        raise TypeError(f"d must be a GDPP, a KDPP or a DPP, but is a {type(d).__name__}.")
    if base.batch_shape:
        first = ", ".join("0" * len(base.batch_shape))
        raise ValueError(
            f"d is a batch of shape {base.batch_shape}. Index it to get one member: d[{first}]."
        )
    return base


class StateSpace:
    """The sets of positive probability, by size and then in lexicographic order."""

    def __init__(self, d: GDPP | Indexed, *, max_items: int, max_sets: int) -> None:
        d = single(d)
        self.num_items, self.max_size = d.event_shape[0], d.max_size
        self.fixed_size = d.support.min_size == d.max_size
        if self.num_items > max_items:
            raise ValueError(
                f"N = {self.num_items:,} is over the limit of {max_items:,} items. {_ADVICE}"
            )
        ground, weights = d._rows.gather((d._ground, d._weights), d._table_shape)
        target = Target(ground, np.zeros(d.max_size + 1))
        self.proposal = np.asarray(target.proposal)
        items = np.flatnonzero(np.asarray(target.diagonal) > 0)
        # From π, because `size_probs` needs a spectrum and rounds the rarest sizes to zero.
        sizes = [int(k) for k in np.flatnonzero(weights.mantissa) if k <= len(items)]
        too_large = any(k > MAX_SIZE for k in sizes)
        if too_large or sum(math.comb(len(items), k) for k in sizes) > max_sets:
            raise ValueError(
                f"Sets of up to {max(sizes)} of {len(items):,} items are too many to list: the "
                f"limit is {max_sets:,} sets, of at most {MAX_SIZE} items each. {_ADVICE}"
            )
        sets = [s for k in sizes for s in itertools.combinations(items, k)]
        masks = np.zeros((len(sets), self.num_items), bool)
        for mask, members in zip(masks, sets, strict=True):
            mask[list(members)] = True
        log_probs = np.asarray(d.log_prob(masks))
        possible = np.isfinite(log_probs)
        if not possible.any():
            raise ValueError(
                "No set has a positive probability: the sizes are beyond the kernel's numerical "
                "rank. Use kernel.with_ridge(eps)."
            )
        self.masks = masks[possible]
        self.sizes = self.masks.sum(1)
        self.log_probs = log_probs[possible] - special.logsumexp(log_probs[possible])

    def __len__(self) -> int:
        return len(self.masks)

    @cached_property
    def subsets(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each way to drop at most one member: the state, the item or -1, and what is left.

        What is left is a number that equal sets share. It need not be a possible set.
        """
        holder, member = np.nonzero(self.masks)
        packed = np.packbits(self.masks, axis=1, bitorder="little")
        smaller = packed[holder]
        smaller[np.arange(len(holder)), member // 8] ^= (1 << member % 8).astype(np.uint8)
        _, left = distinct_rows(np.concatenate([packed, smaller]))
        state, item = np.r_[np.arange(len(self)), holder], np.r_[np.full(len(self), -1), member]
        return state.astype(np.int32), item.astype(np.int16), left

    @cached_property
    def moves(self) -> Moves:
        """All additions, deletions and swaps: the pairs of states that drop to the same set."""
        state, item, left = self.subsets
        ways = sparse.csr_array((np.ones(len(left), bool), (np.arange(len(left)), left)))
        down, up = (ways @ ways.T).nonzero()
        return Moves(state[down], state[up], item[down], item[up]).where(down != up)

    def log_ratios(self, moves: Moves) -> np.ndarray:
        """log F(S') / F(S)."""
        return self.log_probs[moves.target] - self.log_probs[moves.source]

    def classes(self, moves: Moves) -> np.ndarray:
        """For each state, the number of the part of the space that ``moves`` confine it to."""
        edges = np.ones(len(moves.source), bool), (moves.source, moves.target)
        return connected_components(sparse.csr_array(edges, shape=(len(self),) * 2))[1]


# Each rule gives the moves that its chain can make, and their probabilities.


def _metropolis(log_ratio: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(log_ratio, 0.0))


def add_delete(space: StateSpace) -> tuple[Moves, np.ndarray]:
    moves = space.moves.where((space.moves.leaving < 0) | (space.moves.entering < 0))
    return moves, special.expit(space.log_ratios(moves)) / (2 * space.num_items)


def swap(space: StateSpace) -> tuple[Moves, np.ndarray]:
    moves = space.moves.where((space.moves.leaving >= 0) & (space.moves.entering >= 0))
    proposals = space.sizes[moves.source] * space.num_items
    return moves, _metropolis(space.log_ratios(moves)) / proposals


def _slots(space: StateSpace, state: np.ndarray, item: np.ndarray) -> np.ndarray:
    """How many of a state's K slots hold ``item``: one for a member, and the empty ones for -1."""
    return np.where(item < 0, space.max_size - space.sizes[state], 1)


def down_up(space: StateSpace) -> tuple[Moves, np.ndarray]:
    state, item, left = space.subsets
    log_totals = np.full(left.max() + 1, -np.inf)
    with np.errstate(divide="ignore"):  # a full set has no empty slot
        log_weights = np.log(_slots(space, state, item)) + space.log_probs[state]
    np.logaddexp.at(log_totals, left, log_weights)
    left_by = np.zeros((len(space), space.num_items + 1), np.int32)
    left_by[state, item] = left

    moves = space.moves
    down = _slots(space, moves.source, moves.leaving) / space.max_size
    log_up = space.log_probs[moves.target] - log_totals[left_by[moves.source, moves.leaving]]
    return moves, down * _slots(space, moves.target, moves.entering) * np.exp(log_up)


def exchange(space: StateSpace) -> tuple[Moves, np.ndarray]:
    moves = space.moves
    if not len(moves.source):
        return moves, np.zeros(0)
    emptying = 0.0 if space.fixed_size else 0.5
    contents = np.append(
        (1 - emptying) * space.proposal, emptying
    )  # so that -1 means an empty slot
    forward = _slots(space, moves.source, moves.leaving) * contents[moves.entering]
    backward = _slots(space, moves.target, moves.entering) * contents[moves.leaving]
    accept = _metropolis(space.log_ratios(moves) + np.log(backward / forward))
    return moves, forward / space.max_size * accept


Rule = Callable[[StateSpace], tuple[Moves, np.ndarray]]
_RULES: dict[type, Rule] = {AddDelete: add_delete, Swap: swap, DownUp: down_up, Exchange: exchange}


def rule_of(chain: Chain) -> Rule:
    if type(chain) not in _RULES:
        names = ", ".join(f"{kind.__name__}()" for kind in _RULES)
        raise TypeError(f"chain must be one of {names} from dppdist.mcmc, but is {chain!r}.")
    return _RULES[type(chain)]
