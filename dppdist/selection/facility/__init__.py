"""Facility location, in NumPy."""
