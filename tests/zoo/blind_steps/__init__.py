"""Faulty and sound training steps for scoring an audit. Model-written and model-labelled."""

from . import generative, language, reinforcement, sequences, tabular, vision

ENTRIES = [
    entry
    for field in (language, vision, sequences, generative, reinforcement, tabular)
    for entry in field.ENTRIES
]

__all__ = ["ENTRIES"]
