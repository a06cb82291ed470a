"""Fit the model to coordinates, and simulate from a fit."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from numpyro.infer import init_to_value
from scipy import stats
from scipy.spatial import KDTree

from dppdist import GDPP
from dppdist.diagnostics import groups_of, plot_pattern, read_pattern, to_arviz

from ..fitting import as_count, as_generator, as_key, run_nuts, warn_if_unreliable
from .grid import Grid, choose_grid
from .process import kernel, model

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

MAX_POINTS = 1000
_MAX_TABLE = 1.5e8  # cells times sizes, in the sampler's table


def _check_seams(points: np.ndarray, grid: Grid) -> None:
    """Refuse rows of points along opposite edges, which the model would take for close pairs."""
    intensity = len(points) / grid.area
    reach = min(0.3 / np.sqrt(intensity), grid.sides.min() / 2)
    inside = len(KDTree(points).query_pairs(reach))
    joined = KDTree((points - grid.corner) % grid.sides, boxsize=grid.sides)
    across = len(joined.query_pairs(reach)) - inside
    by_chance = intensity**2 * grid.sides.sum() * 2 / 3 * reach**3
    if across > inside and stats.poisson.sf(across - 1, by_chance) < 1e-5:
        raise ValueError(
            f"{across} pairs of points face each other on opposite edges of the window, as when it "
            "is the bounding box of planted rows. The model joins those edges, and would see no "
            "repulsion. Pass the region that was surveyed, or widen the window on each side by "
            "half the distance between rows."
        )


def fit(
    points: Any,
    window: ArrayLike,
    *,
    cells: int | tuple[int, int] | None = None,
    **options: Any,
) -> Any:
    """The posterior of `model`, as ArviZ's container, with the points and the grid in it.

    :param points: coordinates of shape (n, 2), or a frame with the columns x and y.
    :param window: the rectangle that was surveyed, ((xmin, xmax), (ymin, ymax)).
    :param cells: as for `Grid`. By default `choose_grid` decides.
    :param options: for `run_nuts`, such as ``key`` and ``num_samples``.

    >>> from dppdist.models import spatial
    >>> planted = np.mgrid[1:10:2, 1:10:2].reshape(2, -1).T
    >>> result = spatial.fit(planted, ((0, 10), (0, 10)), cells=32, num_samples=100)
    >>> spatial.log_bayes_factor(result) > 3, len(spatial.simulate(result, 5))
    (True, 5)
    """
    import xarray as xr

    coordinates, bounds = read_pattern(points, window)
    if not 2 <= len(coordinates) <= MAX_POINTS:
        raise ValueError(
            f"The model takes from 2 to {MAX_POINTS:,} points, and there are {len(coordinates):,}. "
            "Choose a window that holds so many. The cost grows as the cube of their number."
        )
    grid = choose_grid(coordinates, bounds) if cells is None else Grid(bounds, cells)
    pattern = grid.encode(coordinates)
    _check_seams(coordinates, grid)
    defaults: dict[str, Any] = {
        "num_warmup": 300,
        "num_samples": 1500,
        "init_strategy": init_to_value(values={"count": float(len(coordinates))}),
        "target_accept_prob": 0.9,  # the count's posterior narrows as the repulsion grows
        "log_likelihood": False,  # one pattern is one observation, which LOO cannot leave out
        "dims": {"pattern": ["cell"]},
    }
    groups = groups_of(run_nuts(model, grid, pattern, **(defaults | options)))
    warn_if_unreliable(groups)
    data = {
        "points": (("point", "axis"), coordinates),
        "window": (("axis", "bound"), bounds),
        "cells": ("axis", np.array(grid.shape)),
    }
    constants = xr.Dataset(data, {"axis": ["x", "y"], "bound": ["min", "max"]})
    return to_arviz({**groups, "constant_data": constants}, {"model": "spatial"})


def unpack(fit: Any) -> tuple[np.ndarray, Grid, "xr.Dataset"]:
    """The points, the grid and the posterior."""
    groups = groups_of(fit)
    if fit.attrs.get("model") != "spatial":
        raise ValueError("This is not a fit of a point pattern. Pass what spatial.fit returned.")
    data = groups["constant_data"]
    grid = Grid(data["window"].to_numpy(), tuple(data["cells"].to_numpy()))
    return data["points"].to_numpy(), grid, groups["posterior"]


def _affordable(grid: Grid, num_sizes: int) -> Grid:
    """The grid, or a coarser one. Even for 1,000 points, it has 10 cells to their spacing."""
    share = min(np.sqrt(_MAX_TABLE / (grid.num_cells * num_sizes)), 1.0)
    x, y = (math.ceil(share * cells) for cells in grid.shape)
    return Grid(grid.window, (x, y))


def simulate(
    fit: Any, num_patterns: int = 199, *, key: Array | int | None = None
) -> list[np.ndarray]:
    """Exact posterior predictive patterns, as coordinates of shape (n, 2), each with its own n.

    Each has its own draw of the parameters, and each point is uniform within its cell. A grid
    that would take several gigabytes is replaced by a coarser one. The example is under `fit`.
    """
    _, grid, posterior = unpack(fit)
    rng = as_generator(key)
    total = posterior["count"].size
    draws = np.resize(rng.permutation(total), as_count(num_patterns, "num_patterns", 1))
    count, repulsion, intensity = (
        posterior[name].to_numpy().ravel()[draws] for name in ("count", "repulsion", "intensity")
    )
    # A DPP would tabulate every size up to the number of cells. Its own size varies less than a
    # Poisson count, so those left out here have a chance below 1e-12.
    largest = stats.poisson.isf(1e-12, intensity.max() * grid.area)
    sizes = np.ones(16 * int(largest // 16 + 1))  # rounded up, so that calls share a compilation
    grid = _affordable(grid, len(sizes))
    cells = GDPP(kernel(grid, count, repulsion), sizes).indexed().sample(as_key(key))
    masks = (np.bincount(row[row >= 0], minlength=grid.num_cells) for row in np.asarray(cells))
    return [grid.decode(mask, rng) for mask in masks]


def plot_check(
    fit: Any,
    num_patterns: int = 199,
    *,
    key: Array | int | None = None,
    figure: "Figure | None" = None,
) -> "Figure":
    """`dppdist.diagnostics.plot_pattern` for the fitted points and patterns from `simulate`."""
    points, grid, _ = unpack(fit)
    return plot_pattern(points, simulate(fit, num_patterns, key=key), grid.window, figure=figure)
