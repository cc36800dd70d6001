from . import attention, experts, graphics, losses, norms, optimizers, quantisation, scans, science
from .entry import Entry

_FIELDS = (attention, scans, experts, losses, norms, optimizers, quantisation, graphics, science)
ENTRIES = [entry for field in _FIELDS for entry in field.ENTRIES]

__all__ = ["ENTRIES", "Entry"]
