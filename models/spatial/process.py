"""A stationary DPP on a grid, with L = c exp(-r² / (2ℓ²)).

The scale c and the lengthscale ℓ are poor parameters: c grows exponentially with the repulsion, and
depends on the cell size. In the plane, with t = log(1 + 2πℓ² c / cell area),

    intensity = t / (2πℓ²)        repulsion² = 1 - (1 - exp(-t)) / t

where repulsion² is the number of neighbours that each point keeps away. The model inverts these.

The window's opposite edges are joined. Otherwise nothing would push back on the points near an
edge, the model would crowd them there, and strong repulsion would be underestimated.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from dppdist import DPP, kernels

if TYPE_CHECKING:  # so that a copy of this file runs anywhere
    from .grid import Grid

# No DPP exceeds 1. At 0.97, t is 17, and L's eigenvalues stay far above their rounding errors.
MAX_REPULSION = 0.97
LOG_COUNT_PRIOR = np.log(100.0), 2.5  # mean and standard deviation: from 1 point to 10,000


def _crowding(repulsion: Array) -> Array:
    """t, by Newton's method from a guess that is right at both ends."""
    missing = jnp.maximum(repulsion**2, 1e-12)
    t = missing * (2 - missing) / (1 - missing)
    for _ in range(3):
        t -= (t * (1 - missing) + jnp.expm1(-t)) / (-jnp.expm1(-t) - missing)
    return t


def _ring_eigenvalues(cells: int, lengthscale: Array) -> Array:
    """Of the Gaussian kernel on a ring of cells, with a unit diagonal and ℓ measured in cells."""
    # The aliases make the kernel the identity once ℓ falls below a cell.
    frequencies = 2 * np.pi * (np.fft.fftfreq(cells) + np.arange(-8, 9)[:, None])
    values = jnp.exp(-((lengthscale[..., None, None] * frequencies) ** 2) / 2).sum(-2)
    return values / values.mean(-1, keepdims=True)


def _ring_eigenvectors(cells: int) -> np.ndarray:
    """The Hartley basis, which diagonalizes every stationary kernel on a ring."""
    angles = 2 * np.pi / cells * (np.outer(np.arange(cells), np.arange(cells)) % cells)
    return (np.cos(angles) + np.sin(angles)) / np.sqrt(cells)


@partial(jax.jit, static_argnums=0)
def _eigenvalues(grid: Grid, count: Array, repulsion: Array) -> tuple[Array, Array]:
    """Those of the two factors of L. The first carries the scale."""
    t = _crowding(repulsion)
    lengthscale = jnp.sqrt(t * grid.area / (2 * np.pi * count))
    scale = count / grid.num_cells * jnp.expm1(t) / t
    x, y = (_ring_eigenvalues(grid.shape[i], lengthscale / grid.cell_sides[i]) for i in (0, 1))
    return scale[..., None] * x, y


def kernel(grid: Grid, count: ArrayLike, repulsion: ArrayLike) -> kernels.Kernel:
    """The kernel whose DPP has about ``count`` points, and a ``repulsion`` from 0 to 0.97.

    Both may be batched. Nothing is decomposed, since the spectrum is known.

    >>> from dppdist.models.spatial import Grid
    >>> kernel(Grid(((0, 1), (0, 1)), 32), 20.0, 0.8).num_items
    1024
    """
    if not any(isinstance(value, jax.core.Tracer) for value in (count, repulsion)):
        count, repulsion = np.asarray(count, float), np.asarray(repulsion, float)
        if not np.all((count > 0) & (repulsion >= 0) & (repulsion <= MAX_REPULSION)):
            raise ValueError(f"count must be positive, and repulsion from 0 to {MAX_REPULSION}.")
    x, y = _eigenvalues(grid, count, repulsion)
    return kernels.Kronecker(
        kernels.Spectral(x, _ring_eigenvectors(grid.shape[0])),
        kernels.Spectral(y, _ring_eigenvectors(grid.shape[1])),
    )


def model(grid: Grid, pattern: ArrayLike | None = None) -> None:
    """The NumPyro model for ``pattern``, a mask over the cells from ``grid.encode(points)``.

    ``repulsion`` runs from 0, a Poisson process, to 1, the most regular DPP. ``intensity`` is in
    points per unit of area. ``range`` is in units of length: each point keeps away as many
    neighbours as a disc of that radius would hold. No prior depends on the units or on the grid.

    >>> from dppdist.models.spatial import Grid
    >>> grid = Grid(((0, 1), (0, 1)), 32)
    >>> fixed = numpyro.handlers.substitute(model, {"count": 20.0, "probit": 1.0})
    >>> sites = numpyro.handlers.trace(fixed).get_trace(grid, grid.encode([[0.2, 0.3]]))
    >>> round(float(sites["range"]["value"]), 2)
    0.1
    """
    count = numpyro.sample("count", dist.LogNormal(*LOG_COUNT_PRIOR))
    # A uniform prior. The posterior often piles up at one end, where NUTS mixes better this way.
    probit = numpyro.sample("probit", dist.Normal())
    repulsion = numpyro.deterministic("repulsion", MAX_REPULSION * dist.Normal().cdf(probit))
    numpyro.sample("pattern", DPP(kernel(grid, count, repulsion)), obs=pattern)

    # ``count`` is the mean in the limit of small cells and a large window. This one is exact.
    odds = jnp.outer(*_eigenvalues(grid, count, repulsion))
    intensity = numpyro.deterministic("intensity", jnp.sum(odds / (1 + odds)) / grid.area)
    numpyro.deterministic("range", repulsion / jnp.sqrt(np.pi * intensity))
