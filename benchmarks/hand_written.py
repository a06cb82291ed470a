"""The GDPP's log-probability as a capable JAX user would write it.

Minors are padded to the largest size and go through one batched Cholesky. The normalizer comes
from eigvalsh and a scan in log space.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def pad(masks: np.ndarray, width: int) -> tuple[Array, Array]:
    """Index vectors, and which of their entries count. These are made before the clock starts."""
    indices = np.argsort(masks == 0, axis=1, kind="stable")[:, :width]
    return jax.device_put((indices, np.take_along_axis(masks, indices, 1) == 1))


def log_minors(matrix: Array, padded: tuple[Array, Array]) -> Array:
    indices, present = padded
    blocks = matrix[indices[:, :, None], indices[:, None, :]]
    blocks = jnp.where(present[:, :, None] & present[:, None, :], blocks, jnp.eye(indices.shape[1]))
    return 2 * jnp.log(jnp.diagonal(jnp.linalg.cholesky(blocks), axis1=1, axis2=2)).sum(1)


def log_polynomials(matrix: Array, max_size: int) -> Array:
    """log e_k for k = 0, ..., max_size."""

    def step(table: Array, value: Array) -> tuple[Array, None]:
        return table.at[1:].set(jnp.logaddexp(table[1:], value + table[:-1])), None

    start = jnp.full(max_size + 1, -1e30).at[0].set(0.0)
    return lax.scan(step, start, jnp.log(jnp.linalg.eigvalsh(matrix)))[0]


def log_probs(matrix: Array, pi: Array | np.ndarray, padded: tuple[Array, Array]) -> Array:
    normalizer = jax.nn.logsumexp(log_polynomials(matrix, len(pi) - 1) + jnp.log(pi))
    return log_minors(matrix, padded) + jnp.log(pi)[padded[1].sum(1)] - normalizer
