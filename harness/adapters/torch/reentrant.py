"""A backward that runs a backward of its own, as reentrant checkpointing does.

Its gradients arrive only in `.grad`, and only under `backward()`. Here it is made to return them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from harness import torch_private
from harness.backends.torch import writable_copy
from harness.oracles import autograd_graph


def may_reenter(outputs: Sequence[Any] | None) -> bool:
    """Whether some backward was left a function, which it may mean to run again."""
    contexts = filter(autograd_graph.is_custom, autograd_graph.nodes(outputs))
    return any(callable(value) for context in contexts for value in vars(context).values())


def accumulating(
    run: Callable[[Sequence[torch.Tensor]], list[Any]], tensors: Sequence[torch.Tensor]
) -> list[Any]:
    """The outputs of `run(tensors)`, differentiable by `torch.autograd.grad`."""
    return list(_Accumulating.apply(run, *tensors))


class _Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Any, *tensors: torch.Tensor) -> tuple[Any, ...]:
        # Even a frozen one: a checkpoint whose inputs need no gradient gives none to its parameters either.
        ctx.leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with torch.enable_grad():
            inputs = [new if old.is_leaf else writable_copy(new) for new, old in zip(ctx.leaves, tensors)]
            ctx.outputs = run(inputs)
        ctx.set_materialize_grads(False)
        outputs = [output.detach() if torch.is_tensor(output) else output for output in ctx.outputs]
        ctx.mark_non_differentiable(
            *(new for new, old in zip(outputs, ctx.outputs) if torch.is_tensor(old) and not old.requires_grad)
        )
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        for leaf in ctx.leaves:
            leaf.grad = None
        pairs = [pair for pair in zip(ctx.outputs, cotangents) if pair[1] is not None]
        with torch_private.reentrant_checkpoints_allowed():
            torch.autograd.backward([y for y, _ in pairs], [g for _, g in pairs], retain_graph=True)
        return None, *(leaf.grad for leaf in ctx.leaves)
