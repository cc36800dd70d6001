"""Custom code as a function that the engine can call again and again."""

import json
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from harness.auditing.schemas import tensors_in
from harness.auditing.state import RandomState, State
from harness.backends.torch_arrays import dtype_name
from harness.model.tree import map_leaves

# The keyword under which a call has the parameters that the code holds itself.
HELD = "held tensors"
Tensors = Sequence[torch.Tensor]


@dataclass(frozen=True, eq=False)
class UnitKernel:
    """The unit as the step ran it: from the same state, under the same autocast, with the same draws."""

    fn: Callable[..., Any]
    device: str
    # The arguments that it overwrites, by position or keyword. They follow its outputs, if it returns none.
    written: Sequence[int | str] = ()
    autocast: torch.dtype | None = None
    drawing_from: RandomState | None = None
    # Weak, or the engine would take all within reach for the kernel's own parameters.
    state: "weakref.ref[State] | None" = None
    # For the call's tensors that are within the state's reach: their positions, and the originals' ids.
    lent: Sequence[tuple[int, int]] = ()
    # Whether its backward puts gradients into `.grad` itself.
    accumulates: bool = False

    @property
    def description(self) -> str:
        """How it was run, as a saved failure's `case` holds it."""
        return json.dumps(
            {"written": list(self.written), "autocast": self.autocast and dtype_name(self.autocast)}
        )

    @classmethod
    def described(cls, description: str, fn: Callable[..., Any], device: str) -> "UnitKernel":
        how = json.loads(description) if description.startswith("{") else {}
        autocast = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(how.get("autocast", ""))
        return cls(fn, device, how.get("written", ()), autocast)

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        if not self.accumulates:
            return self._run(args, kwargs)

        def run(leaves: Tensors) -> list[torch.Tensor]:
            own = iter(leaves)
            return self._run(*map_leaves(lambda x, _: next(own) if torch.is_tensor(x) else x, (args, kwargs)))

        return on_own_leaves(run, list(tensors_in([args, kwargs])))

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if self.drawing_from:
            self.drawing_from.restore()
        given: dict[int | str, Any] = dict(enumerate(args)) | kwargs  # type: ignore[operator, assignment]
        # Autograd refuses a write into a leaf.
        given |= {k: given[k].clone() for k in self.written if getattr(given.get(k), "requires_grad", False)}
        tensors, kind = list(tensors_in(given)), torch.device(self.device).type
        run = partial(
            self.fn, *map(given.get, range(len(args))), **{k: given[k] for k in kwargs if k != HELD}
        )
        state = self.state and self.state()
        with torch.autocast(kind, self.autocast, cache_enabled=False) if self.autocast else nullcontext():
            returned = state.rerun(run, {key: tensors[at] for at, key in self.lent}) if state else run()
        return outputs_of(returned, [given.get(key) for key in self.written])


def outputs_of(returned: Any, written: Any) -> list[torch.Tensor]:
    return list(tensors_in(returned)) or list(tensors_in(written))


def autocast_on(device: torch.device) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def on_own_leaves(run: Callable[[list[torch.Tensor]], Tensors], tensors: Tensors) -> list[torch.Tensor]:
    """`run(tensors)`, differentiated by a whole backward that leaves the gradients in `.grad`.

    `run` may replace an item of its list by another leaf over the same memory.
    """
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
        return list(run(list(tensors)))
    return list(_OnOwnLeaves.apply(run, *tensors))


class _OnOwnLeaves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[list[torch.Tensor]], Tensors], *tensors: torch.Tensor) -> Any:
        def graph() -> tuple[Tensors, Tensors]:
            leaves = [each.detach().requires_grad_(each.requires_grad) for each in tensors]
            with torch.enable_grad():
                return leaves, run(leaves)

        ctx.graph, ctx.first = graph, graph()
        ctx.set_materialize_grads(False)
        outputs = [each.detach().clone() for each in ctx.first[1]]
        ctx.mark_non_differentiable(
            *(new for new, old in zip(outputs, ctx.first[1]) if not old.requires_grad)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        # A compiled backward reuses what its forward saved, and so can run only once.
        (leaves, outputs), ctx.first = ctx.first or ctx.graph(), None
        pairs = [(y, g) for y, g in zip(outputs, cotangents) if g is not None and y.requires_grad]
        torch.autograd.backward([y for y, _ in pairs], [g for _, g in pairs])
        return None, *(each.grad for each in leaves)
