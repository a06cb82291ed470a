"""Choosing one good subset: greedy MAP, decoding of sequences, and facility location."""
