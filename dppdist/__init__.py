"""Determinantal point processes as NumPyro distributions.

Importing the package turns on JAX's 64-bit mode.
"""

import jax

from . import kernels
from .distributions import DPP, GDPP, KDPP
from .encoding import decode, encode, encode_long

jax.config.update("jax_enable_x64", True)

__all__ = ["DPP", "GDPP", "KDPP", "decode", "encode", "encode_long", "kernels"]
