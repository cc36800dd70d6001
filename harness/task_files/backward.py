"""What a model's backward reaches. For a solution, this runs in its own process."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.adapters import memory
from harness.backends.torch import TorchBackend, differentiate
from harness.model.call import Call
from harness.model.errors import one_line
from harness.oracles import autograd_graph
from harness.variants.torch_contexts import watching_backwards


class Reach(NamedTuple):
    # The positions that get a gradient, and those that take one and get none.
    positions: Sequence[int] = ()
    missed: Sequence[int] = ()
    # The names of the solution's own parameters that get one. The task has nothing like them.
    own: Sequence[str] = ()
    # The hand-written backwards that return None where a gradient is needed.
    withholding: Sequence[str] = ()
    # What asking for a gradient raised, and whether a hand-written backward is to blame.
    error: str | None = None
    is_broken: bool = False


def differentiable(reference: Callable[..., Any], call: Call) -> tuple[list[int], list[int]]:
    """The positions for which the task may be asked for a gradient, and those that then get one."""

    def attempt(wrt: Sequence[int]) -> list[int]:
        tensors = TorchBackend().tensors(call.with_wrt(wrt))
        with memory.Meter(call.device):
            return _reached(call.apply(reference, tensors), {at: tensors[at] for at in wrt})

    with suppress(RuntimeError):
        return list(call.wrt), attempt(call.wrt)
    # Some input, such as a loss's weights, has no derivative.
    allowed, reached = [], []
    for at in call.wrt:
        with suppress(RuntimeError):
            reached += attempt([at])
            allowed.append(at)
    return allowed, reached


def reach(outputs: list[Any], call: Call, tensors: Sequence[torch.Tensor], own: Mapping[str, Any]) -> Reach:
    """Of a backward from the solution's `outputs` to the call's tensors, and to its `own` parameters."""
    withholding: list[str] = []
    watching_backwards(withholding)(lambda _: outputs, call, tensors)
    running: list[Any] = []
    for node in filter(autograd_graph.is_custom, autograd_graph.nodes(outputs)):
        node.register_prehook(lambda _, node=node: running.append(node))
        node.register_hook(lambda *_: running.clear())
    try:
        reached = _reached(outputs, {**{at: tensors[at] for at in call.wrt}, **own})
    except Exception as error:
        declined = TorchBackend().is_unsupported(error) or _has_no_formula(error)
        return Reach(error=one_line(error), is_broken=bool(running) and not declined)
    positions, missed = [at for at in call.wrt if at in reached], [at for at in call.wrt if at not in reached]
    return Reach(positions, missed, [name for name in own if name in reached], withholding)


def _reached(outputs: list[Any], inputs: Mapping[Any, torch.Tensor]) -> list[Any]:
    """The keys of the inputs that get a gradient."""
    roots = autograd_graph.tracked(outputs)
    gradients = differentiate(roots, list(inputs.values()), list(map(torch.ones_like, roots)))
    return [key for key, gradient in zip(inputs, gradients) if gradient is not None]


def _has_no_formula(error: Exception) -> bool:
    """A registered op that was given none still has a backward: one of torch's own, which only raises."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return last.name == "backward" and Path(last.filename).is_relative_to(Path(torch.__file__).parent)
