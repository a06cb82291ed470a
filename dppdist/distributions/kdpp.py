"""The DPP of a fixed size."""

from numpy.typing import ArrayLike

from ..kernels import Kernel
from ..kernels.coercion import as_structure
from . import weights
from .gdpp import GDPP


class KDPP(GDPP):
    """P(S) = det L_S / e_k(L), over the subsets of exactly ``k`` items.

    ``k`` may be batched and traced. For a traced ``k``, a ``max_size`` saves work. The rest is as
    for `GDPP`.

    >>> print(KDPP([[1, 0, 0], [0, 2, 0], [0, 0, 5]], 1).mean.round(3))
    [0.125 0.25  0.625]
    """

    def __init__(
        self,
        kernel: Kernel | ArrayLike,
        k: ArrayLike,
        *,
        max_size: int | None = None,
        available: ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        structure = as_structure(kernel)
        sizes = weights.from_count(k, structure, weights.size_limit(structure, max_size))
        self._assemble(structure, sizes, available, validate_args)
