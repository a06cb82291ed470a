"""The exact k-DPP sampler: `prepare` once for a spectrum, then `draw` many times."""

from dppdist.sampling.exact import draw
from dppdist.sampling.tables import Tables, prepare

__all__ = ["Tables", "draw", "prepare"]
