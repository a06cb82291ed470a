"""What the sampler stores about a spectrum."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from dppdist._numerics.polynomials import log_prefix_table


class Tables(NamedTuple):
    log_prefix: Array
    eigenvectors: tuple[Array, ...]
    cdfs: tuple[Array, ...]


def prepare(eigenvalues: Array, eigenvectors: tuple[Array, ...], width: int) -> Tables:
    """Tables for draws of up to `width` items."""
    factors = tuple(jnp.asarray(factor) for factor in eigenvectors)
    cdfs = tuple(jnp.cumsum(factor.T**2, axis=1) for factor in factors)
    return Tables(log_prefix_table(eigenvalues, width).T, factors, cdfs)
