"""Making the host's memory cheap to come by during a large check, and giving back what is not in use.

glibc maps each large tensor afresh, and faulting in its pages costs more than the arithmetic on them.
"""

import ctypes
import mmap
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil

_LARGE = 1 << 23
# Just under the largest size that glibc learns to take from its heap.
_PIECE = 31 << 20

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_glibc = _libc if hasattr(_libc, "malloc_trim") else None
if _glibc:
    _glibc.malloc.argtypes, _glibc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    _glibc.free.argtypes = [ctypes.c_void_p]
    _glibc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


@contextmanager
def reserved(size: int) -> Iterator[None]:
    """A free stretch of the heap, in huge pages, that serves tensors of any size until it is used up.

    It is only address space until then. What is allocated inside it and lives on keeps a part of it.
    `mallopt` is not used, as its settings could not be put back.
    """
    if not (_glibc and size) or psutil.Process().rlimit(psutil.RLIMIT_AS)[0] != psutil.RLIM_INFINITY:
        yield
        return
    # Once it has unmapped a piece, glibc takes the next from its heap.
    _glibc.free(_glibc.malloc(_PIECE))
    pieces = sorted(filter(None, (_glibc.malloc(_PIECE) for _ in range(size // _PIECE + 1))))
    for piece in pieces:
        start = piece - piece % mmap.PAGESIZE
        _glibc.madvise(start, piece + _PIECE - start, mmap.MADV_HUGEPAGE)
    # The highest keeps the heap from shrinking.
    highest = pieces.pop() if pieces else None
    for piece in pieces:
        _glibc.free(piece)
    try:
        yield
    finally:
        _glibc.free(highest)
        _glibc.malloc_trim(0)


def is_large(tensors: Sequence[Any]) -> bool:
    return any(each.nbytes >= _LARGE for each in tensors)


def release_free_memory(tensors: Sequence[Any]) -> None:
    """glibc keeps the holes that tensors of this size leave, and torch's aligned requests seldom fit them."""
    if _glibc and is_large([each for each in tensors if not hasattr(each, "tensor")]):
        _glibc.malloc_trim(0)
