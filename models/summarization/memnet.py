"""MemNet: the query attends over what each shot shows."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dppdist import SeqDPP, kernels

from ..training import Params
from .base import Summarizer
from .data import Shots
from .layers import LEAST_RIDGE, layer, new_layer

_MAX_SCORE = 20.0


def attend(params: Params, shots: Shots) -> Array:
    """o = Σ_k p_k B_k over a shot's features, with p_k ∝ |f_k| exp(uᵀA_k) and u = Cq.

    A blank slot takes the attention that no feature draws, so that a shot far from the query has
    a short o. A negative feature reads -B_k.
    """
    scores = params["keys"] @ layer(params, "question", shots.query)
    weights = jnp.exp(scores.clip(-_MAX_SCORE, _MAX_SCORE))
    total = 1 + jnp.abs(shots.features) @ weights
    return shots.features @ (weights[:, None] * params["values"]) / total[:, None]


@dataclass(frozen=True, kw_only=True)
class MemNetSummarizer(Summarizer):
    """A SeqDPP whose kernel comes from a memory network (Sharghi, Laurel and Gong 2017).

    :param rank: the length of a shot's embedding.
    :param hidden: the length of the memory's keys and values.

    >>> MemNetSummarizer(loss="margin")
    MemNetSummarizer(segment=10, loss='margin', rank=16, hidden=16)
    """

    rank: int = 16
    hidden: int = 16

    def _init(self, rng: np.random.Generator, shots: Shots) -> Params:
        keys, values = rng.normal(size=(2, shots.features.shape[1], self.hidden))
        keys /= np.sqrt(self.hidden)
        return {
            "keys": keys,
            "values": values,
            # With C = A, a concept draws attention even if no training query has asked for it.
            "question_weights": 2 * keys,
            "question_bias": np.zeros(self.hidden),
            **new_layer(rng, "embedding", self.hidden + shots.cues.shape[1], self.rank, 0.1),
            "log_ridge": np.array(-5.0),
        }

    def _forward(self, params: Params, shots: Shots) -> tuple[Array, Array]:
        read = jnp.concatenate([attend(params, shots), shots.cues], axis=1)
        return layer(params, "embedding", read) / 10, LEAST_RIDGE + jnp.exp(params["log_ridge"])

    def _law(self, outputs: Any, real: Any, size: Any) -> SeqDPP:
        return SeqDPP(kernels.LowRank(*outputs), self.segment, available=real)
