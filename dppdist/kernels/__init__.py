"""Kernels: what L is. An (..., N, N) array is accepted wherever a kernel is."""

from .base import Kernel
from .dense import Dense, from_marginal, nearest_psd
from .kronecker import Kronecker
from .low_rank import LowRank
from .pairwise import Pairwise
from .spectral import Spectral
from .stationary import RBF, Matern

__all__ = [
    "RBF",
    "Dense",
    "Kernel",
    "Kronecker",
    "LowRank",
    "Matern",
    "Pairwise",
    "Spectral",
    "from_marginal",
    "nearest_psd",
]
