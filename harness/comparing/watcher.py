"""Finding the steps in any training loop, from its ops and from torch's global hooks.

An update begins when a gradient is used: by an optimizer, or by an op that writes its parameter. It ends when
the next forward begins, so it holds whatever else changes a weight. A round is a forward, a backward and an
update. A step is usually one round, and a GAN's is two: it lasts until some parameter is updated again.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from harness import torch_private
from harness.comparing import half_sums, hooks
from harness.comparing.evidence import Evidence
from harness.comparing.inventory import Entry, Inventory, digest
from harness.comparing.masters import Masters, is_narrow
from harness.oracles.op_log import op_name, tensors_in
from harness.oracles.tape import is_plain, is_random, written_by
from harness.process.scripts import Enough
from harness.torch_private import Mode, memory_of


class Held(NamedTuple):
    """A parameter as the backward left it. A loop may then rebind its `.data`, which no op shows."""

    parameter: torch.Tensor
    data: torch.Tensor
    gradient: torch.Tensor | None


class Watcher(Mode):
    """A subclass has `run_op`, `gradients_used` and `round_ended`."""

    def __init__(self, steps: int, on_step: Callable[[int], None]) -> None:
        super().__init__()
        self.inventory, self.evidence = Inventory(), Evidence()
        self.steps, self.step, self.round, self._on_step = steps, 0, 0, on_step
        # A verdict or a bug of ours. It must not pass through the user's code, which might catch it.
        self.error: Exception | None = None
        self.used: set[Entry] = set()
        self.started = self.done = self._busy = self._updating = self._in_backward = self._had_backward = (
            False
        )
        self.goes_on, self._stepping, self._depth = True, 0, 0
        self._process = os.getpid()
        self._updated: set[Entry] = set()
        self._forward_uses: set[tuple[Any, int, int]] = set()
        self._held: dict[int, Held] = {}
        self._by_memory: dict[int, list[torch.Tensor]] = {}
        self._by_gradient: dict[int, list[torch.Tensor]] = {}
        self._buffers: dict[int, torch.Tensor] = {}
        self._rewritten: list[torch.Tensor] = []
        self.masters: Masters | None = None
        self._fed: nn.Module | None = None

    def run_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def gradients_used(self, gradients: dict[Entry, torch.Tensor | None], scale: Any, by_hand: bool) -> None:
        """Before the update. A fused optimizer is yet to divide them by the loss `scale`, if given."""
        raise NotImplementedError

    def gradients_rewritten(self, entries: Sequence[Entry]) -> None:
        """After the step of an optimizer that has changed these gradients, as one that clips them does."""

    def round_ended(self, changed: dict[Entry, torch.Tensor], starts: dict[Entry, torch.Tensor]) -> None:
        """`starts` has what the master weights, which only the first update shows, were before it."""
        raise NotImplementedError

    def before_update(self, entry: Entry) -> torch.Tensor:
        held = self._held.get(id(entry.tensor))
        return held.data if held else entry.tensor.detach()

    @contextmanager
    def watching(self) -> Iterator[None]:
        def made(module: nn.Module) -> None:
            self.inventory.modules.setdefault(module, False)

        with hooks.installed(made, self.enter, self.leave, self._before_step, self._after_step), self:
            yield

    def finish(self) -> None:
        """After the run has returned."""
        self.goes_on = False
        with suppress(Enough):
            self.aside(self._forward_begins, False)

    def aside(self, work: Callable[..., Any], *args: Any) -> Any:
        """Our own work, in the midst of the user's. It raises Enough to end the run."""
        if self._busy or self.done:
            return None
        self._busy = True
        try:
            with (
                torch_private.disable_current_modes(),
                torch_private.disable_autocast(),
                torch_private.disable_functorch(),
                torch.no_grad(),
            ):
                return work(*args)
        except (Enough, Exception) as error:
            self.done, self.error = True, error if isinstance(error, Exception) else None
            raise Enough from None
        finally:
            self._busy = False

    def enter(self, module: nn.Module, args: Any) -> None:
        if torch_private.current_graph_task_id() == -1:
            self.inventory.modules[module] = True
            if not (self._depth or self._stepping):
                self.aside(self._forward_begins, False)
            if self._fed in (None, module) and args and torch.is_tensor(args[0]):
                self.aside(self._note_batch, module, args[0])
            self._depth += 1

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch_private.current_graph_task_id() == -1:
            self._depth = max(self._depth - 1, 0)

    def _note_batch(self, module: nn.Module | None, batch: torch.Tensor) -> None:
        if (
            batch.grad_fn is None
            and batch.ndim
            and batch.numel()
            and is_plain(batch)
            and not batch.is_complex()
        ):
            positions = torch.arange(batch.shape[-1], device=batch.device)
            if not (batch == positions).all():
                self.evidence.batches *= module is self._fed
                self._fed = module
                self.evidence.batches.append(batch.detach().to("cpu", copy=True))

    @torch.compiler.disable
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A data loader's worker is forked with this mode on.
        if self.done or not hasattr(func, "tags") or os.getpid() != self._process:
            return func(*args, **kwargs)
        name = op_name(func)
        self._notice_backward()
        if not (self._in_backward or self._stepping or name in ("detach", "alias")):
            self._notice_forward(func, args)
        if self._had_backward or self._updating:
            self._notice_update(name, args, list(filter(is_plain, written_by(func, args, kwargs))))
        wide = half_sums.in_float32(func, name, args, kwargs) if self._in_backward else None
        result = self.run_op(func, args, kwargs)
        if wide is not None:
            half_sums.overwrite(result, wide)
            self.evidence.has_half_sums = True
        if self.started and not self._updating:
            self.evidence.note_op(name, args)
            # Data may be drawn anywhere. Noise is drawn in a module, or for a tensor of the model's.
            in_model = self._depth or name in ("bernoulli", "native_dropout") or self._in_backward
            if is_random(func) and (in_model or any(x.requires_grad for x in tensors_in(args))):
                self.evidence.note_draw(name, args, result, self._in_backward)
        return result

    def _notice_backward(self) -> None:
        if (running := torch_private.current_graph_task_id() != -1) != self._in_backward:
            self._in_backward = running
            self.aside(self._backward_begins if running else self._backward_ends)

    def _notice_forward(self, func: Any, args: Any) -> None:
        """For a forward that calls no module first. An update may read a parameter in grad mode too."""
        in_function = not torch_private.is_forward_grad_enabled() and not torch.is_inference_mode_enabled()
        operands = list(tensors_in(args)) if torch.is_grad_enabled() or in_function else []
        for leaf in (x for x in operands if x.requires_grad and x.is_leaf):
            use = func, id(leaf), len(operands)
            if self._held or self._updating:
                if not (in_function or use in self._forward_uses):
                    continue
                self.aside(self._forward_begins, in_function)
            elif not self.started:
                self.aside(self._forward_begins, False)
            self._forward_uses.add(use)
            self.inventory.note_read(leaf)
            # With no module, the batch is what first meets a parameter.
            batches = [x for x in operands if x.ndim > 1 and not x.requires_grad]
            if batches and not (self._depth or self.evidence.batches):
                self.aside(self._note_batch, None, batches[0])

    def _notice_update(self, name: str, args: Any, written: Sequence[torch.Tensor]) -> None:
        if self.masters and not self._depth:
            self.masters.before_op(name, args, written)
        operands = [x for x in tensors_in(args) if is_plain(x)] if written else []
        read = set(map(memory_of, operands))
        # Neither `max_norm` in a forward is an update, nor is a copy to a replica.
        is_copy = (
            name.endswith("copy") and read <= self._by_memory.keys() and len({x.dtype for x in operands}) == 1
        )
        for memory in map(memory_of, written):
            self._buffers.pop(memory, None)
            updated = [] if self._depth or is_copy else list(self._by_memory.get(memory, ()))
            if updated:
                self._by_memory[memory] = []
            for parameter in self._by_gradient.get(memory, ()) if not self._in_backward else ():
                # Weight decay that is added to the gradient is part of the update.
                updated += [parameter] * (memory_of(parameter) in read or self._is_rebound(parameter))
                self._rewritten += [parameter] * (self._stepping > 0)
            if updated:
                self.aside(self._use, updated, None, True)

    def _is_rebound(self, parameter: torch.Tensor) -> bool:
        held = self._held.get(id(parameter))
        return held is not None and not held.data.is_set_to(parameter) and held.gradient is not None

    def _forward_begins(self, late: bool) -> None:
        """It is `late` if compiled code may have begun already, and changed a buffer."""
        if not self.started:
            self.started = True
            self.inventory.note_buffers()
        if rebound := [held.parameter for held in self._held.values() if self._is_rebound(held.parameter)]:
            self._use(rebound, None, True)
        if self._updating:
            self._end_round(late)
        self._held, self._by_gradient = {}, {}

    def _backward_begins(self) -> None:
        self._forward_begins(True)
        self.inventory.refresh()
        self._had_backward, self._depth, self._by_memory = True, 0, {}
        for tensor in (trainable := list(filter(is_plain, self.inventory.trainable()))):
            self._by_memory.setdefault(memory_of(tensor), []).append(tensor)
        self.masters = Masters(self.round == 0) if any(map(is_narrow, trainable)) else None

    def _backward_ends(self) -> None:
        for tensor in self.inventory.trainable():
            self._held[id(tensor)] = Held(tensor, tensor.detach(), tensor.grad)
            if tensor.grad is not None and is_plain(tensor.grad):
                self._by_gradient.setdefault(memory_of(tensor.grad), []).append(tensor)
        buffers = [entry.own for entry in self.inventory.entries if not entry.is_parameter]
        self._buffers = {memory_of(x): x.clone() for x in buffers if x.nbytes == x.untyped_storage().nbytes()}

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        """A closure makes the gradients, and Lightning puts its whole step there."""
        self._stepping += 1
        closure = kwargs.get("closure") or next(iter(args[1:]), None)

        def evaluate() -> Any:
            depth, self._stepping = self._stepping, 0
            try:
                loss = closure()
            finally:
                self._stepping = depth
            self._optimizer_steps(optimizer)
            return loss

        if not callable(closure):
            return self._optimizer_steps(optimizer)
        return (
            (args, kwargs | {"closure": evaluate})
            if len(args) < 2
            else ((args[0], evaluate, *args[2:]), kwargs)
        )

    def _optimizer_steps(self, optimizer: torch.optim.Optimizer) -> None:
        self._notice_backward()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        again = not self.used.isdisjoint(self._entries_of(parameters)) if not self._had_backward else False
        if (again and self._stepping == 1) or not self.started:
            self.aside(self._forward_begins, False)
        if getattr(optimizer, "found_inf", False):
            # A fused step that a GradScaler skips still counts as a write.
            self._by_memory, self._by_gradient = {}, {}
        else:
            self.aside(self._use, parameters, getattr(optimizer, "grad_scale", None), False)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._stepping -= 1
        if self._rewritten and not self._stepping:
            rewritten, self._rewritten = self._rewritten, []
            self.aside(self.gradients_rewritten, list(self._entries_of(rewritten)))
        if self.masters:
            self.masters.note_state(optimizer.state)

    def _entries_of(self, tensors: Sequence[torch.Tensor]) -> Iterable[Entry]:
        given = set(map(id, tensors))
        return (entry for entry in self.used if id(entry.tensor) in given)

    def _use(self, tensors: Sequence[torch.Tensor], scale: Any, by_hand: bool) -> None:
        if not self._had_backward:
            self.inventory.refresh()
        gradients = {}
        for tensor in tensors:
            held = self._held.get(id(tensor)) if by_hand else None
            gradient = held.gradient if held and tensor.grad is None else tensor.grad
            # An average of weights is written too, and has no gradient. Nor has any after `autograd.grad`.
            is_average = (
                by_hand and gradient is None and (self._by_gradient or (self._updating and self._in_backward))
            )
            if not is_average and (entry := self.inventory.entry_for(tensor)) and entry not in self.used:
                gradients[entry] = gradient
        if by_hand and not gradients:
            return
        stepped = {entry for entry, gradient in gradients.items() if by_hand or gradient is not None}
        if not self._updating and not (self.step and stepped and self._updated.isdisjoint(stepped)):
            if self.step == self.steps:
                raise Enough
            self.step, self._updated = self.step + 1, set()
        self._updating = True
        self._updated |= stepped
        self.used |= stepped
        self.gradients_used(gradients, scale, by_hand)

    def _end_round(self, late: bool) -> None:
        hidden = [entry for entry in self.inventory.entries if entry in self.used and is_narrow(entry.own)]
        starts = self.masters.assign(hidden) if self.masters else {}
        changed = {}
        for entry in self.inventory.entries:
            value = self._buffers.get(memory_of(entry.tensor), entry.tensor) if late else entry.tensor
            before, entry.digest = entry.digest, None if entry in self.used else digest(value)
            if entry in self.used or entry.digest != before:
                changed[entry] = value.detach()
        self.round_ended(changed, starts)
        self.round, self.evidence, self.used, self._fed = self.round + 1, Evidence(), set(), None
        self._updating = self._had_backward = False
        self._buffers, self.masters, self._by_memory = {}, None, {}
        self._on_step(self.step)
        waiting = (entry for entry in self.inventory.entries if entry.active and entry.own.requires_grad)
        if self.step == self.steps and self._updated.issuperset(waiting):
            raise Enough
