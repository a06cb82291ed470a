"""The large-margin loss of Sharghi et al. (2018), for a SeqDPP or a SeqGDPP."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def margin_costs(rival: Array, chosen: Array) -> Array:
    """1 - F1(x*_(1:t-1) + x̂_t, x*_(1:t)), for masks (T, n). Only the same shot is a match."""
    sizes = chosen.sum(1)
    both = 2 * (jnp.cumsum(sizes) - sizes) + sizes + rival.sum(1)
    return (rival != chosen).sum(1) / jnp.maximum(both, 1).astype(float)


def margin_loss(law: Any, chosen: Array, segment: int) -> Array:
    """Σ_t cost_t [1 - log P(x*_t | x*_(t-1)) + log P(x̂_t | x*_(t-1))]₊, x̂_t being the mode."""
    rival = jax.lax.stop_gradient(law).segment_modes(chosen) > 0
    own, other = law.segment_log_probs(jnp.stack([chosen, rival]), chosen)
    costs = margin_costs(rival.reshape(-1, segment), chosen.reshape(-1, segment))
    return costs @ jax.nn.relu(1 - own + other)
