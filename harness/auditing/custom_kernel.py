"""Custom code as a function that the engine can call again and again, from where the step's call started."""

import copy
import json
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch

from harness import torch_private
from harness.adapters.randomness import RandomState
from harness.adapters.signatures import positional_names
from harness.auditing.reach import variable_of
from harness.auditing.reading import copied, device_of, memory_of, viewed
from harness.auditing.recorded import call_of
from harness.auditing.schemas import Given, tensors_in
from harness.auditing.state import State
from harness.backends.torch_arrays import dtype_name
from harness.judge.elements import same_bits
from harness.model.tree import Slot, map_leaves

# The keyword under which a call has the parameters that the code holds itself.
HELD = "held tensors"
Tensors = Sequence[torch.Tensor]
_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, slice, FunctionType)


@dataclass(frozen=True)
class Code:
    label: str
    fn: Callable[..., Any]
    # The names of its positional arguments, and those that it is known to overwrite, by position or keyword.
    names: Sequence[str]
    written: Sequence[int | str] = ()
    # The Function's class, if it is one.
    function: type | None = None
    # Its Python source, from which what it holds is found.
    sources: Sequence[Any] = ()

    @classmethod
    def of_function(cls, function: Any, count: int) -> "Code":
        """For a call with `count` positional arguments."""
        takes_context = function.setup_context is torch_private.FunctionBase.setup_context
        forward = partial(function.forward, None) if takes_context else function.forward
        names = positional_names(count, forward)
        return cls(function.__name__, function.apply, names, (), function, [function])

    def name(self, key: int | str) -> str:
        return key if isinstance(key, str) else self.names[key]


class Start:
    """What a call starts from: copies of its arguments, and the state of the objects that are not copied."""

    def __init__(self, code: Code, args: Sequence[Any], kwargs: Given, reference: Any) -> None:
        objects: dict[str, Any] = {}

        def private(leaf: Any, path: str) -> Any:
            objects[path] = leaf
            is_group = torch.distributed.is_available() and isinstance(leaf, torch.distributed.ProcessGroup)
            return leaf if hasattr(leaf, "__dict__") or variable_of(leaf) or is_group else copy.deepcopy(leaf)

        call = call_of(code.label, args, kwargs, code.names, torch.Tensor, private)
        tensors = list(tensors_in(call.arrays))
        self.call, device = call.with_arrays(list(map(copied, tensors))), device_of(tensors)
        self.can_be_saved = all(isinstance(leaf, _PLAIN) for leaf in objects.values())
        sources = {f"source {at}": source for at, source in enumerate([*code.sources, reference])}
        self.state = State(objects | sources, device)

    def changed(self, given: dict[Any, Any]) -> list[Any]:
        """The arguments whose bytes have changed since. Version counters miss a raw kernel."""
        return [
            at
            for at, slot in by_key(self.call.args, self.call.kwargs).items()
            if isinstance(slot, Slot)
            and memory_of(given[at]) is not None
            and not same_bits(viewed(given[at]), self.call.arrays[slot.index])
        ]


def by_key(args: Sequence[Any], kwargs: Given) -> dict[Any, Any]:
    """All arguments, by position or keyword."""
    return {**dict(enumerate(args)), **kwargs}


@dataclass(frozen=True, eq=False)
class CustomKernel:
    """The code as the step ran it: from the same state, under the same autocast, with the same draws."""

    fn: Callable[..., Any]
    device: str
    # The arguments that it overwrites, by position or keyword. They follow its outputs, if it returns none.
    written: Sequence[int | str] = ()
    autocast: torch.dtype | None = None
    drawing_from: RandomState | None = None
    # Weak, or the engine would take all within reach for the kernel's own parameters.
    state: "weakref.ref[State] | None" = None
    # For the call's tensors that are within the state's reach: their positions, and the originals' ids.
    in_reach: Sequence[tuple[int, int]] = ()
    # Whether its backward puts gradients into `.grad` itself.
    accumulates: bool = False

    @property
    def description(self) -> str:
        """How it was run, as a saved failure's `case` holds it."""
        autocast = self.autocast and dtype_name(self.autocast)
        return json.dumps({"written": list(self.written), "autocast": autocast})

    @classmethod
    def described(cls, description: str, fn: Callable[..., Any], device: str) -> "CustomKernel":
        how = json.loads(description) if description.startswith("{") else {}
        autocast = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(how.get("autocast", ""))
        return cls(fn, device, how.get("written", ()), autocast)

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        if not self.accumulates:
            return self._run(args, kwargs)

        def run(leaves: Tensors) -> list[torch.Tensor]:
            own = iter(leaves)
            return self._run(*map_leaves(lambda x, _: next(own) if torch.is_tensor(x) else x, (args, kwargs)))

        return on_own_leaves(run, list(tensors_in([args, kwargs])))

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if self.drawing_from:
            self.drawing_from.restore()
        given = by_key(args, kwargs)
        # Autograd refuses a write into a leaf.
        given |= {k: given[k].clone() for k in self.written if getattr(given.get(k), "requires_grad", False)}
        tensors, kind = list(tensors_in(given)), torch.device(self.device).type
        keywords = {key: given[key] for key in kwargs if key != HELD}
        run = partial(self.fn, *map(given.get, range(len(args))), **keywords)
        state = self.state and self.state()
        with torch.autocast(kind, self.autocast, cache_enabled=False) if self.autocast else nullcontext():
            returned = state.rerun(run, {key: tensors[at] for at, key in self.in_reach}) if state else run()
        return outputs_of(returned, [given.get(key) for key in self.written])


def outputs_of(returned: Any, written: Any) -> list[torch.Tensor]:
    return list(tensors_in(returned)) or list(tensors_in(written))


def autocast_on(device: str) -> torch.dtype | None:
    kind = torch.device(device).type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def on_own_leaves(run: Callable[[list[torch.Tensor]], Tensors], tensors: Tensors) -> list[torch.Tensor]:
    """`run(tensors)`, differentiated by a whole backward that leaves the gradients in `.grad`.

    `run` may replace an item of its list by another leaf over the same memory.
    """
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return list(run(list(tensors)))
    return list(_OnOwnLeaves.apply(run, *tensors))


class _OnOwnLeaves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[list[torch.Tensor]], Tensors], *tensors: torch.Tensor) -> Any:
        def graph() -> tuple[Tensors, Tensors]:
            leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
            with torch.enable_grad():
                return leaves, run(leaves)

        ctx.graph, ctx.first = graph, graph()
        ctx.set_materialize_grads(False)
        outputs = [tensor.detach().clone() for tensor in ctx.first[1]]
        ctx.mark_non_differentiable(*(y for y, own in zip(outputs, ctx.first[1]) if not own.requires_grad))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        # A compiled backward reuses what its forward saved, and so can run only once.
        (leaves, outputs), ctx.first = ctx.first or ctx.graph(), None
        pairs = [(y, g) for y, g in zip(outputs, cotangents) if g is not None and y.requires_grad]
        torch.autograd.backward([y for y, _ in pairs], [g for _, g in pairs])
        return None, *(tensor.grad for tensor in leaves)
