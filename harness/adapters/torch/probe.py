"""What one run of a FlatFunction in the example's own dtypes shows: its ops, its graph and its effects."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from harness import torch_private
from harness.adapters import memory
from harness.adapters.randomness import generator_states
from harness.adapters.torch import reentrant
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.paths import numbers_by_path, positions_by_path, state_path, tensors_by_path
from harness.adapters.torch.recipes import stored_values
from harness.backends.device_array import in_place
from harness.judge.elements import same_bits
from harness.model.call import Call
from harness.model.dtypes import Array, widen
from harness.oracles import autograd_graph
from harness.oracles.draws import draw_name
from harness.oracles.dtype_queries import DtypeQueries
from harness.oracles.native_run import NativeRun
from harness.oracles.op_log import OpLog


class Probe(NativeRun[FlatFunction]):
    def __init__(self, fn: FlatFunction, call: Call, watched: bool = True) -> None:
        """Unless it is `watched`, the log stays empty."""
        super().__init__(fn, call)
        self.watched, self.log, self.dtype_queries = watched, OpLog(), DtypeQueries()
        before, meter = generator_states(call.device), memory.Meter(call.device)
        self.run(*(meter, self.log, self.dtype_queries.recording()) if watched else ())
        meter.require_room()
        self.draws = before != generator_states(call.device) or any(map(draw_name, self.log.ops))

    def again(self, call: Call | None = None, **changes: Any) -> "Probe":
        return Probe(self.fn.replace(**changes), call or self.call, self.watched)

    @cached_property
    def lacks_backward(self) -> bool:
        """Whether it works, and either records no graph or raises when its inputs ask for one."""
        if self.outputs is not None:
            return not any(self.tracked)
        if run_forward(self.fn, self.call).outputs is not None:
            return True
        if (wide := NativeRun(self.fn, _in_float64(self.call)).run()).outputs is not None:
            return not any(wide.tracked)
        return run_forward(self.fn, wide.call).outputs is not None

    @property
    def overwrites_its_graph(self) -> bool:
        """Whether it is plain torch code that updates in place what autograd has saved for a backward."""
        if self.watched and not any(map(_may_write, self.log.ops)):
            return False
        custom = any(map(autograd_graph.is_custom, autograd_graph.nodes(self.outputs)))
        return not custom and "modified by an inplace operation" in str(self.backward_error)

    @property
    def attends(self) -> bool:
        """Whether it calls torch's fused attention. Unless it is watched, only its graph shows that."""
        names = (type(node).__name__ for node in autograd_graph.nodes(self.outputs))
        return self.log.attends or any(name.startswith("ScaledDotProduct") for name in names)

    @property
    def is_forward_only(self) -> bool:
        """Whether a gradient is asked for, and it cannot give one."""
        wanted = bool(self.call.wrt)
        return wanted and (self.lacks_backward or self.refuses_backward or self.overwrites_its_graph)

    def with_gradients_returned(self) -> "Probe":
        """This one or, if its backward leaves the gradients in `.grad`, one that collects them from there."""
        if not reentrant.may_reenter(self.outputs):
            return self
        if self.backward_error is None and all(tensor.grad is None for tensor in self.tensors):
            return self
        paths = [path for path, at in positions_by_path(self.call).items() if at in self.call.wrt]
        other = self.again(accumulated=paths)
        return other if other.outputs is not None and other.backward_error is None else self

    def strays(self) -> list[torch.Tensor]:
        """Tensors outside the call that take a gradient, and were not just made for this run."""
        own = set(map(id, self.tensors))
        found = [leaf for leaf in autograd_graph.leaves(self.outputs) if id(leaf) not in own]
        lasting = set(map(id, autograd_graph.leaves(self.again().outputs))) if found else ()
        return [leaf for leaf in found if id(leaf) in lasting]

    def varies(self) -> bool:
        """Whether further runs give plainly other outputs. Noise from the order of a sum does not count."""
        first = self.values
        runs = 8 if sum(output.size for output in first) < 256 else 1
        return bool(first) and any(share_apart(first, self.again().values) > 0.01 for _ in range(runs))


def run_forward(fn: FlatFunction, call: Call, **changes: Any) -> NativeRun[FlatFunction]:
    """One run in which no input asks for a gradient."""
    return NativeRun(fn.replace(**changes), call.with_wrt(())).run()


def _may_write(op: Any) -> bool:
    return not isinstance(op, torch_private.OpOverload) or torch_private.schema_of(op).is_mutable


def _in_float64(call: Call) -> Call:
    """A reference need not work in any other dtype."""
    return call.with_arrays([widen(array) for array in call.arrays])


@dataclass
class Effects:
    # Paths of the tensors that it writes into, and of those that it puts into an argument.
    written: list[str] = field(default_factory=list)
    rebound: list[str] = field(default_factory=list)
    # Those of either kind that it also returns.
    returned: list[str] = field(default_factory=list)
    # Paths of the plain numbers that it changes inside an argument.
    counted: list[str] = field(default_factory=list)
    # The shapes of what it returns. None if it could not be run.
    shapes: list[tuple[int, ...]] | None = None

    @property
    def changed(self) -> list[str]:
        return [*self.written, *self.rebound]


def effects_of(fn: FlatFunction, call: Call, wide: bool = False) -> Effects:
    run = NativeRun(lambda *args, **kwargs: fn.returned(args, kwargs), call.with_wrt(()))
    given, numbers = tensors_by_path(run.args, run.kwargs), numbers_by_path(run.args, run.kwargs)
    before = {path: (torch_private.version_of(x), _array(x).copy()) for path, x in given.items()}
    if (outputs := run.run().outputs) is None:
        return Effects() if wide else effects_of(fn, _in_float64(call), wide=True)
    after, kept = tensors_by_path(run.args, run.kwargs), set(map(state_path, fn.own_constants))
    effects = Effects(shapes=[tuple(getattr(output, "shape", ())) for output in outputs])
    effects.rebound = [path for path, x in after.items() if given.get(path) is not x and path not in kept]
    # A write may leave the example's values as they were, as a running maximum's often does.
    effects.written = [
        path
        for path, (version, values) in before.items()
        if torch_private.version_of(given[path]) != version or not same_bits(_array(given[path]), values)
    ]
    effects.returned = [path for path in effects.changed if any(after.get(path) is y for y in outputs)]
    now = numbers_by_path(run.args, run.kwargs)
    effects.counted = [path for path, number in now.items() if numbers.get(path, number) != number]
    return effects


def _array(tensor: torch.Tensor) -> Array:
    return in_place(stored_values(tensor))


def share_apart(first: Sequence[Array], second: Sequence[Array]) -> float:
    """The largest share of an output's elements that differ by more than any rounding explains."""
    if [a.shape for a in first] != [b.shape for b in second]:
        return 1.0
    shares = [0.0]
    for pair in zip(first, second):
        a, b = (np.asarray(output.flat[:: output.size // 4096 | 1] * 1.0) for output in pair)
        if (finite := np.isfinite(a)).any():
            sizes = np.abs(a[finite])
            shares.append(float(np.sum(~(np.abs(a - b)[finite] <= 0.05 * (sizes + sizes.mean())))) / a.size)
    return max(shares)
