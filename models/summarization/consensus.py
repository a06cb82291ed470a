"""The summary that agrees best with many drawn ones.

The mode of a SeqGDPP is a poor summary: it fills whole segments, where only one subset of that size
competes. A summary is judged by how it matches a person's, so this one is chosen to match the
model's own draws.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_REACH = 12  # in shots: the furthest partner


def _match_weights(features: np.ndarray) -> np.ndarray:
    """(N, 2 reach + 1): Tanimoto's similarity to each shot nearby, fading with the distance.

    On tags, that similarity is the intersection over union.
    """
    padded = np.pad(features, ((_REACH, _REACH), (0, 0)))
    shared = np.einsum("nd,ndw->nw", features, sliding_window_view(padded, 2 * _REACH + 1, axis=0))
    norms = sliding_window_view(np.square(padded).sum(1), 2 * _REACH + 1)
    union = norms + norms[:, _REACH, None] - shared
    alike = np.divide(shared, union, out=np.ones(union.shape), where=union > 0).clip(0)
    return alike * (1 - np.abs(np.arange(-_REACH, _REACH + 1)) / (_REACH + 1))


def consensus(draws: np.ndarray, features: np.ndarray, length: int) -> np.ndarray:
    """A mask of ``length`` shots, from boolean masks (S, N) and features (N, D).

    Each step takes the shot whose best free partners, one in each draw, weigh most, and uses those
    partners up.
    """
    weights = _match_weights(features).astype(np.float32)
    free = np.pad(draws.T, ((_REACH, _REACH), (0, 0)))
    near = sliding_window_view(free, 2 * _REACH + 1, axis=0).swapaxes(1, 2)

    def gains_of(rows: slice) -> np.ndarray:
        return (near[rows] * weights[rows, :, None]).max(1).sum(1, dtype=float)

    gains = np.concatenate([gains_of(slice(i, i + 256)) for i in range(0, len(weights), 256)])
    ties = 1e-6 * gains  # these decide once the draws are used up
    chosen = np.zeros(len(weights), bool)
    for _ in range(length):
        shot = int(np.where(chosen, -1, gains + ties).argmax())
        chosen[shot] = True
        offers = near[shot] * weights[shot, :, None]
        matched = np.flatnonzero(offers.any(0))
        free[shot + offers.argmax(0)[matched], matched] = False
        touched = slice(max(shot - 2 * _REACH, 0), shot + 2 * _REACH + 1)
        gains[touched] = gains_of(touched)
    return chosen
