"""Which of the tensors that a function can reach it really uses."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from harness.adapters.randomness import random_state_kept
from harness.adapters.torch.caches import Caches
from harness.adapters.torch.captures import CapturedTensor, Captures, swap_in
from harness.adapters.torch.recipes import has_grad
from harness.model import objects
from harness.model.errors import Refusal, users_code
from harness.oracles import autograd_graph
from harness.oracles.native_run import eagerly
from harness.oracles.op_log import OpLog

# Beyond this many elements, as of a whole model behind a closure, the parameters are not copied.
_MOST_COPIED = 1 << 26


def used(
    fn: Any, captured: Sequence[CapturedTensor], run: Callable[[], Any]
) -> tuple[list[CapturedTensor], bool]:
    """Those that `run`, a call of `fn`, hands to an op or a custom backward, and whether it finished."""
    copies = sum(each.tensor.numel() for each in captured) <= _MOST_COPIED
    swaps = [(each, _twin(each.tensor, copies or each.role == "buffer")) for each in captured]
    log, reached, finished = OpLog(), [], False
    with suppress(Refusal), Caches(fn).watched() as watch, ExitStack() as stack, eagerly():
        watch.forgets = True
        swap_in(stack, swaps)
        with log, users_code():
            result = run()
        reached = autograd_graph.leaves(objects.leaves(result, torch.Tensor).values())
        finished = True
    operands = {*log.operand_ids, *map(id, reached)}
    return [captured for captured, twin in swaps if id(twin) in operands], finished


def reads_grads(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it computes with its inputs' `.grad`. Mostly that is left over from an earlier backward."""
    if not any(map(has_grad, objects.leaves((tuple(args), kwargs), torch.Tensor).values())):
        return False
    twins: dict[int, torch.Tensor] = {}
    grads: list[Any] = []

    def twin(leaf: Any, _: str) -> Any:
        if isinstance(leaf, torch.Tensor) and id(leaf) not in twins:
            twins[id(leaf)] = leaf.detach().clone()
            if leaf.is_leaf and leaf.grad is not None:
                twins[id(leaf)].grad = leaf.grad.clone()
                grads.append(twins[id(leaf)].grad)
        return twins.get(id(leaf), leaf)

    args, kwargs = objects.copied((tuple(args), dict(kwargs)), twin)
    log = OpLog()

    def run() -> None:
        with log:
            fn(*args, **kwargs)

    with random_state_kept(sorted({str(each.device) for each in twins.values()})):
        used(fn, Captures(fn).tensors, run)
    return not log.operand_ids.isdisjoint(map(id, grads))


def _twin(tensor: torch.Tensor, copy: bool) -> torch.Tensor:
    twin = (tensor.detach().clone() if copy else tensor.detach()).requires_grad_(tensor.requires_grad)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and type(twin) is torch.Tensor:
        twin = twin.as_subclass(type(tensor))
    vars(twin).update(vars(tensor) | vars(twin))
    return twin
