"""Determinantal point processes as NumPyro distributions.

Importing the package turns on JAX's 64-bit mode.
"""

import jax
import numpyro  # noqa: F401  ArviZ 1.x registers it lazily, and a submodule would then load twice

from . import kernels, selection
from .distributions import DPP, GDPP, KDPP, SeqDPP, SeqGDPP
from .encoding import decode, encode, encode_long

jax.config.update("jax_enable_x64", True)

__all__ = [
    "DPP",
    "GDPP",
    "KDPP",
    "SeqDPP",
    "SeqGDPP",
    "decode",
    "encode",
    "encode_long",
    "kernels",
    "selection",
]
