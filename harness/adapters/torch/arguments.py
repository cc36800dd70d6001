"""A user's torch arguments as a Call."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import torch

from harness.adapters import memory
from harness.adapters.signatures import positional_names, shared_defaults
from harness.adapters.torch.captures import CapturedTensor, Captures, registered
from harness.adapters.torch.paths import STATE
from harness.adapters.torch.recipes import Subclassed, Wrapped, passes_gradient, recipe_for
from harness.adapters.torch.usage import Trial, reads_grads
from harness.backends.device_array import in_place, stays_on_device
from harness.backends.torch_arrays import dtype_name, snapshot
from harness.backends.torch_nested import Nested
from harness.backends.torch_sparse import Sparse
from harness.model import objects
from harness.model.call import Call
from harness.model.dtypes import DTYPES, Array
from harness.model.errors import UsageError, unknown_name
from harness.model.op import Op
from harness.model.ragged import Ragged
from harness.model.tree import Packed, Slot, fill, map_leaves, slots_in
from harness.oracles.op_log import is_inexact
from harness.variants.sparsity import is_symmetric

_IN_A_MODULE = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")
# As the caller would write it: `.weight`, or a tensor's `.grad`.
_ATTRIBUTE = re.compile(r"\.(?:_modules|_parameters|_buffers|attributes)\['(\w+)'\]")


@dataclass(frozen=True)
class Example:
    """The caller's own tensors, before any is copied."""

    # The Call, still without its name, its arrays and their devices.
    template: Call
    tensors: list[torch.Tensor]
    # Whether `wrt` is every floating input, because the caller marked none.
    wrt_is_default: bool
    # The names of those that require grad, and whose class lets none be taken.
    opaque: Sequence[str]

    def call(self, op: str) -> Call:
        arrays = list(map(_copy_in_place if stays_on_device(self.tensors) else snapshot, self.tensors))
        device, places = self.device, [str(tensor.device) for tensor in self.tensors]
        elsewhere = tuple((at, place) for at, place in enumerate(places) if place != device)
        return replace(self.template, op=op, arrays=arrays, device=device, elsewhere=elsewhere)

    @property
    def wrt(self) -> tuple[int, ...]:
        return self.template.wrt

    @property
    def pinned(self) -> tuple[int, ...]:
        return self.template.pinned

    @property
    def device(self) -> str:
        return next((str(tensor.device) for tensor in self.tensors if tensor.device.type != "cpu"), "cpu")


def _copy_in_place(tensor: torch.Tensor) -> Array:
    """A private copy, on the tensor's own device. `snapshot` refuses what cannot be checked."""
    usual = dtype_name(tensor.dtype) in DTYPES and tensor.layout == torch.strided and not tensor.is_meta
    return in_place(tensor).copy() if usual and not tensor.is_cpu else snapshot(tensor)


class _Gatherer:
    """Takes the tensors out of arguments."""

    def __init__(self, with_grads: bool) -> None:
        self._with_grads = with_grads
        self.tensors: list[torch.Tensor] = []
        self.names: list[str] = []
        # Those whose values and sizes are bound up with more than can be seen from outside.
        self.pinned: set[int] = set()
        # Those whose own `requires_grad` says whether they take a gradient.
        self.state: set[int] = set()
        # Those that are attributes of another tensor. They are state too, and there to be written to.
        self.attached: set[int] = set()
        self.opaque: list[str] = []
        # By id: the object, which keeps that id its own, and what stands for it.
        self._taken: dict[int, tuple[Any, Any]] = {}
        # Strided nested tensors of the same lengths share their offsets, so that variants keep them alike.
        self._offsets: dict[tuple[Any, ...], torch.Tensor] = {}

    def template(self, value: Any, path: str) -> Any:
        return map_leaves(self._take, value, path, whole=_is_object)

    def _take(self, leaf: Any, path: str) -> Any:
        # One tensor passed twice stays one tensor.
        if id(leaf) not in self._taken:
            if recipe := recipe_for(leaf, path, self._with_grads):
                if isinstance(recipe, Sparse):
                    recipe.symmetric = is_symmetric(recipe)
                if isinstance(recipe, Nested) and recipe.layout == torch.strided:
                    key = leaf.device, *recipe.offsets.tolist()
                    recipe.offsets = self._offsets.setdefault(key, recipe.offsets)
                made: Any = self._packed(recipe, path)
                if isinstance(recipe, Wrapped) and leaf.requires_grad and not passes_gradient(leaf):
                    self.opaque.append(path)
            elif isinstance(leaf, torch.Tensor):
                made = Slot(len(self.tensors))
                self.tensors.append(leaf)
                self.names.append(path)
            else:
                made = self._packed(leaf, path) if _is_object(leaf) else leaf
            self._taken[id(leaf)] = leaf, made
        return self._taken[id(leaf)][1]

    def _packed(self, value: Any, path: str) -> Any:
        parts: list[Slot] = []

        def hole(leaf: Any, at: str) -> Any:
            if recipe := recipe_for(leaf, at, self._with_grads):
                count, inner = len(parts), objects.copied(recipe, hole, at)
                if isinstance(recipe, Sparse):
                    self.pinned.update(slot.index for slot in parts[count:])
                return inner
            if not isinstance(leaf, torch.Tensor):
                return leaf
            own = isinstance(value, Subclassed | Wrapped | Sparse | Nested) and not parts
            parts.append(self._take(leaf, path if own else _ATTRIBUTE.sub(r".\1", at)))
            if _IN_A_MODULE.search(at):
                self.state.add(parts[-1].index)
            return objects.Hole(len(parts) - 1)

        prototype = objects.copied(value, hole, path)
        if not parts and getattr(getattr(value, "__dataclass_params__", None), "frozen", False):
            return value
        if isinstance(value, Subclassed):
            self.attached.update(slot.index for slot in parts[1:])
        if isinstance(value, Sparse):
            # Only the variants for patterns know how to keep one valid, and a matrix symmetric.
            self.pinned.update(slot.index for slot in parts[0 if value.symmetric else 1 : 2])
        elif not (_is_record(value) or (isinstance(value, Subclassed) and len(parts) == 1)):
            self.pinned.update(slot.index for slot in parts)
        return Packed(prototype, tuple(parts))


