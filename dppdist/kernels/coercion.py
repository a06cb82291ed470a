"""Whatever a user passes as a kernel, as a structure."""

from numpy.typing import ArrayLike

from .base import Kernel
from .dense import Dense
from .pairwise import Custom
from .structure import Structure


def as_structure(kernel: Kernel | ArrayLike) -> Structure:
    if isinstance(kernel, Structure):
        return kernel
    return Custom(kernel) if isinstance(kernel, Kernel) else Dense(kernel)
