"""What a torch function ran: one recorder of its ops, and the questions that are asked of the record."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from harness.torch_private import Mode, memory_of

WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex32: torch.complex128,
    torch.complex64: torch.complex128,
}
_SEQUENCES = (list, tuple)
ROUNDOFFS = {dtype: torch.finfo(dtype).eps / 2 for dtype in WIDER}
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


@cache
def op_name(op: Any) -> str:
    return str(op.__name__).partition(".")[0].removesuffix("_")


def is_stock(op: Any) -> bool:
    """Whether the op is PyTorch's own, and not one that a library has registered."""
    return getattr(op, "namespace", "aten") in ("aten", "prim", "prims", "profiler", "higher_order")


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    for item in value if isinstance(value, _SEQUENCES) else (value,):
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, _SEQUENCES):
            yield from tensors_in(item)


class TensorInfo(NamedTuple):
    """A tensor without its elements. Once it is freed, a later result may get its `id` or its `memory`."""

    id: int
    memory: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorInfo":
        shape = (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)
        return cls(id(tensor), memory_of(tensor), shape, tensor.dtype)


def is_inexact(tensor: torch.Tensor | TensorInfo) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


class Entry(NamedTuple):
    op: Any
    name: str
    # By position: a TensorInfo or a number, and None for anything else.
    args: list[Any]
    # Every tensor that it was given, and that it gave.
    operands: list[TensorInfo]
    results: list[TensorInfo]
    # What the log's `note` saw in the values.
    note: Any = None

    @property
    def is_view(self) -> bool:
        return bool(getattr(self.op, "is_view", False))


class OpLog(Mode):
    """It keeps no tensor alive. `note(op, args, kwargs)` may look at their values before each op runs."""

    def __init__(self, note: Callable[[Any, Any, dict[str, Any]], Any] | None = None) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self._note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        entry = self.add(func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        entry.results.extend(map(TensorInfo.of, tensors_in(result)))
        return result

    def add(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Entry:
        infos = {id(tensor): TensorInfo.of(tensor) for tensor in tensors_in([args, *kwargs.values()])}
        plain = [arg if isinstance(arg, int | float) else infos.get(id(arg)) for arg in args]
        note = self._note and self._note(op, args, kwargs)
        self.entries.append(Entry(op, op_name(op), plain, list(infos.values()), [], note))
        return self.entries[-1]

    @property
    def ops(self) -> Counter[Any]:
        return Counter(entry.op for entry in self.entries)

    @property
    def names(self) -> set[str]:
        return {entry.name for entry in self.entries}

    @property
    def operand_ids(self) -> set[int]:
        return {operand.id for entry in self.entries for operand in entry.operands}

    @property
    def notes(self) -> list[Any]:
        return [entry.note for entry in self.entries if entry.note is not None]

    @property
    def attends(self) -> bool:
        return any("attention" in name for name in self.names)

    @property
    def allocates(self) -> bool:
        """Whether it makes blank tensors, as it would for a kernel that torch does not see."""
        return not self.names.isdisjoint([*ALLOCATING, "lift_fresh"])

    @property
    def only_moves(self) -> bool:
        return all(name in MOVING for name, _ in self._floating_results())

    @property
    def roundoff(self) -> float:
        """The coarsest of any result that it computed or cast."""
        return max((ROUNDOFFS.get(dtype, 0.0) for _, dtype in self._floating_results()), default=0.0)

    def _floating_results(self) -> Iterator[tuple[str, torch.dtype]]:
        for entry in self.entries:
            if not entry.is_view and entry.name not in ALLOCATING:
                yield from ((entry.name, result.dtype) for result in entry.results if is_inexact(result))


class SizeLog(Mode):
    """A far cheaper record: the count of ops, and the op, dtype and size of each result that takes memory."""

    def __init__(self) -> None:
        super().__init__()
        self.ops = 0
        self.results: list[tuple[str, torch.dtype, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.ops += 1
        if not getattr(func, "is_view", False):
            self.results += [(op_name(func), y.dtype, y.numel()) for y in tensors_in(result)]
        return result


class PythonCalls:
    """The Python functions that ran in this thread, each with its globals, and the count of calls."""

    def __init__(self) -> None:
        self.functions: dict[CodeType, dict[str, Any]] = {}
        self.count = 0

    def _called(self, frame: FrameType, *_: Any) -> None:
        self.functions[frame.f_code] = frame.f_globals
        self.count += 1

    @contextmanager
    def recording(self) -> Iterator["PythonCalls"]:
        before = sys.gettrace()
        sys.settrace(self._called)
        try:
            yield self
        finally:
            sys.settrace(before)