def _is_object(value: Any) -> bool:
    return type(value) not in (list, dict, Ragged) and objects.blank(type(value)) is not None


def _is_record(value: Any) -> bool:
    """Whether it only groups tensors, which may then be varied as any others are."""
    if isinstance(value, Wrapped):
        return value.form is None
    if isinstance(value, Nested):
        return value.lengths is None and value.shapes is None
    return is_dataclass(value) or isinstance(value, (Mapping, *objects.CONTAINERS))


def gather(
    fn: Any, inputs: Sequence[Any], kwargs: Mapping[str, Any], mutates: Sequence[int | str], reference: Any
) -> Example:
    found = _Gatherer(reads_grads(fn, inputs, kwargs))
    labels = positional_names(len(inputs), fn, reference)
    args = tuple(found.template(value, label) for value, label in zip(inputs, labels))
    keywords = {key: found.template(value, key) for key, value in kwargs.items()}
    tensors, count = found.tensors, len(found.tensors)
    state_slots = found.state | found.attached
    inexact = [at for at, tensor in enumerate(tensors) if is_inexact(tensor) and at not in state_slots]
    marked = [at for at in inexact if tensors[at].requires_grad]
    # An 8-bit float is the result of quantising, and autograd has next to no kernels for it.
    wrt = {*(marked or (at for at in inexact if tensors[at].element_size() > 1))}
    memory.require_room(memory.wide_bytes(tensors))
    captured = _state_of(fn, (args, keywords), tensors, wrt, reference)
    state = {held.name: found.template(held.tensor, held.name) for held in captured}
    written = _slots_of(mutates, args, state | dict(zip(labels, args)) | keywords)
    written.update(slots_in([state[held.name] for held in captured if held.role == "buffer"]))
    written |= found.attached
    wrt |= {at for at in (*found.state, *slots_in(state)) if tensors[at].requires_grad}
    if not tensors:
        raise UsageError(
            "the example holds no torch tensor: pass the inputs after the function, as in check(fn, x)"
        )
    keywords = shared_defaults(fn, reference, len(args)) | keywords | ({STATE: state} if state else {})
    pinned = tuple(sorted({*found.pinned, *range(count, len(tensors))}))
    names, overwritten = tuple(found.names), tuple(sorted(written))
    template = Call("", args, keywords, (), names, tuple(sorted(wrt)), pinned=pinned, mutates=overwritten)
    return Example(template, tensors, not marked, found.opaque)


def _state_of(
    fn: Any, arguments: Any, tensors: Sequence[torch.Tensor], wrt: set[int], reference: Any
) -> list[CapturedTensor]:
    """A module's parameters and buffers, and any others that `fn` holds and uses."""
    captured = [held for held in Captures(fn).tensors if held.role != "constant"]
    own, given = set(registered(fn, captured)), set(map(id, tensors))
    others = {held for held in captured if held not in own and id(held.tensor) not in given}
    # A catalogue op has no parameters to take them as.
    if others and not isinstance(reference, Op):
        with torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
            copies = [x.detach().clone().requires_grad_(at in wrt).clone() for at, x in enumerate(tensors)]
            own |= others.intersection(Trial(fn, captured, fill(arguments, copies)).used)
    return [held for held in captured if held in own]


def _slots_of(wanted: Sequence[int | str], args: Sequence[Any], by_name: Mapping[str, Any]) -> set[int]:
    found: set[int] = set()
    for key in wanted:
        if isinstance(key, str) and key not in by_name:
            raise UsageError(f"mutates: {unknown_name('argument', key, by_name)}")
        if not isinstance(key, str) and not (isinstance(key, int) and -len(args) <= key < len(args)):
            raise UsageError(f"mutates: there is no argument at position {key!r}")
        value = by_name[key] if isinstance(key, str) else args[key]
        found.update(slots_in(value))
    return found
