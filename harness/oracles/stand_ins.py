"""A submodule whose backward is waived keeps its forward, and gets a fixed linear map for a derivative.

Both sides get the same map. So all that lies upstream is still compared, for an arbitrary cotangent.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from harness.model import objects
from harness.model.call import Call
from harness.model.dtypes import Array, widen
from harness.oracles.differenced import DifferencedOracle
from harness.oracles.op_log import is_inexact
from harness.oracles.protocol import Evaluation, Oracle
from harness.oracles.rounding.noise import Noise

# From a submodule's input or output to the value at which the map is anchored.
_ANCHOR: ContextVar[Callable[[torch.Tensor], torch.Tensor]] = ContextVar(
    "anchor", default=torch.Tensor.detach
)


@contextmanager
def standing_in(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    shifts: list[list[torch.Tensor]] = []

    def before(_: torch.nn.Module, args: Any, kwargs: Any) -> None:
        # Now, since the submodule may overwrite its inputs.
        given = filter(is_inexact, objects.leaves((args, kwargs), torch.Tensor).values())
        shifts.append([_flat(_ANCHOR.get()(x) - x).nan_to_num(0.0, 0.0, 0.0) for x in given])

    def after(_: torch.nn.Module, args: Any, result: Any) -> Any:
        parts, start = shifts.pop(), 0

        def moved(y: Any, _: str) -> Any:
            nonlocal start
            if not (torch.is_tensor(y) and is_inexact(y)):
                return y
            start += y.numel()
            shift = _mapped(torch.cat([y.new_zeros(0).real, *parts]), y.numel(), start)
            return _ANCHOR.get()(y) - shift.view(y.shape).to(y.dtype)

        return objects.copied(result, moved)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after))
        yield


def _flat(x: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(x) if x.is_complex() else x).reshape(-1)


def _mapped(x: torch.Tensor, size: int, seed: int) -> torch.Tensor:
    """`x` repeated or folded to `size` elements, with weights of both signs that are exact in any dtype."""
    if not (len(x) and size):
        return x.new_zeros(size)
    rows = -(-len(x) // size)
    terms = x.repeat(-(-rows * size // len(x)))[: rows * size]
    steps = (torch.arange(rows * size, device=x.device) + seed) * 40503 // 8192 % 8
    return (terms * ((steps.to(x.dtype) - 3.5) / 2)).view(rows, size).sum(0)


def anchored(oracle: Oracle, call: Call) -> Oracle:
    """For finite differences near `call`: the submodules' outputs move as the map says, and no otherwise."""
    oracle = oracle.own if isinstance(oracle, DifferencedOracle) else oracle
    tape: list[torch.Tensor] = []

    def record(x: torch.Tensor) -> torch.Tensor:
        tape.append(x.detach().clone())
        return tape[-1]

    def evaluate(call: Call, arrays: Sequence[Array], noise: Noise | None = None) -> Evaluation:
        recorded = iter(tape)
        token = _ANCHOR.set((lambda _: next(recorded)) if tape else record)
        try:
            return oracle.evaluate(call, arrays, noise)
        finally:
            _ANCHOR.reset(token)

    evaluate(call, list(map(widen, call.arrays)))
    other = copy.copy(oracle)
    other.evaluate = evaluate  # type: ignore[method-assign]
    return other
