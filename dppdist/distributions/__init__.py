"""The distributions, their supports and the indexed view."""

from .conditional import Conditional
from .dpp import DPP
from .gdpp import GDPP
from .indexed import Indexed
from .kdpp import KDPP
from .sequential import SeqDPP, SeqGDPP

__all__ = ["DPP", "GDPP", "KDPP", "Conditional", "Indexed", "SeqDPP", "SeqGDPP"]
