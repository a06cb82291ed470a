"""SH-DPP: one layer of shots about the query, and one of shots that tell the rest of the story."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from dppdist import SeqDPP, kernels

from ..training import Params
from .base import Summarizer
from .data import Example, Shots
from .layers import LEAST_RIDGE, layer, new_layer

_CERTAIN = 1e7  # a shot of this quality is left out with a chance below 1e-10, given the ridge


def _relevant(shots: Shots) -> Array:
    """The shots that match the query better than the video's mean does. None, without a query."""
    matches = shots.features @ shots.query
    return matches > matches.sum() / shots.real.sum()


def _log_prob(outputs: Any, shots: Shots, z: Array, y: Array, segment: int) -> Array:
    """Σ_t log P(z_t | z_(t-1)) + log P(y_t | y_(t-1), z_t).

    To be given an item is to have it at a quality that makes it certain. A segment is given z_t
    but passes on only y_t, so one SeqDPP scores the even segments and another the odd ones. The
    segments between hold y for certain, and add nothing.
    """
    factors, ridges = (part[np.array([0, 1, 1])] for part in outputs)
    even = np.arange(len(z)) // segment % 2 == 0

    def layers(first: Any, scored: Any, between: Any) -> Array:
        return jnp.stack([first, *jnp.where(np.stack([even, ~even]), scored, between)])

    quality = jnp.where(layers(jnp.zeros_like(z), z, y), _CERTAIN, 1.0)
    kernel = kernels.LowRank(factors * quality[..., None], ridges[:, None] * quality**2)
    available = layers(shots.real & shots.query.any(), shots.real, y)
    return SeqDPP(kernel, segment, available=available).log_prob(layers(z, z | y, y)).sum()


def _gains(rows: np.ndarray, given: np.ndarray, ridge: float) -> np.ndarray:
    """Ω_ii of L = ZZᵀ + aI, for some ``rows`` of Z, conditioned on the ``given`` rows."""
    border = given @ rows.T
    slopes = np.linalg.solve(given @ given.T + ridge * np.eye(len(given)), border)
    return ridge + np.square(rows).sum(1) - (border * slopes).sum(0)


def _greedy(outputs: Any, free: np.ndarray, length: int, segment: int) -> np.ndarray:
    """Masks (2, P) of z and y. Each step takes the shot and layer with the largest gain.

    A gain is conditioned on that layer's picks in the shot's segment and its two neighbours, and
    for y on z_t as well. ``free`` (2, P) says what each layer may take.
    """
    factors, ridges = map(np.asarray, outputs)
    gains = np.where(free, np.square(factors).sum(-1) + ridges[:, None], -np.inf)
    picked = np.zeros_like(free)

    def update(level: int, start: int) -> None:
        own, first = slice(start, start + segment), max(start - segment, 0)
        given = first + np.flatnonzero(picked[level, first : own.stop + segment])
        given = np.union1d(given, start + np.flatnonzero(picked[0, own]))
        new = _gains(factors[level, own], factors[level, given], ridges[level])
        gains[level, own] = np.where(gains[level, own] > -np.inf, new, -np.inf)

    for _ in range(length):
        level, shot = divmod(int(gains.argmax()), gains.shape[1])
        picked[level, shot], gains[:, shot] = True, -np.inf
        start = shot - shot % segment
        for near in range(max(start - segment, 0), start + 2 * segment, segment):
            update(level, near)
        if level == 0:
            update(1, start)
    return picked


@dataclass(frozen=True, kw_only=True)
class SHDPPSummarizer(Summarizer):
    """The sequential and hierarchical DPP (Sharghi, Gong and Shah 2016).

    In each segment, a first DPP picks shots about the query, and a second adds others.

    :param rank: the length of a shot's embedding in each layer.

    >>> SHDPPSummarizer(rank=8)
    SHDPPSummarizer(segment=10, loss='likelihood', rank=8)
    """

    rank: int = 16

    _losses: ClassVar[tuple[str, ...]] = ("likelihood",)

    def _init(self, rng: np.random.Generator, shots: Shots) -> Params:
        width = shots.features.shape[1] + shots.cues.shape[1]
        return {
            **new_layer(rng, "focus", width, self.rank, 0.1),
            **new_layer(rng, "story", width, self.rank, 0.1),
            "log_ridge": np.full(2, -6.0),
        }

    def _forward(self, params: Params, shots: Shots) -> tuple[Array, Array]:
        """The factors (2, P, rank) and the ridges (2,) of the two layers."""
        scaled = shots.features * (1 + jnp.abs(shots.query)) / 2
        factors = [
            layer(params, name, jnp.concatenate([features, shots.cues], axis=1)) / 10
            for name, features in (("focus", scaled), ("story", shots.features))
        ]
        return jnp.stack(factors), LEAST_RIDGE + jnp.exp(params["log_ridge"])

    def _loss(self, params: Params, example: Example, key: Array) -> Array:
        shots, chosen, _ = example
        z = chosen & _relevant(shots)
        return -_log_prob(self._forward(params, shots), shots, z, chosen & ~z, self.segment)

    def _select(self, params: Params, shots: Shots, length: int) -> np.ndarray:
        free = np.stack([shots.real & shots.query.any(), shots.real])
        z, y = _greedy(self._outputs(params, shots), free, length, self.segment)
        return z | y
