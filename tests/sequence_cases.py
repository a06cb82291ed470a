"""Small sequential models, with their enumerated laws."""

import jax
import numpy as np
from cases import gram
from reference import all_masks
from sequence_reference import sequence_law

from dppdist import SeqDPP, SeqGDPP, kernels

KEY, LENGTHS, N = jax.random.key(0), (3, 1, 3), 7
MASKS, RNG = all_masks(N), np.random.default_rng(0)
FULL, OTHER = gram(RNG, N), gram(RNG, N)
FACTOR = RNG.normal(size=(N, 2))
THIN = FACTOR @ FACTOR.T  # a choice lowers the rank of the next segment
COPIES = [0, 1, 0, 1, 2, 3, 2]
TWINS = FULL[np.ix_(COPIES, COPIES)]  # within a segment, and across two
GRADED = FULL * np.outer(*2 * [[30, 1e-2, 1e-3, 1, 1e-3, 20, 1e-2]])  # too hard for traces
MATRICES = np.stack([FULL, THIN, TWINS, GRADED])
SHIFT = np.array([0.4, -0.3, 0.1])


def mixture():
    d = SeqGDPP([FULL, kernels.LowRank(FACTOR)], LENGTHS, 3, 0.3, weights=[0.3, 0.7])
    return d, sequence_law([FULL, THIN], LENGTHS, 3, 0.3, weights=[0.3, 0.7])


def exact():
    d = SeqGDPP(FULL, LENGTHS, 3, 0.5, size_shift=SHIFT, exact_total=True)
    return d, sequence_law(FULL, LENGTHS, 3, 0.5, SHIFT, exact=True)


def plain():
    return SeqDPP(TWINS, LENGTHS), sequence_law(TWINS, LENGTHS)
