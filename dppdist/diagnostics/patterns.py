"""Point patterns in a rectangle, and their distances against those of simulated patterns."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import spatial, stats

from .predictive import check_prob

if TYPE_CHECKING:
    import pandas as pd

_RADII = 60
_SPACINGS = 2.5  # the default reach of the L-function. Repulsion has faded well before that


def _read_window(window: ArrayLike) -> np.ndarray:
    try:
        bounds = np.asarray(window, float).reshape(2, 2)
    except (TypeError, ValueError):
        bounds = np.zeros((2, 2))
    if not (np.isfinite(bounds).all() and (bounds[:, 0] < bounds[:, 1]).all()):
        raise ValueError(
            "window must be a rectangle ((xmin, xmax), (ymin, ymax)) of finite numbers, with each "
            f"minimum below its maximum, but is {window!r}."
        )
    return bounds


def _coordinates(points: Any) -> tuple[np.ndarray, float]:
    """Floats of shape (n, 2), and the relative precision that they came in."""
    import pandas as pd

    if isinstance(points, Mapping | pd.DataFrame):
        frame = pd.DataFrame(points)
        names = [str(name).lower() for name in frame.columns]
        if {"x", "y"} <= set(names):
            frame = frame.iloc[:, [names.index("x"), names.index("y")]]
        points = frame.mask(frame.isna()).to_numpy(na_value=np.nan) if frame.size else frame
    advice = "points must be numbers of shape (n, 2), or a frame with the columns x and y"
    try:
        given = np.ma.asarray(points)
        values = given.astype(float, casting="unsafe" if given.dtype.kind in "OU" else "same_kind")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{advice}: {error}") from error
    if values.shape[1:] != (2,) and values.shape != (0,):
        raise ValueError(f"{advice}, but has the shape {values.shape}.")
    eps = np.finfo(given.dtype if given.dtype.kind == "f" else float).eps
    return np.array(np.ma.filled(values, np.nan)).reshape(-1, 2), float(eps)


def read_pattern(points: Any, window: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Checked coordinates of shape (n, 2), and the window as [[xmin, xmax], [ymin, ymax]].

    ``points`` is an array, or a frame with the columns x and y or with just two columns. ``window``
    may also be flat. A point that is missing or outside is an error, and is never dropped.

    >>> read_pattern({"y": [2, 4], "x": [1, 3]}, (0, 5, 0, 5))[0].tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """
    bounds, (values, eps) = _read_window(window), _coordinates(points)
    missing = np.flatnonzero(~np.isfinite(values).all(1))
    if len(missing):
        raise ValueError(
            f"{len(missing)} of the points have a NaN or infinite coordinate, first row "
            f"{missing[0]}. Fill in those rows or drop them."
        )
    inside = values.clip(*bounds.T)
    # A point on the edge may have been rounded across it.
    outside = np.flatnonzero((np.abs(values - inside) > eps * np.abs(inside)).any(1))
    if len(outside):
        raise ValueError(
            f"{len(outside)} of the points lie outside the window {bounds.tolist()}, first row "
            f"{outside[0]} at {values[outside[0]].tolist()}. The window is ((xmin, xmax), "
            "(ymin, ymax)): enlarge it, or drop those rows."
        )
    return inside, bounds


