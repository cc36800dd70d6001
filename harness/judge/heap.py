"""Keeping the process's memory near what is really in use."""

import ctypes
import sys
from collections.abc import Sequence

from harness.model.dtypes import Array

_LARGE = 1 << 23
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_free_memory(tensors: Sequence[Array]) -> None:
    """glibc keeps the holes that tensors of this size leave, and torch's aligned requests seldom fit them."""
    if _TRIM and any(each.nbytes >= _LARGE for each in tensors):
        _TRIM(0)
