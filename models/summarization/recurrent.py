"""LSTM-DPP: a recurrent network reads the whole video, and one DPP picks from it."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dppdist import DPP, KDPP, kernels

from ..training import Params
from .base import Summarizer
from .data import Example, Shots
from .layers import LEAST_RIDGE, MAX_LOG_QUALITY, joined, joined_width, layer, new_layer

_PADDING_GAIN = 1e-30  # far below that of any real shot
_LEAST_PICKS = 256


def both_ways(params: Params, inputs: Array, real: Array) -> Array:
    """(P, 2 H): the states of a forward and a backward LSTM, which are zero on the padding."""
    # Single precision is four times faster, and only the determinants need double.
    params, inputs = jax.tree.map(lambda x: x.astype("float32"), (params, inputs))
    drives = [layer(params, "forward", inputs), layer(params, "backward", inputs)[::-1]]

    def step(state: tuple[Array, Array], shot: tuple[Array, Array]) -> tuple[tuple, Array]:
        (hidden, cell), (drive, there) = state, shot
        total = drive + (hidden[:, :, None] * params["recurrent"]).sum(1)
        enter, keep, show, new = jnp.split(total, 4, axis=1)
        cell = jax.nn.sigmoid(keep + 1) * cell + jax.nn.sigmoid(enter) * jnp.tanh(new)
        cell = jnp.where(there[:, None], cell, 0)
        hidden = jax.nn.sigmoid(show) * jnp.tanh(cell)
        return (hidden, cell), hidden

    zeros = jnp.zeros(params["recurrent"].shape[:2], "float32")
    shots = jnp.stack(drives, axis=1), jnp.stack([real, real[::-1]], axis=1)
    states = lax.scan(step, (zeros, zeros), shots)[1]
    return jnp.concatenate([states[:, 0], states[::-1, 1]], axis=1).astype(float)


@dataclass(frozen=True, kw_only=True)
class LSTMDPPSummarizer(Summarizer):
    """One DPP over the video, with L_st = q_s q_t (φ_sᵀφ_t + a δ_st) (Zhang et al. 2016).

    A bidirectional LSTM gives each shot its quality q and its unit embedding φ. The model has no
    segments, so ``segment`` sets only the lengths that videos are padded to.

    :param rank: the length of φ. The ridge a lets a summary be longer than that.
    :param hidden: the width of the LSTM in each direction.

    >>> LSTMDPPSummarizer(hidden=32)
    LSTMDPPSummarizer(segment=10, loss='likelihood', rank=16, hidden=32)
    """

    rank: int = 16
    hidden: int = 16

    _losses: ClassVar[tuple[str, ...]] = ("likelihood",)

    def _init(self, rng: np.random.Generator, shots: Shots) -> Params:
        width, gates = joined_width(shots), 4 * self.hidden
        params = {
            **new_layer(rng, "forward", width, gates),
            **new_layer(rng, "backward", width, gates),
            "recurrent": rng.normal(0, 0.5 / np.sqrt(self.hidden), (2, self.hidden, gates)),
            **new_layer(rng, "quality", 2 * self.hidden + width, 1, 0.1),
            **new_layer(rng, "embedding", 2 * self.hidden + width, self.rank),
            "log_ridge": np.array(-1.0),
        }
        params["quality_bias"] -= 4
        return params

    def _forward(self, params: Params, shots: Shots) -> tuple[Array, Array]:
        """The kernel's factor and diagonal."""
        inputs = joined(shots)
        states = jnp.concatenate([both_ways(params, inputs, shots.real), inputs], axis=1)
        logs = MAX_LOG_QUALITY * jnp.tanh(layer(params, "quality", states) / MAX_LOG_QUALITY)
        quality = jnp.where(shots.real[:, None], jnp.exp(logs / 2), np.sqrt(_PADDING_GAIN))
        phi = layer(params, "embedding", states)
        phi *= lax.rsqrt(jnp.square(phi).sum(1, keepdims=True) + 1e-6)
        return quality * phi, (LEAST_RIDGE + jnp.exp(params["log_ridge"])) * quality[:, 0] ** 2

    def _loss(self, params: Params, example: Example, key: Array) -> Array:
        kernel = kernels.LowRank(*self._forward(params, example.shots))
        return -DPP(kernel).log_prob(example.chosen)

    def _select(self, params: Params, shots: Shots, length: int) -> np.ndarray:
        # A longer greedy search starts with the shorter, so a few sizes serve all the lengths.
        count = len(shots.real)
        picks = min(max(1 << (length - 1).bit_length(), _LEAST_PICKS), count)
        order = KDPP(kernels.LowRank(*self._outputs(params, shots)), picks).indexed().greedy_map()
        return np.bincount(np.asarray(order)[:length], minlength=count) > 0
