"""Batches of baskets of one group and of similar size, so that a huge one costs only its own batch.

The batches come in few shapes, because each shape is compiled.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .design import MAX_SIZE

_BANDS = np.array([32, 128, 512, 2048, MAX_SIZE])  # the largest size of each


class Batch(NamedTuple):
    rows: np.ndarray
    length: int  # the rows, with padding
    least: int  # the band of sizes
    width: int
    group: int

    @property
    def padded(self) -> np.ndarray:
        return np.resize(self.rows, self.length)


def index_vectors(matrix: sparse.csr_array, width: int) -> np.ndarray:
    """The items of each row, padded with -1."""
    vectors = np.full((matrix.shape[0], width), -1, np.int32)
    vectors[np.arange(width) < np.diff(matrix.indptr)[:, None]] = matrix.indices
    return vectors


def _round_up(count: int, steps_per_octave: int = 1) -> int:
    step = max((1 << count.bit_length()) // (2 * steps_per_octave), 1)
    return -(-count // step) * step


def batches(
    sizes: np.ndarray, groups: np.ndarray, max_size: int, entries: int, one_shape: bool = False
) -> Iterator[Batch]:
    """Cover the rows in their order. A batch's index vectors have at most about ``entries``.

    With ``one_shape``, all the batches of a band have the same shape.
    """
    bands = np.searchsorted(_BANDS, sizes)
    for band in np.unique(bands):
        rows = np.flatnonzero(bands == band)
        least = int(_BANDS[band - 1]) + 1 if band else 0
        largest = max(int(sizes[rows].max()), 4)
        width = min(_round_up(largest, 4 if band else 1), max_size)
        by_group = pd.Series(rows).groupby(groups[rows]).indices
        most = min(_round_up(max(map(len, by_group.values()))), _round_up(entries // width))
        for group, places in by_group.items():
            count = most
            while not one_shape and count >= 16 * len(places):
                count //= 16
            for part in np.array_split(rows[places], -(-len(places) // count)):
                yield Batch(part, count, least, width, int(group))
