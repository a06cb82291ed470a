"""Choosing one good subset: greedy MAP, decoding of sequences, and facility location."""

from .facility import Facilities, facility_location
from .facility_recovery import Recovery, check_recovery

__all__ = ["Facilities", "Recovery", "check_recovery", "facility_location"]
