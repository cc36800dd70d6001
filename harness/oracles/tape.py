"""A record of the ops that some code ran, from which any of its results can be computed again.

A training step cannot be called twice, and what it calls cannot be told to work in float64. Its ops can.
The tape follows memory, not tensors, so views, `.data` and saved tensors need no rule.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch

from harness import torch_private
from harness.oracles.op_log import ALLOCATING, MOVING, is_inexact, op_name, tensors_in
from harness.torch_private import Mode

# Their schemas do not say that they update the running statistics, which are arguments 3 and 4.
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
# A mask that decides a shape must stay as it was.
_SHAPED_BY_MASKS = ("index", "index_put", "_index_put_impl", "masked_select", "masked_scatter")


@dataclass(eq=False)
class Memory:
    dtype: torch.dtype
    size: int
    device: torch.device
    # Whether it depends on a parameter, or on anything else that takes a gradient.
    learned: bool
    # Flat, for memory that no op on the tape made.
    initial: torch.Tensor | None = None
    # How many ops the tape held after the last write to it.
    written: int = 0


@dataclass(frozen=True)
class View:
    memory: Memory
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Mark(NamedTuple):
    """A tensor as it was after so many ops."""

    view: View
    position: int


@dataclass
class Op:
    func: Any
    # With a View for each tensor.
    args: Any
    kwargs: dict[str, Any]
    reads: list[Memory]
    writes: list[View]
    learned: bool
    # Some kernels keep what their backward needs only in grad mode.
    grad_mode: bool
    results: list[View | None] = field(default_factory=list)

    @property
    def changes(self) -> list[Memory]:
        return [view.memory for view in (*self.writes, *self.results) if view]


class Tape(Mode):
    """What it cannot repeat, such as a random draw or a kernel outside torch, becomes a constant."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Op] = []
        # Values that take the place of a tensor's own, by the position from which they do.
        self.overrides: dict[int, list[tuple[View, torch.Tensor]]] = {}
        self.memories: WeakKeyDictionary[torch.UntypedStorage, Memory] = WeakKeyDictionary()
        self._weights: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {})

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = list(tensors_in([args, *kwargs.values()]))
        plain = list(filter(is_plain, operands))
        self._weights.update(
            x.untyped_storage() for x in plain if x.requires_grad or isinstance(x, torch.nn.Parameter)
        )
        if _changes_nothing(func):
            return func(*args, **kwargs)
        name, written = op_name(func), written_by(func, args, kwargs)
        learned = any(map(self._is_learned, plain))
        if name == "native_dropout" and args[2] is not False and args[1] < 1:
            mask = func(*args)[1]
            kept = self.run(torch.ops.aten.mul.Tensor, (args[0], mask), {})
            return self.run(torch.ops.aten.div.Scalar, (kept, 1 - args[1]), {}), mask
        followed = learned or any(x.untyped_storage() in self.memories for x in plain if is_inexact(x))
        computes = name not in MOVING and any(map(is_inexact, plain))
        empty = not all(x.numel() for x in written)
        if len(plain) < len(operands) or empty or not (followed or computes) or _is_unrepeatable(func):
            self.forget(written)
            return func(*args, **kwargs)

        def view(x: torch.Tensor) -> View:
            is_mask = x.dtype == torch.bool and name in _SHAPED_BY_MASKS and x is not args[0]
            return self._constant(x) if is_mask else self._view(x, any(x is other for other in written))

        views = {id(x): view(x) for x in plain}
        given, named = map_nested(lambda x: views[id(x)] if torch.is_tensor(x) else x, (args, kwargs))
        reads, writes = [seen.memory for seen in views.values()], [views[id(x)] for x in written]
        op = Op(func, given, named, reads, writes, learned, torch.is_grad_enabled())
        result = func(*args, **kwargs)
        old = {x.untyped_storage() for x in plain}
        for x in tensors_in(result):
            fresh = is_plain(x) and x.untyped_storage() not in old
            if fresh:
                self.memories[x.untyped_storage()] = Memory(x.dtype, _flat(x).numel(), x.device, learned)
            op.results.append(self._view(x) if fresh else None)
        self.ops.append(op)
        for memory in op.changes:
            memory.written, memory.learned = len(self.ops), memory.learned or learned
        return result

    def mark(self, tensor: torch.Tensor) -> Mark:
        with torch_private.disable_current_modes():
            view = self._view(tensor) if is_plain(tensor) else self._constant(tensor.to_dense())
        return Mark(view, view.memory.written)

    def forget(self, tensors: Iterable[torch.Tensor]) -> None:
        """They were written out of the tape's sight. Their next reader takes them as they then are."""
        for tensor in filter(is_plain, tensors):
            self.memories.pop(tensor.untyped_storage(), None)

    def leading_to(self, marks: Iterable[Mark]) -> list[int]:
        """The positions of the ops that these tensors depend on, in order."""
        wanted: dict[int, list[Memory]] = {}
        for mark in marks:
            wanted.setdefault(mark.position, []).append(mark.view.memory)
        live: set[Memory] = set()
        positions = []
        for position in range(max(wanted, default=0), 0, -1):
            live.update(wanted.get(position, ()))
            if not live.isdisjoint((op := self.ops[position - 1]).changes):
                live.update(op.reads)
                positions.append(position)
        return positions[::-1]

    def following_overrides(self) -> Iterator[tuple[torch.Tensor, Mark]]:
        """Each memory that is still in use and depends on an override, as a flat tensor."""
        touched: set[Memory] = set()
        for position, op in enumerate(self.ops):
            touched.update(view.memory for view, _ in self.overrides.get(position, ()))
            if not touched.isdisjoint(op.reads):
                touched.update(op.changes)
        for storage, memory in list(self.memories.items()):
            if memory in touched:
                flat = torch.empty(0, dtype=memory.dtype, device=memory.device).set_(storage)
                yield flat, Mark(View(memory, (memory.size,), (1,), 0), len(self.ops))

    def _is_learned(self, tensor: torch.Tensor) -> bool:
        memory = self.memories.get(storage := tensor.untyped_storage())
        return storage in self._weights or bool(memory and memory.learned)

    def _view(self, tensor: torch.Tensor, writes: bool = False) -> View:
        memory = self.memories.get(tensor.untyped_storage())
        if memory is None or memory.dtype != tensor.dtype:
            flat, learned = _flat(tensor), self._is_learned(tensor)
            # A batch may be a slice of the whole data set.
            if not writes and (memory or (not learned and tensor.numel() < flat.numel())):
                return self._constant(tensor)
            memory = Memory(tensor.dtype, flat.numel(), tensor.device, learned, flat.clone())
            self.memories[tensor.untyped_storage()] = memory
        return View(memory, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def _constant(self, tensor: torch.Tensor) -> View:
        copy = tensor.detach().clone()
        memory = Memory(copy.dtype, copy.numel(), copy.device, False, _flat(copy))
        return View(memory, tuple(copy.shape), copy.stride(), 0)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its elements lie in its own storage."""
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_conj())
    return dense and not hasattr(tensor, "__tensor_flatten__") and torch_private.has_storage(tensor)


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if op_name(func) in _BATCH_NORMS:
        return list(tensors_in(args[3:5])) if args[5] else []
    given = [args[at] if at < len(args) else kwargs.get(name) for at, name in _written_arguments(func)]
    return list(tensors_in(given))


def map_nested(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_nested(change, item) for key, item in value.items()}
    return [map_nested(change, item) for item in value] if isinstance(value, list | tuple) else change(value)


def is_random(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and "attention" not in op_name(func)


@cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    if not hasattr(func, "tags") or torch.Tag.inplace_view in func.tags:
        return []
    arguments = list(enumerate(torch_private.schema_of(func).arguments))
    if func.namespace == "c10d":
        return [(at, argument.name) for at, argument in arguments[:1]]
    return [(at, given.name) for at, given in arguments if given.alias_info and given.alias_info.is_write]


def _changes_nothing(func: Any) -> bool:
    if getattr(func, "is_view", True) or torch.Tag.inplace_view in func.tags:
        return True
    alone = func.namespace == "c10d" and torch.distributed.get_world_size() == 1
    return op_name(func) in (("allreduce", "broadcast") if alone else ("_local_scalar_dense", "_unsafe_view"))


def _is_unrepeatable(func: Any) -> bool:
    name = op_name(func)
    counts = name in ("nonzero", "repeat_interleave") or "unique" in name
    return is_random(func) or counts or name in ALLOCATING or "c10d" in func.namespace


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
