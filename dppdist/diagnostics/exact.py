"""How fast a chain mixes, from its whole transition matrix."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from ..distributions.gdpp import GDPP
from ..distributions.indexed import Indexed
from ..mcmc import Chain
from .transitions import StateSpace, rule_of

MAX_STATES = 5000
_MIN_EPS = 1e-12  # rounding would decide a smaller distance
_MAX_LEVEL = 1000  # slower moves than one in 2¹⁰⁰⁰ steps underflow
_DIGITS = 48  # the binary digits of a mixing time that rounding leaves
_POWER_BYTES = 1 << 30


def check_eps(eps: float) -> None:
    if not _MIN_EPS <= eps < 1:
        raise ValueError(f"eps must be at least {_MIN_EPS} and below 1, but is {eps}.")


def _as_steps(steps: ArrayLike) -> np.ndarray:
    """Python integers, which do not overflow."""
    counts = np.asarray(steps, dtype=object)
    if not all(0 <= t < math.inf and t == int(t) for t in counts.flat):
        raise ValueError("steps must be whole numbers that are not negative.")
    return np.array([int(t) for t in counts.flat], dtype=object).reshape(counts.shape)


class _Powers:
    """P^(2^level), by squaring. Those that do not fit in memory are computed again.

    Products of non-negative numbers keep the relative accuracy of even the rarest moves, which an
    eigendecomposition would lose.
    """

    def __init__(self, transition: np.ndarray) -> None:
        self._kept = {0: transition}
        self._capacity = max(3, _POWER_BYTES // transition.nbytes)

    def __getitem__(self, level: int) -> np.ndarray:
        for below in range(max(kept for kept in self._kept if kept <= level), level):
            if len(self._kept) >= self._capacity:
                spare = self._kept.keys() - {0, below}
                del self._kept[max(spare, key=lambda kept: abs(kept - level))]
            square = self._kept[below] @ self._kept[below]
            # Or else the error in the rows' sums would double at every level.
            square /= square.sum(1, keepdims=True)
            self._kept[below + 1] = square
        return self._kept[level]

    def advance(self, laws: np.ndarray | None, steps: int) -> np.ndarray | None:
        """Each row's law after more steps. None stands for the identity, which costs nothing."""
        for level in range(steps.bit_length()):
            if steps >> level & 1:
                laws = self[level] if laws is None else laws @ self[level]
        return laws


