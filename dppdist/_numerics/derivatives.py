"""Derivatives of symmetric functions of eigenvalues that stay right at ties.

Hold the eigenvectors U fixed and write H = Uᵀ (L - L₀) U. To second order (Lewis and Sendov),

    f(eigenvalues of L) = f(λ + diag H) + Σ_(n<m) H_nm² (f_n - f_m) / (λ_n - λ_m).

The first term gives the whole gradient. The second is `curvature`, and `primitives.second_order`
sees to it that only a second derivative pays for it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .primitives import with_rule


def attach(value: Array, proxy: Array) -> Array:
    """``value``, with the derivatives of ``proxy``. The compiler drops the proxy's own value."""
    return with_rule(lambda value, _: value, lambda _, __, slopes: slopes[1], (value, proxy), value)


def safe_sqrt(x: Array) -> Array:
    """The square root, with a zero derivative at zero."""
    return jnp.where(x == 0, 0.0, jnp.sqrt(jnp.where(x == 0, 1.0, x)))


def curvature(function: Callable[[Array], Array], values: Array, rotated: Array) -> Array:
    """The second term above, where ``rotated`` is Uᵀ L U and ``values`` are λ."""
    values = lax.stop_gradient(values)
    slopes = lax.stop_gradient(jax.jacrev(function)(values))
    bends = lax.stop_gradient(jax.hessian(function)(values))
    rise = slopes[..., :, None] - slopes[..., None, :]
    run = values[:, None] - values
    own = jnp.diagonal(bends, axis1=-2, axis2=-1)
    limit = (own[..., :, None] + own[..., None, :]) / 2 - bends
    apart = (jnp.abs(rise) > 1e-5 * jnp.abs(slopes[..., None])) & (run != 0)
    quotient = jnp.where(apart, rise / jnp.where(run == 0, 1.0, run), limit)
    change = jnp.triu(rotated - lax.stop_gradient(rotated), 1)
    return jnp.sum(quotient * change**2, axis=(-2, -1))
