"""P(S) = factor(|S|) det L_S: the factors, and the law of the size that follows from them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._numerics.polynomials import Polynomials
from .._numerics.tracing import compiled
from .._numerics.wide import Wide


class SizeLaw(NamedTuple):
    factor: Wide  # (..., K + 1): π(k) / Z, or zero where rounding would decide it
    probs: Array  # (..., K + 1): P(|S| = k)
    log_normalizer: Array  # (...)
    doubt: Array  # (...): the relative rounding error that a typical set meets


@compiled
def relevant_floor(weights: Wide) -> Array:
    """An eigenvalue below the least π(k - 1) / π(k) hardly counts in Z, so it may be inexact."""
    logs = lax.stop_gradient(weights.log())
    ratios = jnp.where(logs[..., 1:] == -jnp.inf, jnp.inf, logs[..., :-1] - logs[..., 1:])
    return jnp.exp(ratios.min(initial=jnp.inf))


@compiled
def weighted_law(table: Polynomials, weights: Wide, max_doubt: float | Array) -> SizeLaw:
    """Z = Σ_k π(k) e_k, and p_k = π(k) e_k / Z."""
    terms = weights.times(table.wide)
    total = terms.total()
    errors = Wide(weights.mantissa * table.doubt, terms.log_scale - total.log_scale).value()
    doubt = lax.stop_gradient(errors.sum(-1, keepdims=True) / total.mantissa)
    usable = doubt < max_doubt
    return SizeLaw(
        weights.over(total, usable),
        jnp.where(usable, terms.over(total, usable).value(), jnp.nan),
        jnp.where(usable | (total.mantissa == 0), total.log(), jnp.nan)[..., 0],
        doubt[..., 0],
    )


@compiled
def marginal_law(
    table: Polynomials, weights: Wide, available: Array | None, max_doubt: float
) -> SizeLaw:
    """π(k) = p_k / e_k.

    p is renormalized over the sizes that the structure allows. The numerical rank plays no part
    in that, since it moves with the parameters and would make the likelihood jump.
    """
    if available is not None:
        allowed = jnp.arange(weights.mantissa.shape[-1]) <= available.sum(-1, keepdims=True)
        weights = Wide(jnp.where(allowed, weights.mantissa, 0.0), weights.log_scale)
    total = weights.total()
    probs = weights.over(total, total.mantissa > 0)
    usable = table.doubt < max_doubt * table.mantissa
    values = jnp.where(total.mantissa > 0, probs.value(), jnp.nan)
    doubt = lax.stop_gradient(values * table.doubt).sum(-1)
    return SizeLaw(probs.over(table.wide, usable), values, total.log()[..., 0], doubt)


@compiled
def flat_law(log_det: Array, doubt: Array, max_doubt: float) -> tuple[Wide, Array]:
    """The one factor 1 / det(I + L) that serves all sizes, and the log-normalizer."""
    usable = doubt < max_doubt
    factor = Wide.exp(jnp.where(usable, -log_det, -jnp.inf)[..., None])
    return factor, jnp.where(usable, log_det, jnp.nan)


@compiled
def is_whole(law: SizeLaw) -> Array:
    """Whether rounding has cost the law no mass to speak of."""
    lost = jnp.where(law.factor.mantissa > 0, 0.0, lax.stop_gradient(law.probs))
    return lost.sum(-1) < 1e-9
