"""Summaries of videos and documents, learned from people's summaries."""

from .base import Summarizer
from .data import Video
from .sequential import SeqDPPSummarizer, SeqGDPPSummarizer

__all__ = ["SeqDPPSummarizer", "SeqGDPPSummarizer", "Summarizer", "Video"]
