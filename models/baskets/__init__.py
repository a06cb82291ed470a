"""Shopping baskets: how popular each item is, which items are substitutes, and what comes next."""

from .data import Baskets, from_lists, from_masks, from_table
from .design import Design
from .inference import fit
from .likelihood import Law, model
from .prediction import complete, log_likelihood, next_item_probs, substitutes
from .priors import popularity_prior, prior, similarity_prior, size_prior
from .simulation import replicate

__all__ = [
    "Baskets",
    "Design",
    "Law",
    "complete",
    "fit",
    "from_lists",
    "from_masks",
    "from_table",
    "log_likelihood",
    "model",
    "next_item_probs",
    "popularity_prior",
    "prior",
    "replicate",
    "similarity_prior",
    "size_prior",
    "substitutes",
]
