"""A user's torch arguments as a Call."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from harness.backends.torch_arrays import snapshot
from harness.model.call import Call
from harness.model.dtypes import Array, DType, counterpart, dtype_of, round_to, widen
from harness.model.errors import UsageError, unknown_name
from harness.model.layouts import is_plain, storage_of, view_into
from harness.model.op import Op
from harness.model.tree import Slot, map_leaves

# The keyword under which a Call holds a module's parameters and buffers.
STATE = "__module_state__"


@dataclass(frozen=True)
class Example:
    """The caller's own tensors, before any is copied."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]
    names: list[str]
    pinned: tuple[int, ...]
    mutates: tuple[int, ...]
    wrt: tuple[int, ...]
    # Whether `wrt` is every floating input, because the caller marked none.
    wrt_is_default: bool

    def call(self, op: str) -> Call:
        arrays = [snapshot(tensor) for tensor in self.tensors]
        device, places = self.device, [str(tensor.device) for tensor in self.tensors]
        return Call(
            op,
            self.args,
            self.kwargs,
            arrays,
            tuple(self.names),
            self.wrt,
            device,
            self.pinned,
            self.mutates,
            tuple((at, place) for at, place in enumerate(places) if place != device),
        )

    @property
    def device(self) -> str:
        return next((str(each.device) for each in self.tensors if each.device.type != "cpu"), "cpu")


def gather(
    fn: Any, inputs: Sequence[Any], kwargs: Mapping[str, Any], mutates: Sequence[int | str], reference: Any
) -> Example:
    tensors: list[torch.Tensor] = []
    names: list[str] = []
    slots: dict[int, Slot] = {}

    def take(leaf: Any, path: str) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        # One tensor passed twice stays one tensor.
        if id(leaf) not in slots:
            slots[id(leaf)] = Slot(len(tensors))
            tensors.append(leaf)
            names.append(path)
        return slots[id(leaf)]

    labels = _positional_names(len(inputs), fn, reference)
    args = tuple(map_leaves(take, value, label) for value, label in zip(inputs, labels))
    keywords = {key: map_leaves(take, value, key) for key, value in kwargs.items()}
    count = len(tensors)
    written = _slots_of(mutates, args, dict(zip(labels, args)) | keywords)
    inexact = [at for at, each in enumerate(tensors) if each.is_floating_point() or each.is_complex()]
    marked = [at for at in inexact if tensors[at].requires_grad]
    wrt = marked or inexact
    if isinstance(fn, torch.nn.Module) and [*fn.parameters(), *fn.buffers()]:
        keywords[STATE] = {
            name: take(each, name) for name, each in (*fn.named_parameters(), *fn.named_buffers())
        }
        written |= {slots[id(each)].index for each in fn.buffers()}
        wrt = sorted({*wrt, *(slots[id(each)].index for each in fn.parameters() if each.requires_grad)})
    if not tensors:
        raise UsageError(
            "the example holds no torch tensor: pass the inputs after the function, as in check(fn, x)"
        )
    pinned = tuple(range(count, len(tensors)))
    return Example(
        args,
        _shared_defaults(fn, reference, len(args)) | keywords,
        tensors,
        names,
        pinned,
        tuple(sorted(written)),
        tuple(wrt),
        not marked,
    )


def _slots_of(wanted: Sequence[int | str], args: Sequence[Any], by_name: Mapping[str, Any]) -> set[int]:
    found: set[int] = set()
    for key in wanted:
        if isinstance(key, str) and key not in by_name:
            raise UsageError(f"mutates: {unknown_name('argument', key, by_name)}")
        if not isinstance(key, str) and not (isinstance(key, int) and -len(args) <= key < len(args)):
            raise UsageError(f"mutates: there is no argument at position {key!r}")
        value = by_name[key] if isinstance(key, str) else args[key]
        map_leaves(lambda leaf, _: found.add(leaf.index) if type(leaf) is Slot else None, value)
    return found


def _parameters(fn: Any) -> list[inspect.Parameter]:
    owner = getattr(fn, "__self__", None)
    is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    target = owner.forward if is_function else fn.forward if isinstance(fn, torch.nn.Module | Op) else fn  # type: ignore[union-attr]
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        return []
    # `apply` takes no keywords, and no context.
    return (
        [each.replace(default=each.empty) for each in parameters if each.name != "ctx"]
        if is_function
        else parameters
    )


def _positional_names(count: int, *functions: Any) -> list[str]:
    named = (
        [each.name for each in _parameters(fn) if each.kind <= each.POSITIONAL_OR_KEYWORD] for fn in functions
    )
    best = max(named, key=lambda names: min(len(names), count))
    return best[:count] + [f"input {at}" for at in range(len(best), count)]


def _shared_defaults(fn: Any, reference: Any, given: int) -> dict[str, Any]:
    """Flags and floats left at a default that both sides have, spelt out so that they are varied too."""

    def flags(function: Any) -> set[tuple[str, Any]]:
        by_keyword = (
            each
            for at, each in enumerate(_parameters(function))
            if at >= given or each.kind == each.KEYWORD_ONLY
        )
        return {
            (each.name, each.default)
            for each in by_keyword
            if type(each.default) in (bool, float) and each.kind != each.POSITIONAL_ONLY
        }

    return dict(sorted(flags(fn) & flags(fn if reference is None else reference)))


def working_dtype(call: Call) -> DType:
    """That of the first input with a gradient."""
    dtypes = [dtype_of(call.arrays[at]) for at in (*call.wrt, *range(len(call.arrays)))]
    return next((each for each in dtypes if each.inexact), dtypes[0])


def in_dtype(call: Call, dtype: DType) -> Call:
    """The tensors of the working precision cast, in their layouts. Those kept in another stay so."""
    working = working_dtype(call)
    if dtype is working:
        return call

    def cast(array: Array) -> Array:
        own = dtype_of(array)
        if own.roundoff != working.roundoff and (own.roundoff >= dtype.roundoff or not own.inexact):
            return array
        wanted = counterpart(dtype, complex=own.complex or dtype.complex)
        if is_plain(array):
            return round_to(widen(array), wanted)
        storage, strides, offset = storage_of(array)
        return view_into(round_to(widen(storage), wanted), array.shape, strides, offset)

    with np.errstate(all="ignore"):
        return replace(call, arrays=[cast(array) for array in call.arrays])
