"""Which of the tensors that a function can reach it really uses."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from harness.frontends import tracing
from harness.frontends.caches import Caches
from harness.frontends.compiling import eagerly
from harness.frontends.holdings import Held, lend
from harness.model import objects

# Beyond this many elements, as of a whole model behind a closure, the parameters are not copied.
_MOST_COPIED = 1 << 26


def used(fn: Any, held: Sequence[Held], run: Callable[[], Any]) -> tuple[list[Held], bool]:
    """Those that `run`, a call of `fn`, hands to an op or a custom backward, and whether it finished."""
    copies = sum(each.tensor.numel() for each in held) <= _MOST_COPIED
    loans = [(each, _twin(each.tensor, copies or each.role == "buffer")) for each in held]
    trace, finished = tracing.Trace(), False
    with suppress(Exception), Caches(fn).watched() as watch, ExitStack() as stack, eagerly():
        watch.forgets = True
        lend(stack, loans)
        with trace:
            result = run()
        trace.operands.update(map(id, tracing.leaves(objects.leaves(result, torch.Tensor).values())))
        finished = True
    return [each for each, twin in loans if id(twin) in trace.operands], finished


def _twin(tensor: torch.Tensor, copy: bool) -> torch.Tensor:
    twin = (tensor.detach().clone() if copy else tensor.detach()).requires_grad_(tensor.requires_grad)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and type(twin) is torch.Tensor:
        twin = twin.as_subclass(type(tensor))
    vars(twin).update(vars(tensor) | vars(twin))
    return twin
