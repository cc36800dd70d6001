"""Refusing on the host what one of torch's kernels would refuse with a device-side assert.

Finite differences and rounding noise move values a little, and so may carry a probability past 1, or an
index that is computed from them out of range. The CPU then raises. A GPU is lost to the process.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from harness import torch_private

# Tensors, each with the least and the greatest value that it may hold.
Ranges = Iterator[tuple[torch.Tensor, float, float]]


def _along_a_dimension(x: torch.Tensor, dim: int, index: torch.Tensor, *_: Any) -> Ranges:
    yield index, 0, (x.shape[dim] if x.ndim else 1) - 1


def _from_either_end(index: torch.Tensor, size: int) -> Ranges:
    yield index, -size, size - 1


def _advanced(x: torch.Tensor, indices: Sequence[torch.Tensor | None], *_: Any) -> Ranges:
    dim = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield from _from_either_end(index, x.shape[dim])
        dim += index.ndim if index is not None and is_mask else 1


_RANGES: dict[str, Callable[..., Any]] = {
    "binary_cross_entropy": lambda x, target, *_: [(x, 0, 1), (target, 0, 1)],
    "multinomial": lambda weights, *_: [(weights, 0, torch.finfo(weights.dtype).max)],
    "_assert_async": lambda condition, *_: [((condition != 0).int(), 1, 1)],
    "embedding": lambda weight, index, *_: _along_a_dimension(weight, 0, index),
    **dict.fromkeys(("take", "put"), lambda x, index, *_: _from_either_end(index, x.numel())),
    **dict.fromkeys(("index", "index_put", "_index_put_impl"), _advanced),
    **dict.fromkeys(
        "gather scatter scatter_add scatter_reduce index_select index_add index_copy index_reduce".split(),
        _along_a_dimension,
    ),
}


class _Checking(torch_private.Mode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.partition(".")[0].removesuffix("_")
        if name in _RANGES and func.namespace == "aten":
            for values, least, greatest in _RANGES[name](*args):
                if not ((values >= least) & (values <= greatest)).all():
                    raise RuntimeError(f"{name} takes values from {least} to {greatest} here")
        return func(*args, **(kwargs or {}))


def asserts_forestalled(device: str) -> AbstractContextManager[Any]:
    return nullcontext() if device.startswith("cpu") else _Checking()
