"""Choosing one good subset: greedy MAP and facility location."""

from .facility.location import Facilities, facility_location
from .facility.recovery import Recovery, check_recovery

__all__ = ["Facilities", "Recovery", "check_recovery", "facility_location"]
