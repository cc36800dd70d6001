"""NumPy work on a large array: in blocks that fit the cache, on as many threads as torch has."""

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

T = TypeVar("T")

BLOCK = 1 << 16
# With fewer blocks a thread does not repay its start, and more threads only wait for the interpreter.
_LEAST_BLOCKS, _MOST_THREADS = 8, 8


def map_blocks(work: Callable[[slice], T], array: NDArray[Any], step: int = BLOCK) -> list[T]:
    """`work` of each block of the first axis, in order. The blocks do not depend on the count of threads."""
    step = getattr(array, "block", step)
    blocks = [slice(start, start + step) for start in range(0, len(array), step)]
    # An array on a device is torch's, whose modes and streams belong to this thread.
    if type(array) is not np.ndarray or len(blocks) < 2 * _LEAST_BLOCKS:
        return list(map(work, blocks))
    import torch

    def work_on(share: Sequence[slice]) -> list[T]:
        return list(map(work, share))

    size = -(-len(blocks) // min(torch.get_num_threads(), len(blocks) // _LEAST_BLOCKS, _MOST_THREADS))
    with ThreadPoolExecutor(_MOST_THREADS) as pool:
        # The context holds `np.errstate`.
        others = [
            pool.submit(contextvars.copy_context().run, work_on, blocks[start : start + size])
            for start in range(size, len(blocks), size)
        ]
        return work_on(blocks[:size]) + [result for share in others for result in share.result()]


def copy_into(target: NDArray[Any], source: NDArray[Any]) -> NDArray[Any]:
    """`target` is dense."""
    if _is_large(source):
        into, flat = target.reshape(-1), source.reshape(-1)
        map_blocks(lambda block: np.copyto(into[block], flat[block], "unsafe"), flat)
    else:
        target[...] = source
    return target


def dense_copy(array: NDArray[Any], dtype: DTypeLike | None = None) -> NDArray[Any]:
    dtype = array.dtype if dtype is None else dtype
    if _is_large(array):
        return copy_into(np.empty(array.shape, dtype), array)
    return array.astype(dtype, order="C")


def _is_large(array: NDArray[Any]) -> bool:
    return array.size >= 2 * _LEAST_BLOCKS * BLOCK and type(array) is np.ndarray and array.flags.c_contiguous
