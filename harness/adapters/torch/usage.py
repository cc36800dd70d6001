"""Which of the tensors that a function can reach it really uses, as one trial run shows."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import torch

from harness.adapters.randomness import random_state_kept
from harness.adapters.torch.caches import watching
from harness.adapters.torch.captures import CapturedTensor, Captures, swap_in
from harness.adapters.torch.recipes import has_grad
from harness.model import objects
from harness.model.errors import Refusal, users_code
from harness.oracles import autograd_graph
from harness.oracles.native_run import uncompiled
from harness.oracles.op_log import OpLog
from harness.oracles.widening import Widening

# Beyond this many elements, as of a whole model behind a closure, the parameters are not copied.
_MOST_COPIED = 1 << 26


class Trial:
    """One call of `fn`, with twins in place of `captured`. It may write into `arguments`: (args, kwargs)."""

    def __init__(self, fn: Any, captured: list[CapturedTensor], arguments: Any, widen: bool = False) -> None:
        args, kwargs = arguments
        devices = {str(tensor.device) for tensor in objects.leaves(arguments, torch.Tensor).values()}
        copies = sum(held.tensor.numel() for held in captured) <= _MOST_COPIED
        swaps = [(held, _twin(held.tensor, copies or held.role == "buffer")) for held in captured]
        mode = Widening() if widen else nullcontext()
        self.log, self.finished, reached = OpLog(), False, []
        with suppress(Refusal), watching(Captures(fn)), ExitStack() as stack, uncompiled():
            swap_in(stack, swaps)
            with random_state_kept(sorted(devices)), self.log, users_code(), mode:
                result = fn(*args, **kwargs)
            reached = autograd_graph.leaves(objects.leaves(result, torch.Tensor).values())
            self.finished = True
        operands = {*self.log.operand_ids, *map(id, reached)}
        # Those that it hands to an op or to a custom backward.
        self.used = [held for held, twin in swaps if id(twin) in operands]


def reads_grads(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it computes with its inputs' `.grad`. Mostly that is left over from an earlier backward."""
    arguments = tuple(args), dict(kwargs)
    tensors = {id(tensor): tensor for tensor in objects.leaves(arguments, torch.Tensor).values()}
    if not (grads := {key: tensor.grad.clone() for key, tensor in tensors.items() if has_grad(tensor)}):
        return False
    twins = {key: tensor.detach().clone() for key, tensor in tensors.items()}
    for key, grad in grads.items():
        twins[key].grad = grad
    trial = Trial(fn, Captures(fn).tensors, objects.copied(arguments, lambda x, _: twins.get(id(x), x)))
    return not trial.log.operand_ids.isdisjoint(map(id, grads.values()))


def _twin(tensor: torch.Tensor, copy: bool) -> torch.Tensor:
    twin = (tensor.detach().clone() if copy else tensor.detach()).requires_grad_(tensor.requires_grad)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and type(twin) is torch.Tensor:
        twin = twin.as_subclass(type(tensor))
    vars(twin).update(vars(tensor) | vars(twin))
    return twin