def _sums_up_to(radii: np.ndarray, distances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    bins = np.searchsorted(radii, distances)
    return np.bincount(bins, weights, len(radii) + 1)[:-1].cumsum()


def _nearest_distances(points: np.ndarray) -> np.ndarray:
    return spatial.KDTree(points).query(points, 2)[0][:, 1]


def _nearest_neighbour(points: np.ndarray, bounds: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """G(r) by Kaplan-Meier: a neighbour further than the edge may hide a nearer one outside."""
    to_edge = np.minimum(points - bounds[:, 0], bounds[:, 1] - points).min(1)
    nearest = _nearest_distances(points)
    seen, followed = nearest <= to_edge, np.minimum(nearest, to_edge)
    order = np.lexsort((~seen, followed))
    hazards = seen[order] / np.arange(len(points), 0, -1)
    survival = np.append(1.0, np.cumprod(1 - hazards))
    return 1 - survival[np.searchsorted(followed[order], radii, side="right")]


def _centred_l(points: np.ndarray, bounds: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """L(r) - r. A pair is weighted by the inverse of the area in which its shift could be seen."""
    sides, count = np.ptp(bounds, axis=1), len(points)
    pairs = spatial.KDTree(points).query_pairs(radii[-1] * (1 + 1e-9), output_type="ndarray")
    shifts = np.abs(points[pairs[:, 0]] - points[pairs[:, 1]])
    weights = 2 * sides.prod() ** 2 / (sides - shifts).prod(1) / max(count * (count - 1), 1)
    return np.sqrt(_sums_up_to(radii, np.hypot(*shifts.T), weights) / np.pi) - radii


@dataclasses.dataclass(frozen=True)
class Envelope:
    """A curve of the observed pattern, and a global envelope of the simulated ones.

    ``table`` has a row for each distance: ``observed``, the simulations' mean (``predicted``),
    ``low`` and ``high``. A pattern from the simulations' law stays inside at all distances at once
    with probability ``prob``. ``p_value`` is that of the whole curve.
    """

    table: "pd.DataFrame"
    p_value: float
    prob: float


def _global_envelope(curves: np.ndarray, radii: np.ndarray, prob: float) -> Envelope:
    """By extreme rank length (Myllymäki et al., 2017). The first curve is the observed one."""
    import pandas as pd

    ranks = stats.rankdata(curves, axis=0)
    extremes = np.sort(np.minimum(ranks, len(curves) + 1 - ranks), axis=1)
    order = np.unique(extremes, axis=0, return_inverse=True)[1].ravel()
    p_values = stats.rankdata(order, "max") / len(curves)
    usual = curves[p_values > 1 - prob + 1e-12]
    columns = {
        "observed": curves[0],
        "predicted": curves[1:].mean(0),
        "low": usual.min(0),
        "high": usual.max(0),
    }
    return Envelope(pd.DataFrame(columns, pd.Index(radii, name="r")), float(p_values[0]), prob)


def _read_radii(radii: ArrayLike | None, reach: float, bounds: np.ndarray) -> np.ndarray:
    limit = np.ptp(bounds, axis=1).min() / 2
    if radii is None:
        return np.linspace(0, min(reach, limit), _RADII + 1)
    values = np.unique(np.asarray(radii, float))
    if not (len(values) and values[0] >= 0 and values[-1] <= limit):
        raise ValueError(f"radii must lie from 0 to {limit:g}, half the window's shorter side.")
    return values


def _check(
    curve: Callable[..., np.ndarray],
    spacings: float,
    observed: Any,
    simulated: Iterable[Any],
    window: ArrayLike,
    radii: ArrayLike | None,
    prob: float,
) -> Envelope:
    check_prob(prob)
    points, bounds = read_pattern(observed, window)
    if len(points) < 2:
        raise ValueError(f"Distances need at least 2 observed points, and there are {len(points)}.")
    patterns = [points, *(read_pattern(pattern, bounds)[0] for pattern in simulated)]
    needed = int(np.ceil(1 / (1 - prob) - 1e-9)) - 1
    if len(patterns) <= needed:
        raise ValueError(
            f"An envelope of probability {prob} needs at least {needed} simulated patterns, and "
            f"there are {len(patterns) - 1}. Pass a list of them, such as 199."
        )
    spacing = np.sqrt(np.ptp(bounds, axis=1).prod() / len(points))
    distances = _read_radii(radii, spacings * spacing, bounds)
    curves = np.array([curve(pattern, bounds, distances) for pattern in patterns])
    return _global_envelope(curves, distances, prob)


def check_nearest_neighbours(
    observed: Any,
    simulated: Iterable[Any],
    window: ArrayLike,
    *,
    radii: ArrayLike | None = None,
    prob: float = 0.95,
) -> Envelope:
    """G(r), the share of points with a neighbour within r, corrected for the window's edge.

    :param observed: coordinates, as `read_pattern` takes them.
    :param simulated: a list of such patterns. Spread points that were drawn on a grid uniformly
        over their cells first, or their distances will come in steps.

    >>> lattice = np.mgrid[0.1:1:0.2, 0.1:1:0.2].reshape(2, -1).T
    >>> uniform = np.random.default_rng(0).random((99, 25, 2))
    >>> check_nearest_neighbours(lattice, uniform, (0, 1, 0, 1)).p_value
    0.01
    """
    return _check(_nearest_neighbour, _SPACINGS / 2, observed, simulated, window, radii, prob)


def check_l_function(
    observed: Any,
    simulated: Iterable[Any],
    window: ArrayLike,
    *,
    radii: ArrayLike | None = None,
    prob: float = 0.95,
) -> Envelope:
    """L(r) - r, which is 0 for a Poisson process, and below 0 where points repel.

    L is √(K / π), for Ripley's K with the translation correction. The rest is as for
    `check_nearest_neighbours`.

    >>> uniform = np.random.default_rng(0).random((100, 25, 2))
    >>> check_l_function(uniform[0], uniform[1:], (0, 1, 0, 1)).p_value > 0.05
    True
    """
    return _check(_centred_l, _SPACINGS, observed, simulated, window, radii, prob)
