"""Evidence that a chain has mixed or a model fits, and fits on disk.

ArviZ and matplotlib are imported when they are used.
"""

from .containers import groups_of, load_fit, save_fit, to_arviz
from .coupling import CouplingBound, coupling_bound
from .exact import ExactMixing, exact_mixing
from .path_coupling import path_coupling_bound
from .pattern_plots import plot_pattern
from .patterns import Envelope, check_l_function, check_nearest_neighbours, read_pattern
from .plots import plot_marginals, plot_total_variation
from .predictive import check_item_rates, check_pair_rates, check_sizes
from .predictive_plots import plot_item_rates, plot_pair_rates, plot_sizes
from .report import MixingReport, mixing_report

__all__ = [
    "CouplingBound",
    "Envelope",
    "ExactMixing",
    "MixingReport",
    "check_item_rates",
    "check_l_function",
    "check_nearest_neighbours",
    "check_pair_rates",
    "check_sizes",
    "coupling_bound",
    "exact_mixing",
    "groups_of",
    "load_fit",
    "mixing_report",
    "path_coupling_bound",
    "plot_item_rates",
    "plot_marginals",
    "plot_pair_rates",
    "plot_pattern",
    "plot_sizes",
    "plot_total_variation",
    "read_pattern",
    "save_fit",
    "to_arviz",
]
