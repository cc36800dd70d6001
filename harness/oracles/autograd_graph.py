"""The graph that a run of a torch function recorded."""

from collections.abc import Iterable
from typing import Any

import torch

from harness.backends.torch import differentiate
from harness.model.errors import users_code
from harness.torch_private import forward_class


def tracked(outputs: Iterable[Any] | None) -> list[torch.Tensor]:
    return [output for output in outputs or () if getattr(output, "requires_grad", False)]


def nodes(outputs: Iterable[Any] | None) -> list[Any]:
    pending = [output.grad_fn for output in tracked(outputs)]
    seen: dict[Any, None] = {}
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen[node] = None
            pending += [child for child, _ in node.next_functions]
    return list(seen)


def is_custom(node: Any) -> bool:
    """Whether it is the backward of an `autograd.Function` or of a registered op."""
    return isinstance(node, torch.autograd.function.FunctionCtx)


def is_plumbing(node: Any) -> bool:
    """Whether a custom node is torch's or our own, as that of a checkpoint is, and so no user's kernel."""
    return forward_class(node).__module__.partition(".")[0] in ("torch", "harness")


def leaves(outputs: Iterable[Any] | None) -> list[torch.Tensor]:
    """The tensors to which a backward from `outputs` would give a gradient."""
    return [node.variable for node in nodes(outputs) if not is_custom(node) and hasattr(node, "variable")]


def backward(outputs: Iterable[Any] | None, inputs: Iterable[torch.Tensor]) -> None:
    """Run a backward for its effects, or for its Refusal. The graph is kept."""
    if (roots := tracked(outputs)) and (wanted := tracked(inputs)):
        with users_code():
            differentiate(roots, wanted, list(map(torch.ones_like, roots)))
