"""Markov chains on subsets."""

from .chains import AddDelete, Chain, DownUp, Exchange, Swap
from .gibbs import SubsetGibbs
from .state import State, Target

__all__ = ["AddDelete", "Chain", "DownUp", "Exchange", "State", "SubsetGibbs", "Swap", "Target"]
