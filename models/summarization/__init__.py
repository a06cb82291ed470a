"""Summaries of videos and documents."""
