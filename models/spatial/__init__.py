"""Point patterns in a rectangle: how dense they are, and how far their points repel."""

from .evidence import log_bayes_factor
from .grid import Grid, choose_grid
from .inference import fit, plot_check, simulate
from .process import kernel, model

__all__ = [
    "Grid",
    "choose_grid",
    "fit",
    "kernel",
    "log_bayes_factor",
    "model",
    "plot_check",
    "simulate",
]