class ExactMixing:
    """What `exact_mixing` returns.

    ``states`` holds the masks of the S possible sets, ``probs`` their probabilities, and
    ``transition[a, b]`` the chance of going from state a to state b in one step.

    >>> from dppdist import KDPP
    >>> from dppdist.mcmc import DownUp
    >>> mixing = exact_mixing(KDPP(np.diag([1.0, 3.0]), 1), DownUp())
    >>> mixing.states.tolist(), mixing.transition.round(2).tolist()
    ([[1, 0], [0, 1]], [[0.25, 0.75], [0.25, 0.75]])
    """

    def __init__(
        self, states: np.ndarray, probs: np.ndarray, transition: np.ndarray, classes: np.ndarray
    ) -> None:
        self.states, self.probs, self.transition = states, probs, transition
        self._classes = classes
        self._mixing_times: dict[float, int | float] = {}

    def __repr__(self) -> str:
        return f"ExactMixing({len(self.states)} states, irreducible={self.irreducible})"

    @property
    def irreducible(self) -> bool:
        """Whether the chain can get from every possible set to every other."""
        return not self._classes.any()

    @cached_property
    def spectral_gap(self) -> float:
        """One minus the second largest eigenvalue: 0 if reducible, and 1 for a single state."""
        if len(self.states) == 1 or not self.irreducible:
            return float(self.irreducible)
        powers, second = _Powers(self.transition), len(self.states) - 2
        # A gap near rounding is read from a power of the matrix, where it is larger.
        for level in range(0, _MAX_LEVEL, 16):
            roots = np.sqrt(powers[level])
            # By reversibility this has the same spectrum, and it divides by no small probability.
            symmetric = roots * roots.T
            gap = 1 - float(linalg.eigvalsh(symmetric, overwrite_a=True, driver="evd")[second])
            if gap > 1e-6:
                return -math.expm1(math.log1p(-gap) / 2**level) if level else gap
        return 0.0

    def _distances(self, laws: np.ndarray | None) -> np.ndarray:
        if laws is None:
            return 1 - self.probs
        differences = laws - self.probs
        return np.abs(differences, out=differences).sum(1) / 2

    def _point_mass(self, start: ArrayLike) -> np.ndarray:
        mask = np.asarray(start)
        if mask.shape != self.states.shape[1:]:
            raise ValueError(
                f"start must be a mask of shape {self.states.shape[1:]}, not {mask.shape}."
            )
        matches = (self.states == mask).all(1)
        if not matches.any():
            raise ValueError("start must be the mask of a set of positive probability.")
        return matches[None].astype(float)

    def total_variation(self, steps: ArrayLike, start: ArrayLike | None = None) -> np.ndarray:
        """The distance from the law after each of ``steps``, from the mask ``start``.

        Without ``start`` it is the largest distance over all starts.

        >>> from dppdist import DPP
        >>> from dppdist.mcmc import AddDelete
        >>> print(exact_mixing(DPP(np.eye(1)), AddDelete()).total_variation([0, 1, 2]))
        [0.5   0.25  0.125]
        """
        counts, powers = _as_steps(steps), _Powers(self.transition)
        laws = None if start is None else self._point_mass(start)
        distances, done = {}, 0
        for count in sorted(set(counts.flat)):
            laws, done = powers.advance(laws, count - done), count
            distances[count] = self._distances(laws).max()
        return np.array([distances[count] for count in counts.flat]).reshape(counts.shape)

    def mixing_time(self, eps: float = 0.25) -> int | float:
        """The fewest steps that bring every start within ``eps`` of the law, or ``math.inf``.

        >>> from dppdist import KDPP
        >>> from dppdist.mcmc import AddDelete
        >>> exact_mixing(KDPP(np.eye(2), 1), AddDelete()).mixing_time()
        inf
        """
        check_eps(eps)
        if eps not in self._mixing_times:
            # The slack keeps rounding from deciding an exact tie.
            self._mixing_times[eps] = self._first_within(eps + 1e-15)
        return self._mixing_times[eps]

    def _first_within(self, eps: float) -> int | float:
        if 1 - np.bincount(self._classes, self.probs).min() > eps:
            return math.inf
        if self._distances(None).max() <= eps:
            return 0
        powers = _Powers(self.transition)
        for top in range(_MAX_LEVEL):
            if self._distances(powers[top]).max() <= eps:
                break
        else:
            return math.inf
        # Bisect for the last step that is too far. A start's distance never grows, so one that is
        # near enough can be dropped.
        laws, last, lowest = None, 0, max(top - _DIGITS, 0)
        for level in reversed(range(lowest, top)):
            later = powers.advance(laws, 1 << level)
            far = self._distances(later) > eps
            if later is not None and far.any():
                laws, last = later[far], last + (1 << level)
        return last + (1 << lowest)


def exact_mixing(d: GDPP | Indexed, chain: Chain) -> ExactMixing:
    """The transition matrix of ``chain`` on ``d``, with its spectral gap and mixing time.

    ``d`` is one distribution, not a batch. Its sizes may allow at most 5,000 sets, of at most 100
    items each: any law on 12 items, or a k-DPP with k = 2 on 100. A chain that cannot reach every
    set is not refused: its gap is 0 and it never mixes.

    >>> from dppdist import KDPP
    >>> from dppdist.mcmc import DownUp
    >>> mixing = exact_mixing(KDPP(np.eye(6), 2), DownUp())
    >>> round(mixing.spectral_gap, 3), mixing.mixing_time(0.01)
    (0.6, 6)
    """
    rule = rule_of(chain)
    space = StateSpace(d, max_items=MAX_STATES, max_sets=MAX_STATES)
    moves, chances = rule(space)
    transition = np.zeros((len(space), len(space)))
    transition[moves.source, moves.target] = chances
    np.fill_diagonal(transition, np.maximum(1 - transition.sum(1), 0.0))
    states = space.masks.astype(np.int32)
    return ExactMixing(states, np.exp(space.log_probs), transition, space.classes(moves))
