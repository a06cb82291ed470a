"""The rank rule: where rounding, and not the kernel, would decide an answer.

``eps`` is the relative precision of the kernel's entries, set by the dtype that they came in.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

EPS = float(np.finfo(np.float64).eps)


def max_doubt(eps: float) -> float:
    """The relative rounding error above which a normalizer is not used."""
    return 1e-3 if eps <= EPS else 1e-2


def rounding(eps: float) -> float:
    """The relative error of an entry in a factorization: its own, and that of the arithmetic."""
    return eps + 4 * EPS


def singular_below(eps: float, size: ArrayLike) -> Array:
    """The least eigenvalue at which ``size`` items, scaled to a unit diagonal, are dependent."""
    return 8 * eps * jnp.sqrt(jnp.maximum(size, 1.0))


def asymmetry_allowed(eps: float) -> float:
    """Relative asymmetry that arithmetic, such as an inversion, leaves in a symmetric matrix."""
    return max(1e-8, 128 * eps)


def negativity_allowed(eps: float) -> float:
    """The negative eigenvalue, relative to the norm, that arithmetic leaves in a valid kernel."""
    return max(1e-11, 16 * eps)
