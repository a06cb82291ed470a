"""Euclidean distances at the speed of a matrix product, without its cancellation."""

import numpy as np

_CLOSE = 1e-3  # a squared distance below this share of the squared norm has lost three digits


def squared_norms(points: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", points, points)


def distances(x: np.ndarray, y: np.ndarray, y_norms: np.ndarray) -> np.ndarray:
    """The distances (len(x), len(y)), to about 13 digits. ``y_norms`` are squared."""
    from scipy.spatial.distance import cdist

    squares = (-2 * x) @ y.T
    squares += y_norms
    squares += squared_norms(x)[:, None]
    close = (squares.min(0) < _CLOSE * y_norms).nonzero()[0]
    if len(close):
        squares[:, close] = cdist(x, y[close], "sqeuclidean")
    return np.sqrt(squares, out=squares)
