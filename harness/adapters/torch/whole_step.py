"""A function as a whole step, forward and backward, with the state that it then leaves for its outputs."""

from collections.abc import Sequence
from typing import Any

import torch

from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.paths import state_path, tensors_by_path
from harness.adapters.torch.recipes import unwrapped
from harness.backends.device_array import in_place
from harness.judge.elements import same_bits
from harness.model.call import Call
from harness.oracles import autograd_graph
from harness.oracles.native_run import NativeRun


class Step(FlatFunction):
    # Without it, the state is as the forward leaves it.
    backward = True

    def __init__(self, fn: FlatFunction, paths: Sequence[str], state_names: Sequence[str] = ()) -> None:
        vars(self).update(vars(fn))
        self.paths, self.state_names = paths, state_names

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self.states(*args, **kwargs)[self.backward]

    def states(self, /, *args: Any, **kwargs: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """After the forward, and after the backward."""
        given = autograd_graph.tracked(tensors_by_path(args, kwargs).values())
        outputs = FlatFunction.__call__(self.replace(kept=self.paths), *args, **kwargs)
        first, roots = outputs[len(outputs) - len(self.paths) :], autograd_graph.tracked(outputs)
        if not (self.backward and given and any(each.grad_fn for each in roots)):
            return first, first
        weights = [torch.linspace(0.5, 1.5, each.numel()).to(each).view(each.shape) for each in roots]
        torch.autograd.grad(roots, given, weights, allow_unused=True)
        # The backward's loans are still in place, and it may have rebound them.
        now = tensors_by_path(args, kwargs)
        now |= {state_path(name): each[0].refs[0].get() for name, each in self.substitutions.items()}
        return first, [unwrapped(now[path])[0].detach().clone() for path in self.paths]


def changed_by_backward(fn: FlatFunction, call: Call, paths: Sequence[str]) -> list[str]:
    """Those of `paths` that the backward writes into or rebinds, as a recomputed forward does."""
    step = Step(fn, paths)
    if (outputs := NativeRun(step.states, call).run().outputs) is None:
        # The checks say who is at fault.
        return []
    states = outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :]
    return [path for path, a, b in zip(paths, *states) if not same_bits(in_place(a), in_place(b))]
