"""A user's function or module, made into something that takes a Call's arguments."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.adapters.outputs import Components, Form, form_of, in_order_of
from harness.adapters.randomness import Seeds
from harness.adapters.torch import compiling, reentrant
from harness.adapters.torch.aliasing import memories, require_no_new_alias
from harness.adapters.torch.caches import Changes, redo, watching
from harness.adapters.torch.captures import CapturedTensor, Captures, swap_in
from harness.adapters.torch.matching import by_name_or_order
from harness.adapters.torch.paths import STATE, numbers_by_path, state_path, tensors_by_path, without_state
from harness.adapters.torch.recipes import Subclassed, is_irregular, public_attributes, shape_of, unwrapped
from harness.backends import torch_nested
from harness.model import objects
from harness.model.call import Call
from harness.model.errors import Fault
from harness.model.tree import flatten_outputs
from harness.oracles import autograd_graph
from harness.oracles.native_run import backward_stack, compiler_is_loaded, eagerly, end_backward
from harness.variants.histories import History, Session

Swaps = list[tuple[CapturedTensor, torch.Tensor]]
_NUMBERS = np.ndarray | np.number | int | float | complex


class FlatFunction:
    """A function with its result as a flat list. The attributes below are set with `replace`."""

    # Its outputs are the numbers that it returns, in the order of the other side's results, and then:
    order: Form | None = None
    # 1. Plain attributes in which it leaves results.
    stored: Sequence[CapturedTensor] = ()
    # 2. Plain numbers inside its arguments, such as a count of steps. These and the next are paths.
    counters: Sequence[str] = ()
    # 3. Arguments that it overwrites.
    written: Sequence[str] = ()
    # 4. State that it updates, through which no gradient is taken.
    kept: Sequence[str] = ()

    # It raises with this reason, if its results cannot be paired with the reference's.
    misnamed: str | None = None
    # It raises if it leaves state in the memory of another argument.
    owns_its_state = False
    # It raises unless its results fit these arguments, which the function under test fills.
    fills: Sequence[str] = ()

    # What a reference is given. How many of the call's parameters and buffers follow the inputs:
    trailing = 0
    # Buffers of its own, of which it gets copies.
    private: Sequence[CapturedTensor] = ()
    # The call's buffers for which it keeps values of its own.
    own_constants: Sequence[str] = ()
    # Whether it is given weights that differ from its own.
    is_reweighted = False
    # Whether it is given tensors that need no gradient, and tensors without their subclass.
    detached = False
    plain = False

    # How it is run. Paths of the arguments whose gradients arrive in `.grad`:
    accumulated: Sequence[str] = ()
    seeds: Seeds | None = None
    # Whether each call's changes to attributes and caches are undone.
    forgets = False
    # Whether it is no module, yet keeps state as one does: an optimizer in an object or a closure.
    keeps_state = False
    # Plain attributes that it writes into, of which it gets copies.
    overwritten: Sequence[CapturedTensor] = ()
    eager = False

    def __init__(
        self, fn: Any, call: Call, substitutions: Mapping[str, Sequence[CapturedTensor]] | None = None
    ) -> None:
        """`substitutions` has, by the name of each parameter and buffer, the tensors that it replaces."""
        self.fn, self.captures = fn, Captures(fn)
        if substitutions is None:
            substitutions = by_name_or_order(self.captures.tensors, call) if STATE in call.kwargs else {}
        self.substitutions = substitutions
        # The form of its first result, which every copy of it shares.
        self.forms: list[Form | None] = []
        # Every copy shares these too. Each call is the judged one of the last history.
        self.histories: list[History] = []

    @property
    def modules(self) -> list[torch.nn.Module]:
        return Captures(self.fn).modules

    @property
    def captured(self) -> dict[str, CapturedTensor]:
        """Its own tensor for each of the call's parameters and buffers that it is given."""
        return {name: tied[0] for name, tied in self.substitutions.items()}

    @property
    def copied_in_history(self) -> list[CapturedTensor]:
        given = {id(held.tensor) for tied in self.substitutions.values() for held in tied}
        tensors = self.captures.constants if self.keeps_state else self.captures.plain_attributes
        return [held for held in tensors if id(held.tensor) not in given]

    @property
    def updated_buffers(self) -> list[CapturedTensor]:
        return [held for name, held in self.captured.items() if state_path(name) in self.kept]

    def unshared(self, call: Call) -> list[str]:
        """The call's parameters and buffers that it is not given."""
        names = list(call.kwargs.get(STATE, ()))[self.trailing :]
        return [name for name in names if name not in self.substitutions]

    def replace(self, **changes: Any) -> "FlatFunction":
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        end_backward()
        if self.detached or self.plain:
            args, kwargs = objects.copied((args, kwargs), self._stripped)
        given = tensors_by_path(args, kwargs) if self.accumulated and torch.is_grad_enabled() else {}
        leaves = {id(tensor): tensor for path, tensor in given.items() if path in self.accumulated}
        if not autograd_graph.tracked(leaves.values()):
            return self._outputs(args, kwargs)

        def run(tensors: Sequence[torch.Tensor]) -> list[Any]:
            new = dict(zip(leaves, tensors))
            return self._outputs(*objects.copied((args, kwargs), lambda leaf, _: new.get(id(leaf), leaf)))

        return reentrant.accumulating(run, list(leaves.values()))

    def _stripped(self, leaf: Any, _: str) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if self.plain and not (vars(leaf) or is_irregular(leaf)):
            leaf = unwrapped(leaf)[0]
        if not self.detached:
            return leaf
        attributes = public_attributes(leaf) if type(leaf) is torch.Tensor else {}
        return Subclassed(torch.Tensor, leaf.detach(), attributes).made() if attributes else leaf.detach()

    def _outputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        before = memories(tensors_by_path(args, kwargs)) if self.owns_its_state else {}
        outputs = self.returned(args, kwargs)
        if self.misnamed:
            raise Fault(self.misnamed)
        if self.fills:
            given = tensors_by_path(args, kwargs)
            if [given[path].shape for path in self.fills] != [output.shape for output in outputs]:
                raise ValueError("the results do not have the shapes of the arguments that are to hold them")
        if self.written or self.kept:
            after = tensors_by_path(args, kwargs)
            if before:
                require_no_new_alias((*self.written, *self.kept), before, memories(after))
            outputs += [tensor for path in self.written if path in after for tensor in unwrapped(after[path])]
            state = (tensor for path in self.kept if path in after for tensor in unwrapped(after[path]))
            outputs += [tensor.detach().clone() for tensor in state]
        return outputs

    def returned(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """What the function itself returns. A buffer that it rebinds is rebound in `kwargs` too."""
        state = kwargs.get(STATE, {})
        for name in self.own_constants:
            state[name] = self.substitutions[name][0].tensor.to(state[name], copy=True)
        swaps = [(captured, state[name]) for name, tied in self.substitutions.items() for captured in tied]
        copied = self.copied_in_history if self.histories or self.keeps_state else self.overwritten
        swaps += [(captured, captured.tensor.clone()) for captured in (*self.private, *copied)]
        watch = None
        with ExitStack() as stack:
            if self.forgets or any(captured.role == "buffer" for captured, _ in swaps):
                watch = stack.enter_context(watching(self.captures, self.forgets, self.keeps_state))
            self._enter(stack, swaps, backward=False)
            outputs = self._after_history(args, kwargs) if self.histories else self._run(args, kwargs)
            for name, captured in self.captured.items():
                before, state[name] = state[name], captured.current()
                # A buffer that has grown is taken back, and with it the attribute that holds its length.
                if watch and shape_of(state[name]) != shape_of(before):
                    watch.forgets = True
            # The backward finds each buffer as the forward left it.
            swaps = [
                (held, tensor if held.role == "parameter" else _now(held, tensor)) for held, tensor in swaps
            ]
        undone = watch.undone if watch else []
        if swaps or undone or self.seeds or compiler_is_loaded():
            hook = partial(self._before_backward, backward_stack(), swaps, undone)
            for output in autograd_graph.tracked(outputs):
                if output.grad_fn is not None:
                    output.grad_fn.register_prehook(hook)
        return outputs

    def _after_history(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        state = {STATE: kwargs[STATE]} if STATE in kwargs else {}

        def run(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
            return self._run(args, kwargs | state)

        return self.histories[-1](Session(self, run, (tuple(args), kwargs), state.get(STATE, {})))

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        stale, trailing = self._stored(), list(kwargs.get(STATE, {}).values())[: self.trailing]
        result = self.fn(*args, *trailing, **without_state(kwargs))
        if not self.forms:
            self.forms.append(form_of(result))
        outputs = numbers_in(in_order_of(self.order, result))
        outputs += numbers_in([new for new, old in zip(self._stored(), stale) if new is not old])
        if self.counters:
            outputs += numbers_in(list(map(numbers_by_path(args, kwargs).get, self.counters)))
        return outputs

    def _stored(self) -> list[Any]:
        found = [None] * len(self.stored)
        for at, captured in enumerate(self.stored):
            with suppress(KeyError, AttributeError):
                found[at] = captured.current()
        return found

    def _before_backward(self, stack: ExitStack, swaps: Swaps, undone: Changes, _: Any) -> None:
        """It may run in autograd's own thread."""
        stack.close()
        redo(stack, undone)
        self._enter(stack, swaps, backward=True)

    def _enter(self, stack: ExitStack, swaps: Swaps, backward: bool) -> None:
        swap_in(stack, swaps)
        if self.eager or compiling.would_give_up():
            stack.enter_context(eagerly())
        if self.seeds:
            self.seeds.reset(backward)


def _now(held: CapturedTensor, otherwise: torch.Tensor) -> torch.Tensor:
    with suppress(KeyError):
        if isinstance(tensor := held.current(), torch.Tensor):
            return tensor
    return otherwise


def numbers_in(result: Any) -> list[Any]:
    """The tensors and numbers in nested containers, and the tensors in other objects, such as caches."""
    found: list[Any] = []
    for part in flatten_outputs(result):
        if isinstance(part, _NUMBERS):
            found.append(part)
        elif isinstance(part, torch.Tensor):
            found += unwrapped(part)
        elif isinstance(part, Components) and all(map(torch.is_tensor, part.tensors)):
            found += torch_nested.by_value(part.tensors)
        else:
            inside = objects.leaves(part, torch.Tensor)
            found += [plain for path in sorted(inside) for plain in unwrapped(inside[path])]
    return found


def name_of(fn: Any) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    owner = getattr(fn, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return owner.__name__
    if isinstance(owner, torch.nn.Module):
        return type(owner).__name__ + ("" if fn == owner.__call__ else f".{fn.__name__}")
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")
