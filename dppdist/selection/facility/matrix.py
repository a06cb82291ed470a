"""Costs held as a matrix."""

import numpy as np

from ...kernels.checks import first_fault
from .costs import Costs, Test, pieces

_MIN_SCREENED = 500_000  # a matrix with fewer entries stays in the processor's cache
_LEVELS = 32_760  # a little under the range of 16 bits


class _Coarse:
    """The matrix in 16 bits, which gives upper bounds on the gains from a quarter of the bytes."""

    def __init__(self, matrix: np.ndarray, block_rows: int) -> None:
        # The range affects only the speed. A few huge entries must not flatten all the others.
        sample = np.abs(matrix[:: len(matrix) // 32 + 1, :: matrix.shape[1] // 32 + 1], dtype=float)
        sample = np.sort(sample[sample != 0])
        self.top = min(2 * sample[-1], 16 * sample[len(sample) // 2]) if len(sample) else 0.0
        self.usable, self.signed = bool(1e-30 < self.top < 1e30), False
        self.levels = np.empty(matrix.shape, np.int16)
        self.block_rows = block_rows
        self.tops = np.full(matrix.shape[1], _LEVELS, np.float32)

    def store(self, rows: slice, block: np.ndarray) -> None:
        if self.usable:
            scaled = block.astype(np.float32)
            scaled *= np.float32(_LEVELS / self.top)
            least = scaled.min()
            self.usable, self.signed = bool(least >= -_LEVELS), self.signed or bool(least < 0)
            self.levels[rows] = np.minimum(scaled, self.tops, out=scaled)

    def screen(self, nearest: np.ndarray) -> Test:
        within = np.minimum(nearest, self.top)
        # Raised by more than any entry was. The cast to integers rounds towards zero.
        ceiling = (within * (_LEVELS / self.top) + (1.01 + self.signed)).astype(np.int16)
        wide = np.int32 if len(nearest) < 2**16 else np.int64
        total, beyond = ceiling.sum(dtype=np.int64), (nearest - within).sum()

        def sums(sites: np.ndarray) -> np.ndarray:
            block = self.levels.take(sites, 0)
            return np.minimum(block, ceiling, out=block).sum(1, dtype=wide)

        def screen(sites: np.ndarray) -> np.ndarray:
            paid = np.concatenate([sums(part) for part in pieces(sites, self.block_rows)])
            return (total - paid) * (self.top / _LEVELS) + beyond

        return screen


class Matrix(Costs):
    """A matrix of any real dtype and layout. ``search`` prepares it for a greedy search."""

    def __init__(self, matrix: np.ndarray, search: bool) -> None:
        super().__init__(*matrix.shape)
        is_large = matrix.size >= _MIN_SCREENED
        self.matrix = matrix if is_large else np.ascontiguousarray(matrix, float)
        self.totals = np.empty(self.num_sites)
        with np.errstate(all="ignore"):
            self.coarse = _Coarse(matrix, 4 * self.block_rows) if search and is_large else None
            for start in range(0, self.num_sites, self.block_rows):
                rows = slice(start, start + self.block_rows)
                block = np.asarray(self.matrix[rows], float)
                if self.coarse is not None:
                    self.coarse.store(rows, block)
                self.totals[rows] = block @ self.ones
        self._require_finite()

    def _require_finite(self) -> None:
        if np.isfinite(self.totals).all():
            return
        bad = ~np.isfinite(self.matrix)
        fault = f"has {first_fault(self.matrix, bad)}" if bad.any() else "its sums overflow"
        raise ValueError(
            f"dissimilarity must be finite, but {fault}. To keep a site from standing for an "
            "item, give that pair a large cost, such as a million times the others."
        )

    def block(self, sites: np.ndarray, items: np.ndarray | None = None) -> np.ndarray:
        return np.asarray(self.matrix[sites if items is None else np.ix_(sites, items)], float)

    def tests(self, nearest: np.ndarray | None) -> list[Test]:
        if nearest is None:
            return [lambda sites: -self.totals[sites]]
        if self.coarse is None or not self.coarse.usable:
            return super().tests(nearest)
        return [self.coarse.screen(nearest), *super().tests(nearest)]
