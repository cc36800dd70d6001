"""Refusing on the host what one of torch's kernels would refuse with a device-side assert.

Finite differences and rounding noise move values a little, and so may carry a probability past 1, or an
index that is computed from them out of range. The CPU then raises. A GPU is lost to the process.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from harness import torch_private
from harness.backends.torch_devices import is_capturing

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


def _labels(x: torch.Tensor, target: torch.Tensor, _: Any, __: int, ignored: int) -> Ranges:
    yield target.masked_fill(target == ignored, 0), 0, x.shape[x.ndim > 1] - 1


def _bags(weight: torch.Tensor, index: torch.Tensor, offsets: torch.Tensor, *_: Any) -> Ranges:
    yield from _along_a_dimension(weight, 0, index)
    yield from ((offsets[:1], 0, 0), (offsets, 0, len(index)), (offsets.diff(), 0, len(index)))


def _unpooled(_: torch.Tensor, index: torch.Tensor, size: Sequence[int], *__: Any) -> Ranges:
    yield index, 0, math.prod(size) - 1


_RANGES: dict[str, Callable[..., Any]] = {
    "binary_cross_entropy": lambda x, target, *_: [(x, 0, 1), (target, 0, 1)],
    "multinomial": lambda weights, *_: [(weights, 0, torch.finfo(weights.dtype).max)],
    "_assert_async": lambda condition, *_: [((condition != 0).int(), 1, 1)],
    "embedding": lambda weight, index, *_: _along_a_dimension(weight, 0, index),
    "bernoulli.default": lambda p: [(p, 0, 1)],
    "bernoulli_.Tensor": lambda _, p: [(p, 0, 1)],
    "poisson": lambda rate, *_: [(rate, 0, math.inf)],
    "repeat_interleave": lambda repeats: [(repeats, 0, math.inf)],
    "masked_scatter": lambda x, mask, source: [
        ((mask | torch.zeros_like(x).bool()).sum(), 0, source.numel())
    ],
    "index_fill": lambda x, dim, index, *_: _from_either_end(index, x.shape[dim] if x.ndim else 1),
    "multi_margin_loss": lambda x, target, *_: _along_a_dimension(x, -1, target),
    "multilabel_margin_loss_forward": lambda x, target, *_: [(target, -1, x.shape[-1] - 1 if x.ndim else 0)],
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _labels),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _bags),
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), _unpooled),
    **dict.fromkeys(("take", "put"), lambda x, index, *_: _from_either_end(index, x.numel())),
    **dict.fromkeys(("index", "index_put", "_index_put_impl"), _advanced),
    **dict.fromkeys(
        "gather scatter scatter_add scatter_reduce index_select index_add index_copy index_reduce".split(),
        _along_a_dimension,
    ),
}


class _Checking(torch_private.Mode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        name = name if name in _RANGES else name.partition(".")[0].removesuffix("_")
        if name in _RANGES and func.namespace == "aten" and not is_capturing():
            for values, least, greatest in _RANGES[name](*args):
                if not ((values >= least) & (values <= greatest)).all():
                    raise RuntimeError(f"{name} takes values from {least} to {greatest} here")
        return func(*args, **(kwargs or {}))


def asserts_forestalled(device: str) -> AbstractContextManager[Any]:
    return nullcontext() if device.startswith("cpu") else _Checking()
