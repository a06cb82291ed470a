"""Pieces of the summarizers' networks. Parameters are one flat dict."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..training import Params
from .data import Shots

LEAST_RIDGE = 1e-4  # keeps a summary with two equal shots possible
MAX_LOG_QUALITY = 8.0


def new_layer(
    rng: np.random.Generator, name: str, inputs: int, outputs: int, gain: float = 1.0
) -> Params:
    weights = rng.normal(0, gain / np.sqrt(inputs), (inputs, outputs))
    return {f"{name}_weights": weights, f"{name}_bias": np.zeros(outputs)}


def layer(params: Params, name: str, inputs: Array) -> Array:
    return inputs @ params[f"{name}_weights"] + params[f"{name}_bias"]


def joined(shots: Shots) -> Array:
    """(P, `joined_width`): the features, their part in the query, and the cues."""
    return jnp.concatenate([shots.features, shots.features * shots.query, shots.cues], axis=1)


def joined_width(shots: Shots) -> int:
    return int(2 * shots.features.shape[1] + shots.cues.shape[1])
