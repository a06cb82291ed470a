"""From coordinates to the cells of a grid, and back."""

import dataclasses
import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from dppdist.diagnostics import read_pattern

MAX_CELLS = 1024  # along one side
_USUAL_CELLS = 128
_CELLS_BETWEEN_POINTS = 10


@dataclasses.dataclass(frozen=True, init=False)
class Grid:
    """Equal cells over ``window``, ((xmin, xmax), (ymin, ymax)).

    ``cells`` is their number along the longer side, or a pair for x and y. Cell i · shape[1] + j is
    the i-th along x and the j-th along y.

    >>> grid = Grid(((0, 4), (0, 2)), 4)
    >>> grid.shape, grid.encode([[0.5, 1.5], [4, 2]]).tolist()
    ((4, 2), [0, 1, 0, 0, 0, 0, 0, 1])
    """

    window: tuple[tuple[float, ...], ...]
    shape: tuple[int, ...]

    def __init__(self, window: ArrayLike, cells: int | tuple[int, int]) -> None:
        bounds, counts = read_pattern([], window)[1], np.ravel(cells).tolist()
        if len(counts) not in (1, 2) or not all(
            isinstance(count, numbers.Integral) and 1 <= int(count) <= MAX_CELLS for count in counts
        ):
            raise ValueError(
                f"cells must be a whole number from 1 to {MAX_CELLS}, or a pair, but is {cells!r}."
            )
        if len(counts) == 1:
            sides = np.ptp(bounds, axis=1)
            counts = [max(round(counts[0] * side / sides.max()), 1) for side in sides]
        object.__setattr__(self, "window", tuple(map(tuple, bounds.tolist())))
        object.__setattr__(self, "shape", tuple(counts))

    @property
    def sides(self) -> np.ndarray:
        return np.ptp(self.window, axis=1)

    @property
    def corner(self) -> np.ndarray:
        return np.min(self.window, axis=1)

    @property
    def cell_sides(self) -> np.ndarray:
        return self.sides / self.shape

    @property
    def area(self) -> float:
        return float(self.sides.prod())

    @property
    def num_cells(self) -> int:
        return self.shape[0] * self.shape[1]

    def _cells_of(self, points: np.ndarray) -> np.ndarray:
        places = ((points - self.corner) / self.cell_sides).astype(int)
        return np.ravel_multi_index(tuple(places.T), self.shape, mode="clip")

    def encode(self, points: Any) -> np.ndarray:
        """The mask of the cells that hold a point. Two points in one cell are an error."""
        coordinates = read_pattern(points, self.window)[0]
        cells = self._cells_of(coordinates)
        counts = np.bincount(cells, minlength=self.num_cells)
        if counts.max() > 1:
            enough = _separating(coordinates, self.window, min(max(self.shape) + 1, MAX_CELLS))
            first, second = np.flatnonzero(cells == counts.argmax())[:2]
            raise ValueError(
                f"The points in rows {first} and {second} share a cell of the {self.shape[0]} x "
                f"{self.shape[1]} grid, and a cell holds at most one. Use cells="
                f"{max(enough.shape)}, which separates all points, or leave the choice to "
                "choose_grid."
            )
        return counts.astype(np.int32)

    def decode(self, mask: ArrayLike, rng: np.random.Generator) -> np.ndarray:
        """Coordinates of shape (n, 2): a uniform point in each cell of ``mask`` that is 1."""
        cells = np.asarray(mask)
        if cells.shape != (self.num_cells,) or not ((cells == 0) | (cells == 1)).all():
            raise ValueError(f"mask must be a zero or a one for each of {self.num_cells} cells.")
        places = np.argwhere(cells.reshape(self.shape))
        return self.corner + (places + rng.random(places.shape)) * self.cell_sides


def _separating(points: np.ndarray, window: ArrayLike, least: int) -> Grid:
    """Every size is tried, since a line may fall between a close pair even on a coarse grid."""
    distinct = len(np.unique(points, axis=0)) == len(points)
    for cells in range(least, MAX_CELLS + 1) if distinct else ():
        grid = Grid(window, cells)
        if len(np.unique(grid._cells_of(points))) == len(points):
            return grid
    distances, neighbours = KDTree(points).query(points, 2)
    row = distances[:, 1].argmin()
    first, second = sorted([row, *(other for other in neighbours[row] if other != row)][:2])
    gap = f"only {distances[row, 1]:.3g} apart" if distinct else "exact duplicates"
    raise ValueError(
        f"No grid of up to {MAX_CELLS} cells a side gives each point its own cell: rows {first} "
        f"and {second}, at {points[row].tolist()}, are {gap}. If they are one point recorded "
        "twice, drop one. If rounding joined them, move them at random within that rounding."
    )


def choose_grid(points: Any, window: ArrayLike) -> Grid:
    """The coarsest grid that gives each point its own cell, and resolves their mean spacing.

    It has at least 128 cells along the longer side.

    >>> choose_grid([[0.2, 0.2], [1.5, 0.5]], ((0, 2), (0, 1))).shape
    (128, 64)
    """
    coordinates, bounds = read_pattern(points, window)
    sides = np.ptp(bounds, axis=1)
    resolving = _CELLS_BETWEEN_POINTS * np.sqrt(len(coordinates) * sides.max() / sides.min())
    return _separating(coordinates, bounds, int(np.clip(resolving, _USUAL_CELLS, MAX_CELLS)))
