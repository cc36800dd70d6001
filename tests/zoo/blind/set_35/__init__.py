"""Modules and optimizer steps, each paired with a plain reference. The labels are model-labelled."""

from .domain_entries import DOMAINS
from .model_entries import MODELS
from .step_entries import STEPS

ENTRIES = sorted(MODELS + DOMAINS + STEPS, key=lambda entry: entry.name)

__all__ = ["ENTRIES"]
