"""A function as a whole step, forward and backward, with the state that it then leaves for its outputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.oracles import reference_oracle
from harness.adapters.torch.pair import Pair
from harness.adapters.torch.paths import label, positions_by_path, state_path, tensors_by_path, value_name
from harness.adapters.torch.probe import Probe
from harness.adapters.torch.recipes import unwrapped
from harness.backends.device_array import in_place
from harness.judge.elements import same_bits
from harness.judge.task import Context, Task
from harness.model.call import Call
from harness.model.obligations import Ledger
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
        if not (self.backward and given and any(root.grad_fn for root in roots)):
            return first, first
        weights = [torch.linspace(0.5, 1.5, root.numel()).to(root).view(root.shape) for root in roots]
        torch.autograd.grad(roots, given, weights, allow_unused=True)
        # The substituted buffers are still in place, and the backward may have rebound them.
        now = tensors_by_path(args, kwargs)
        now |= {state_path(name): captured.current() for name, captured in self.captured.items()}
        return first, [unwrapped(now[path])[0].detach().clone() for path in self.paths]


def whole_step(task: Task, pair: Pair) -> Task | None:
    """None unless a backward changes state. With no reference, that must stay as the forward left it."""
    if not (paths := _state_to_compare(pair)):
        return None
    candidate = Step(task.fn, paths, [label(path, task.call) for path in paths])
    reference = Step(pair.reference.fn, paths) if pair.reference else candidate.replace(backward=False)
    oracle = reference_oracle(Probe(reference, task.call), pair.tapes)
    oracle.exact = False
    settings = replace(task.settings, checks=("output",), skip=frozenset())
    return replace(task, fn=candidate, oracle=oracle, settings=settings, ledger=Ledger(), context=Context())


def _state_to_compare(pair: Pair) -> list[str]:
    """Paths of the state that a backward changes. What cannot be compared is owed."""
    call, candidate, reference = pair.call, pair.candidate.fn, pair.reference and pair.reference.fn
    if not ((state := set(call.mutates) - set(call.wrt)) and any(pair.candidate.tracked)):
        return []
    names = {path: value_name(call.names[at]) for path, at in positions_by_path(call).items() if at in state}
    paths = [path for path, name in names.items() if not pair.settings.waives(name)]
    changed = _changed_by_backward(candidate, call, paths)
    compared = {*candidate.kept, *(reference or candidate).written}
    if reference and not reference.detached:
        lacking = set(map(state_path, (*reference.unshared(call), *reference.own_constants)))
        other = [path for path in _changed_by_backward(reference, call, paths) if path not in lacking]
        changed = list(dict.fromkeys([*changed, *other]))
        compared |= {*other, *map(state_path, reference.substitutions)}
    for path in changed:
        if path not in compared and (reference or pair.op):
            reason = "the function's backward updates it, and the reference's does not"
            pair.owe(names[path], "give a reference that updates it too", reason)
    return [path for path in changed if path in compared and not pair.op]


def _changed_by_backward(fn: FlatFunction, call: Call, paths: Sequence[str]) -> list[str]:
    """Those of `paths` that the backward writes into or rebinds, as a recomputed forward does."""
    if (outputs := NativeRun(Step(fn, paths).states, call).run().outputs) is None:
        # The checks say who is at fault.
        return []
    states = outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :]
    return [path for path, a, b in zip(paths, *states) if not same_bits(in_place(a), in_place(b))]
