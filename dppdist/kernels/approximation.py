"""Low-rank approximation by pivoted Cholesky."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from .._numerics.batching import WORKSPACE, over_batch
from .._numerics.derivatives import attach
from .._numerics.determinants import pad_with_identity
from .._numerics.pivoting import pivoted_cholesky
from .._numerics.rank import asymmetry_allowed
from .._numerics.tracing import compiled, eagerly, is_concrete
from . import checks
from .low_rank import LowRank
from .structure import Structure


class Approximation(LowRank):
    """A `LowRank` kernel that misses the trace of the original by ``trace_error``."""

    trace_error: Array

    def __init__(self, factor: Array, trace_error: Array) -> None:
        super().__init__(factor)
        self.trace_error = trace_error


@compiled
def _factorize(kernel: Structure, tol: Array, *, width: int) -> tuple[Array, Array, Array, Array]:
    """The factor, its rank, the trace error, and whether the entries read suit a kernel."""
    items = jnp.arange(kernel.num_items)

    def factorize(one: Structure) -> tuple[Array, Array, Array, Array]:
        fixed = lax.stop_gradient(one)
        diagonal = fixed._diagonal()
        pivoted = pivoted_cholesky(
            lambda j: fixed._block((), j[None], items)[0], diagonal, width, one.eps, tol
        )
        # Derivatives are those of the same factor written in closed form, with the pivots held.
        present, pivots = pivoted.pivots >= 0, jnp.maximum(pivoted.pivots, 0)
        border = jnp.where(present[:, None], one._block((), pivots, items), 0.0)
        corner = pad_with_identity(border[:, pivots], present)
        proxy = solve_triangular(jnp.linalg.cholesky(corner), border, lower=True)

        slack = asymmetry_allowed(one.eps) * diagonal.max()
        valid = jnp.isfinite(diagonal.sum() + pivoted.rows.sum())
        if not one._trusted:
            valid &= (pivoted.dropped.max() <= slack) & (jnp.abs(corner - corner.T).max() <= slack)
        error = pivoted.residual.sum() + pivoted.dropped.sum()
        return attach(pivoted.rows, proxy).T, pivoted.rank, error, valid

    return over_batch(factorize, kernel, kernel._batch_ndim, WORKSPACE)


def approximate(kernel: Structure, tol: float, max_rank: int | None) -> Approximation:
    allowed = checks.require_sign(checks.as_floats(tol, "tol"), "tol")
    if max_rank is not None:
        width = min(checks.as_count(max_rank, "max_rank", least=1), kernel.max_rank)
    elif is_concrete(kernel, allowed):
        width = min(64, kernel.max_rank)
    else:
        raise ValueError("low_rank needs max_rank under tracing, to fix the shape of the factor.")
    while True:
        if width * kernel.num_items > checks.MAX_DENSE**2:
            raise ValueError(
                f"A factor of {kernel.num_items:,} x {width:,} is past the limit of "
                f"{checks.MAX_DENSE**2:,} entries. Raise tol, or pass a smaller max_rank."
            )
        factor, rank, error, valid = _factorize(kernel, allowed, width=width)
        factor = checks.require(
            valid,
            factor,
            lambda: "The kernel has NaN, is not symmetric, or is not positive semidefinite.",
        )
        if max_rank is not None:
            return Approximation(factor, error)
        used = int(np.asarray(rank).max())
        if used < width or width == kernel.max_rank or np.asarray(error).max() <= tol:
            with eagerly():
                return Approximation(factor[..., : max(used, 1)], error)
        width = min(2 * width, kernel.max_rank)
