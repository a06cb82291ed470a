"""The law that SVI fits. Its parameters are a row of means and a row of log standard deviations."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

Arrays = dict[str, Any]

_FIRST_LOG_SD = -3.0
_DEVIATIONS, _SPREAD = "_group_popularity", "group_sd_popularity"


class Guide:
    """An independent normal for each unconstrained parameter of the sites in ``like``."""

    def __init__(self, like: Arrays) -> None:
        self.like = like
        self.pace: Any = 1.0  # multiplies each step

    def _row(self, values: Arrays, default: float = 0.0) -> np.ndarray:
        full = {name: values.get(name, default) + np.zeros_like(x) for name, x in self.like.items()}
        return np.concatenate([x.ravel() for x in jax.tree.leaves(full)])

    def _sites(self, row: Array) -> Arrays:
        return ravel_pytree(self.like)[1](row)

    def first(self, start: Arrays) -> np.ndarray:
        return np.stack([self._row(start), self._row({}, _FIRST_LOG_SD)])

    def point(self, parameters: Array, noise: Array) -> Arrays:
        """A draw of each site's unconstrained value, from standard normal ``noise``."""
        return self._sites(parameters[0] + jnp.exp(parameters[1]) * noise)

    def entropy(self, parameters: Array, point: Arrays, group: Any) -> Array:
        """An unbiased estimate, for a step at ``point`` that sees the baskets of ``group``."""
        return parameters[1].sum() + parameters.shape[1] * np.log(2 * np.pi * np.e) / 2


class GuideByTurns(Guide):
    """For groups that take turns, group g having ``turns[g]`` of the minibatches in an epoch.

    A group's deviations learn only at its turn, and their spread at every step. With a plain guide,
    the spread falls to zero before they have learned anything, and stays there. So here their means
    are in units of log-popularity, whatever the spread, and feel the prior only at their own turn.
    """

    def __init__(self, like: Arrays, turns: np.ndarray) -> None:
        super().__init__(like)
        self.turns = turns
        # Adam's step on a gradient that comes once in n steps is √n times the usual one.
        self.pace = self._row({_DEVIATIONS: min(6 / np.sqrt(turns.sum()), 1.0)}, 1.0)

    def first(self, start: Arrays) -> np.ndarray:
        means = self._row(start | {_SPREAD: -0.7})
        return np.stack([means, self._row({_DEVIATIONS: -0.3}, _FIRST_LOG_SD)])

    def _deviations(self, parameters: Array, point: Arrays) -> tuple[Array, Array]:
        """Their means and log standard deviations, in units of the spread at ``point``."""
        mean, log_sd = (self._sites(row)[_DEVIATIONS] for row in parameters)
        return mean * jnp.exp(-point[_SPREAD]), log_sd

    def point(self, parameters: Array, noise: Array) -> Arrays:
        point = super().point(parameters, noise)
        mean, log_sd = self._deviations(parameters, point)
        return point | {_DEVIATIONS: mean + jnp.exp(log_sd) * self._sites(noise)[_DEVIATIONS]}

    def entropy(self, parameters: Array, point: Arrays, group: Any) -> Array:
        mean, log_sd = self._deviations(parameters, point)
        # Each group's divergence from its prior: at this point, and on average.
        drawn = point[_DEVIATIONS] ** 2 / 2 - log_sd - 0.5
        expected = (mean**2 + jnp.exp(2 * log_sd)) / 2 - log_sd - 0.5
        own = (np.arange(len(mean)) == group) * self.turns.sum() / np.maximum(self.turns, 1)
        moved = drawn.sum() - (own + (self.turns == 0)) @ expected.sum(1)
        return super().entropy(parameters, point, group) + moved


def choose_guide(like: Arrays, turns: np.ndarray | None) -> Guide:
    """``turns`` counts each group's minibatches in an epoch. It is None if steps see all data."""
    if turns is None or not {_SPREAD, _DEVIATIONS} <= set(like):
        return Guide(like)
    usual = like[_SPREAD].ndim == 0 and like[_DEVIATIONS].shape[:-1] == turns.shape
    return GuideByTurns(like, turns) if usual else Guide(like)
