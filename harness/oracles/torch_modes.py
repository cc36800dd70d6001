"""Dispatch modes that watch a torch function, or keep it in float64."""

from collections.abc import Iterator
from typing import Any

import torch

from harness.torch_private import Mode, schema_of

WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex32: torch.complex128,
    torch.complex64: torch.complex128,
}
_FINFO = torch.finfo
_ROUNDOFFS = {dtype: torch.finfo(dtype).eps / 2 for dtype in WIDER}
MOVING = frozenset(
    """clone copy _to_copy _unsafe_view cat stack index index_select gather take embedding flip
    roll repeat repeat_interleave where masked_fill masked_select masked_scatter tril triu
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d diag_embed slice_scatter select_scatter index_copy
    index_fill pixel_shuffle pixel_unshuffle im2col fill zero _local_scalar_dense lift_fresh
    scalar_tensor""".split()
)
ALLOCATING = frozenset(
    """empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones
    ones_like new_ones full full_like new_full""".split()
)


def op_name(func: Any) -> str:
    return str(func.__name__).partition(".")[0].removesuffix("_")


def is_stock(func: Any) -> bool:
    """Whether the op is PyTorch's own, and not one that a library has registered."""
    return getattr(func, "namespace", "aten") in ("aten", "prim", "prims", "profiler", "higher_order")


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class Watch(Mode):
    """What kind of work a function does."""

    def __init__(self) -> None:
        super().__init__()
        self.only_moves = True
        self.attends = False
        # Whether it makes blank tensors, as it would for a kernel that torch does not see.
        self.allocates = False
        # The coarsest roundoff of any result that it computed or cast.
        self.roundoff = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = op_name(func)
        self.attends |= "attention" in name
        self.allocates |= name in ALLOCATING or name == "lift_fresh"
        if not getattr(func, "is_view", False) and name not in ALLOCATING:
            for tensor in filter(is_inexact, tensors_in(result)):
                self.only_moves &= name in MOVING
                if tensor.dtype in WIDER:
                    self.roundoff = max(self.roundoff, _ROUNDOFFS[tensor.dtype])
        return result


class Widening(Mode):
    """Turns casts to narrower dtypes, and narrow tensors that the function holds itself, into float64."""

    def __init__(self) -> None:
        super().__init__()
        self.needed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "is_view", True):
            return func(*args, **kwargs)
        if schema_of(func).is_mutable:
            if "out" in kwargs or any(each.dtype in WIDER for each in tensors_in(args[:1])):
                return func(*args, **kwargs)
            return func(args[0], *map(self._widened, args[1:]), **kwargs)
        if op_name(func) == "_to_copy" and is_float8(dtype := kwargs.get("dtype")):
            self.needed = True
            return _quantised(func(self._widened(args[0]), **kwargs | {"dtype": torch.float64}), dtype)
        return func(*map(self._widened, args), **{key: self._widened(value) for key, value in kwargs.items()})

    def _widened(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._widened(each) for each in value]
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not isinstance(dtype, torch.dtype) or not (dtype in WIDER or is_float8(dtype)):
            return value
        self.needed, wide = True, WIDER.get(dtype, torch.float64)
        return wide if value is dtype else value.to(wide)


def is_float8(dtype: Any) -> bool:
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize == 1


def _quantised(values: torch.Tensor, dtype: Any) -> torch.Tensor:
    """A cast to 8 bits is part of what the function means. Whether it saturates is left open."""
    return torch.where(values.abs() > _FINFO(dtype).max, values, values.to(dtype).double())
