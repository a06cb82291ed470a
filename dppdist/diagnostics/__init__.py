"""Evidence that a chain has mixed. ArviZ and matplotlib are imported when they are used."""

from .coupling import CouplingBound, coupling_bound
from .exact import ExactMixing, exact_mixing
from .path_coupling import path_coupling_bound
from .plots import plot_marginals, plot_total_variation
from .report import MixingReport, mixing_report

__all__ = [
    "CouplingBound",
    "ExactMixing",
    "MixingReport",
    "coupling_bound",
    "exact_mixing",
    "mixing_report",
    "path_coupling_bound",
    "plot_marginals",
    "plot_total_variation",
]
