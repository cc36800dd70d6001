"""The other ways in which a torch function gets called, each as a Task that calls it so."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.backends.protocol import Arrays, Run
from harness.backends.torch import TorchBackend, differentiate
from harness.backends.torch_arrays import to_tensor
from harness.judge.task import Task
from harness.model.call import Call
from harness.oracles import autograd_graph
from harness.oracles.op_log import op_name
from harness.torch_private import Mode, schema_of, tree_leaves, tree_map_only
from harness.variants.indexing import MASKING

Tensors = Sequence[torch.Tensor]
Function = Callable[[Tensors], list[Any]]
# From the function, as one of a call's flat tensors, to its flat outputs.
Way = Callable[[Function, Call, Tensors], list[Any]]
_HALVES = (torch.float16, torch.bfloat16)


def applies(task: Task) -> bool:
    return isinstance(task.backend, TorchBackend) and not task.backend.compiles


def can_look_inside(task: Task) -> bool:
    """Whether the function's own ops may be watched."""
    return task.treatment.looks_inside and applies(task)


def calling(task: Task, way: Way) -> Task:
    own: Any = task.backend
    backend = copy.copy(own)
    backend.apply = lambda fn, call, tensors: way(lambda given: own.apply(fn, call, given), call, tensors)
    return replace(task, backend=backend)


def inside(task: Task, backward: AbstractContextManager[Any], forward: bool = False) -> Task:
    """With each backward, and if `forward` each forward too, inside a context that can be entered again."""
    own, backend = task.backend, copy.copy(task.backend)

    def run_forward(fn: Any, call: Call) -> Run:
        with backward if forward else nullcontext():
            run = Run(*own.forward(fn, call))

        def pullback(cotangents: Arrays) -> Arrays:
            assert run.pullback is not None
            with backward:
                return run.pullback(cotangents)

        return run._replace(pullback=pullback)

    backend.forward = run_forward  # type: ignore[method-assign]
    return replace(task, backend=backend)


def without_grad(fn: Function, call: Call, tensors: Tensors) -> list[Any]:
    with torch.no_grad():
        return fn(tensors)


def _widened(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.dtype in _HALVES else value


def autocast(fn: Function, call: Call, tensors: Tensors) -> list[Any]:
    with torch.autocast(torch.device(call.device).type, torch.bfloat16):
        outputs = fn(tensors)
    # Autocast leaves the dtype of a result open.
    return list(map(_widened, outputs))


def mapped(other: Call, positions: Sequence[int], last: bool) -> Way:
    """Under vmap, as the second of three entries. The batch is the first axis, or the `last`."""

    def way(fn: Function, call: Call, tensors: Tensors) -> list[Any]:
        def of_batched(*batched: torch.Tensor) -> list[Any]:
            given = dict(zip(positions, batched))
            return fn([given.get(at, tensor) for at, tensor in enumerate(tensors)])

        beside = {at: to_tensor(other.arrays[at].copy(), str(tensors[at].device)) for at in positions}
        stacked = [torch.stack([beside[at], tensors[at], beside[at]], -last) for at in positions]
        axes = tuple(batch.ndim - 1 if last else 0 for batch in stacked)
        return [output[1] for output in torch.vmap(of_batched, axes)(*stacked)]

    return way


def after_update(other: Call, positions: Sequence[int]) -> Way:
    """After a forward and a backward on the same tensors, when they held other values."""

    def way(fn: Function, call: Call, tensors: Tensors) -> list[Any]:
        values = {at: tensors[at].detach().clone() for at in positions}
        with torch.no_grad():
            for at in positions:
                tensors[at].copy_(to_tensor(other.arrays[at].copy(), str(tensors[at].device)))
        outputs = fn(tensors)
        ones = [torch.ones_like(y) if torch.is_tensor(y) else None for y in outputs]
        differentiate(outputs, [tensors[at] for at in call.wrt], ones)
        with torch.no_grad():
            for at in positions:
                tensors[at].copy_(values[at])
        return fn(tensors)

    return way


def watching_backwards(withheld: list[str]) -> Way:
    """Notes each autograd.Function whose backward gives None for an input that takes a gradient."""

    def watch(node: Any) -> None:
        wanted = [child is not None for child, _ in node.next_functions]

        def hook(gradients: Any, _: Any) -> None:
            if any(needed and gradient is None for needed, gradient in zip(wanted, gradients)):
                withheld.append(node.name())

        node.register_hook(hook)

    def way(fn: Function, call: Call, tensors: Tensors) -> list[Any]:
        outputs = fn(tensors)
        for node in filter(autograd_graph.is_custom, autograd_graph.nodes(outputs)):
            watch(node)
        return outputs

    return way


def modules_of(fn: Any) -> list[torch.nn.Module]:
    """Those behind a user's function."""
    found = getattr(getattr(fn, "captures", None), "modules", None)
    return found if isinstance(found, list) else []


def reference_of(task: Task) -> Any:
    """The callable that the oracle runs, if it has one. With no reference, that is the function itself."""
    return getattr(task.oracle, "fn", None)


@contextmanager
def in_mode(training: bool, *modules: torch.nn.Module) -> Iterator[None]:
    """By the flags alone: an overridden `train` may change the caller's weights."""
    before = {module: module.training for module in modules}
    try:
        for module in before:
            module.training = training
        yield
    finally:
        for module, was_training in before.items():
            module.training = was_training


class StockBackwardInFloat32(Mode):
    """Several of PyTorch's own backward kernels sum in half precision."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op_name(func)
        dtypes = [leaf.dtype for leaf in tree_leaves(args) if torch.is_tensor(leaf)]
        stock = getattr(func, "namespace", "") == "aten" and name.endswith("_backward")
        if not (stock and dtypes and dtypes[0] in _HALVES) or schema_of(func).is_mutable or "softmax" in name:
            return func(*args, **kwargs)
        self.kernels.add(name)
        result = func(*tree_map_only(torch.Tensor, _widened, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda x: x.to(dtypes[0]) if x.is_floating_point() else x, result)


class EmptyRowsAreZero(TorchFunctionMode):
    """A softmax gives zeros for a row that is masked throughout, as PyTorch's own attention does."""

    met_one = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        axis = kwargs.get("dim", args[1] if args[1:] else None)
        if getattr(func, "__name__", "") != "softmax" or not args or not isinstance(axis, int):
            return func(*args, **kwargs)
        empty = (args[0] <= MASKING).all(axis, keepdim=True)
        self.met_one |= bool(empty.any())
        return func(args[0].masked_fill(empty, 0), *args[1:], **kwargs) * ~empty
