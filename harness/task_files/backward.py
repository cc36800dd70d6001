"""What a model's backward reaches. For a solution, this runs in its own process."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from harness import engine
from harness.adapters.torch.arguments import gather
from harness.adapters.torch.backend import UsersFunction
from harness.adapters.torch.caches import left_as_found
from harness.adapters.torch.plan import task_for
from harness.backends.torch import TorchBackend, differentiate
from harness.backends.torch_arrays import to_array
from harness.model.call import Call
from harness.model.dtypes import dtype_of
from harness.model.errors import one_line
from harness.model.result import Outcome
from harness.model.settings import Settings
from harness.model.tree import map_leaves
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


def reached(backend: TorchBackend, fn: Any, call: Call) -> list[int]:
    """The positions in `call.wrt` that a backward gives a gradient."""
    run = backend.forward(fn, call)
    assert run.pullback is not None
    outputs = list(map(to_array, run.outputs))
    gradients = run.pullback([np.ones_like(each) if dtype_of(each).inexact else None for each in outputs])
    return [at for at, gradient in zip(call.wrt, gradients) if gradient is not None]


def reach(
    forward: Callable[[], list[Any]], call: Call, tensors: Sequence[torch.Tensor], own: Mapping[str, Any]
) -> Reach:
    withholding: list[str] = []
    outputs = autograd_graph.tracked(watching_backwards(withholding)(lambda _: forward(), call, tensors))
    running: list[Any] = []
    for node in filter(autograd_graph.is_custom, autograd_graph.nodes(outputs)):
        node.register_prehook(lambda _, node=node: running.append(node))
        node.register_hook(lambda *_: running.clear())
    try:
        wanted = [*(tensors[at] for at in call.wrt), *own.values()]
        gradients = differentiate(outputs, wanted, list(map(torch.ones_like, outputs)))
    except Exception as error:
        declined = TorchBackend().is_unsupported(error) or _has_no_formula(error)
        return Reach(error=one_line(error), is_broken=bool(running) and not declined)
    positions = [at for at, gradient in zip(call.wrt, gradients) if gradient is not None]
    names = [name for name, gradient in zip(own, gradients[len(call.wrt) :]) if gradient is not None]
    return Reach(positions, [at for at in call.wrt if at not in positions], names, withholding)


def _has_no_formula(error: Exception) -> bool:
    """A registered op that was given none still has a backward: one of torch's own, which only raises."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return last.name == "backward" and Path(last.filename).is_relative_to(Path(torch.__file__).parent)


@contextmanager
def frozen(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    trained = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
    try:
        for tensor in trained:
            tensor.requires_grad_(False)
        yield
    finally:
        for tensor in trained:
            tensor.requires_grad_()


def check_derivative(model: torch.nn.Module, args: Sequence[Any], settings: Settings) -> Outcome:
    """As `harness.check` with no reference: are its parameters' gradients the derivative of its forward?"""

    def solution(*inputs: Any) -> Any:
        return model(*copies_of(inputs))

    example = gather(solution, args, {}, [], None)
    call = example.call("ModelNew").with_wrt([at for at in example.wrt if at in example.pinned])
    with left_as_found(solution), engine.session(UsersFunction(), call.device):
        outcome = engine.run(task_for(solution, call, None, settings)).checks["gradient"]
    return Outcome(outcome.status, outcome.message)


def copies_of(inputs: Any) -> Any:
    return map_leaves(lambda leaf, _: leaf.clone() if torch.is_tensor(leaf) else leaf, inputs)


def tensors_among(inputs: Any) -> list[torch.Tensor]:
    """In the order of a Call's positions."""
    leaves: list[Any] = []
    map_leaves(lambda leaf, _: leaves.append(leaf), inputs)
    return list(filter(torch.is_tensor, leaves))
