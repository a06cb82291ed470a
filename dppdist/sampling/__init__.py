"""The exact k-DPP sampler: `prepare` once for a spectrum, then `draw` many times."""

from .exact import Tables, draw, prepare

__all__ = ["Tables", "draw", "prepare"]
