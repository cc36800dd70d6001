"""One run of a function in the example's own dtypes, and what it shows."""

import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch

from harness import torch_private
from harness.adapters import memory
from harness.adapters.randomness import generator_states
from harness.adapters.torch import autograd_graph, reentrant
from harness.adapters.torch.flat_function import FlatFunction, own_tensors, positions_by_path
from harness.backends.device_array import in_place, stays_on_device
from harness.backends.torch import writable_copy
from harness.backends.torch_arrays import to_array
from harness.model.call import Call
from harness.model.dtypes import Array, widen
from harness.oracles.draws import draw_name
from harness.oracles.dtype_constants import DtypeConstants
from harness.oracles.torch_modes import Watch

_NO_FORMULA = re.compile(r"derivative for .* is not implemented|no autograd formula")


class Probe:
    def __init__(self, fn: FlatFunction, call: Call, watched: bool = True) -> None:
        self.fn, self.call, self.watched = fn, call, watched
        self.watch, self.trace, self.constants = Watch(), autograd_graph.Trace(), DtypeConstants()
        self.tensors = own_tensors(call)
        # Autograd refuses a write into a leaf.
        given = [writable_copy(each) if at in call.mutates else each for at, each in enumerate(self.tensors)]
        self._copies = [each.grad_fn for each in given if each.grad_fn is not None]
        self.outputs: list[Any] | None = None
        self.error: Exception | None = None
        before, meter = generator_states(call.device), memory.Meter(call.device)
        try:
            with ExitStack() as stack:
                for each in (meter, self.watch, self.trace, self.constants.recording()) if watched else ():
                    stack.enter_context(each)
                self.outputs = call.apply(fn.replace(eager=True), given)
        except Exception as error:
            self.error = error
        meter.require_room()
        self.draws = before != generator_states(call.device) or any(map(draw_name, self.trace.ops))

    def again(self, call: Call | None = None, **changes: Any) -> "Probe":
        return Probe(self.fn.replace(**changes), call or self.call, self.watched)

    @property
    def values(self) -> list[Array]:
        return values_of(self.outputs or ())

    @property
    def tracked(self) -> list[bool]:
        """For each output, whether it has a backward. An argument that was updated under no_grad has none."""
        return [
            bool(autograd_graph.tracked([each])) and each.grad_fn not in self._copies
            for each in self.outputs or ()
        ]

    @cached_property
    def lacks_backward(self) -> bool:
        """Whether it works, and either records no graph or raises when its inputs ask for one."""
        if self.outputs is not None:
            return not any(self.tracked)
        wide = self.call.with_arrays([widen(array) for array in self.call.arrays])
        for call in (self.call, wide):
            if call is wide and (other := Probe(self.fn, wide, watched=False)).outputs is not None:
                return other.lacks_backward
            if Probe(self.fn, call.with_wrt(()), watched=False).outputs is not None:
                return True
        return False

    @cached_property
    def backward_error(self) -> Exception | None:
        try:
            autograd_graph.backward(self.outputs, self.tensors)
        except Exception as error:
            return error
        return None

    @property
    def refuses_backward(self) -> bool:
        """Whether it records a graph, only to say in the backward that it has none."""
        error = self.backward_error
        return isinstance(error, NotImplementedError) or bool(error and _NO_FORMULA.search(str(error)))

    @property
    def overwrites_its_graph(self) -> bool:
        """Whether it is plain torch code that updates in place what autograd has saved for a backward."""
        if self.watched and not any(map(_may_write, self.trace.ops)):
            return False
        written = any(map(autograd_graph.is_custom, autograd_graph.nodes(self.outputs)))
        return not written and "modified by an inplace operation" in str(self.backward_error)

    def with_gradients_returned(self) -> "Probe":
        """This one or, if its backward leaves the gradients in `.grad`, one that collects them from there."""
        if not reentrant.may_reenter(self.outputs):
            return self
        if self.backward_error is None and all(each.grad is None for each in self.tensors):
            return self
        paths = [path for path, at in positions_by_path(self.call).items() if at in self.call.wrt]
        other = self.again(accumulated=paths)
        return other if other.outputs is not None and other.backward_error is None else self

    def strays(self) -> list[torch.Tensor]:
        """Tensors outside the call that take a gradient, and were not just made for this run."""
        found = [
            each for each in autograd_graph.leaves(self.outputs) if not any(each is x for x in self.tensors)
        ]
        lasting = set(map(id, autograd_graph.leaves(self.again().outputs))) if found else ()
        return [each for each in found if id(each) in lasting]

    def varies(self) -> bool:
        """Whether further runs give plainly other outputs. Noise from the order of a sum does not count."""
        first = self.values
        with suppress(Exception):
            for _ in range(8 if sum(each.size for each in first) < 256 else 1):
                if first and share_apart(first, self.again().values) > 0.01:
                    return True
        return False


def _may_write(op: Any) -> bool:
    return not isinstance(op, torch_private.OpOverload) or torch_private.schema_of(op).is_mutable


def values_of(outputs: Sequence[Any]) -> list[Array]:
    read = in_place if stays_on_device(list(filter(torch.is_tensor, outputs))) else to_array
    return [widen(read(each), copy=True) for each in outputs]


def share_apart(first: Sequence[Array], second: Sequence[Array]) -> float:
    """The largest share of an output's elements that differ by more than any rounding explains."""
    if [each.shape for each in first] != [each.shape for each in second]:
        return 1.0
    shares = [0.0]
    for a, b in zip(first, second):
        a, b = (np.asarray(each.flat[:: each.size // 4096 | 1] * 1.0) for each in (a, b))
        if (finite := np.isfinite(a)).any():
            sizes = np.abs(a[finite])
            shares.append(float(np.sum(~(np.abs(a - b)[finite] <= 0.05 * (sizes + sizes.mean())))) / a.size)
    return max(shares)
