"""Finding the steps in any training loop, from its ops and from torch's global hooks.

An update begins when a gradient is used: by an optimizer, or by an op that writes its parameter. It ends when
the next forward begins, so it holds whatever else changes a weight. A round is a forward, a backward and an
update. A step is usually one round, and a GAN's is two: it lasts until some parameter is updated again.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from harness import torch_private
from harness.comparing import half_sums, hooks
from harness.comparing.evidence import Evidence
from harness.comparing.inventory import Entry, Inventory, digest
from harness.comparing.masters import Masters, is_narrow
from harness.comparing.writes import Writes
from harness.oracles.op_log import op_name, tensors_in
from harness.oracles.tape import is_plain, is_random, written_by
from harness.process.scripts import Enough
from harness.torch_private import Mode, memory_of


class Watcher(Mode):
    """A subclass has `run_op`, `gradients_used` and `round_ended`."""

    def __init__(self, steps: int, on_step: Callable[[int], None]) -> None:
        super().__init__()
        self.inventory, self.evidence = Inventory(), Evidence()
        self.steps, self.step, self.round, self._on_step = steps, 0, 0, on_step
        # A verdict or a bug of ours. It must not pass through the user's code, which might catch it.
        self.error: Exception | None = None
        self.done = self.started = self._busy = False
        # Whether another forward may follow.
        self.goes_on = True
        # The parameters that this round updates, and this step.
        self.used: set[Entry] = set()
        self._updated: set[Entry] = set()
        self._updating = self._in_backward = self._had_backward = False
        # How many optimizer steps, and how many modules, are running.
        self._stepping = self._depth = 0
        self._process = os.getpid()
        self._forward_uses: set[tuple[Any, int, int]] = set()
        self._writes = Writes()
        self._rewritten: list[torch.Tensor] = []
        # By memory: copies of the buffers that no op has written since the backward.
        self._buffers: dict[int, torch.Tensor] = {}
        self.masters: Masters | None = None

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
        return self._writes.data_of(entry.tensor)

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
            if self.evidence.reader in (None, id(module)) and args and torch.is_tensor(args[0]):
                self.aside(self.evidence.note_batch, id(module), args[0])
            self._depth += 1

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch_private.current_graph_task_id() == -1:
            self._depth = max(self._depth - 1, 0)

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
        if self._updating:
            # The next batch may be drawn before the round ends.
            self.evidence.has_random_update |= bool(self._stepping) and is_random(func)
        elif self.started:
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
            if self._writes.is_holding or self._updating:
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
                self.aside(self.evidence.note_batch, None, batches[0])

    def _notice_update(self, name: str, args: Any, written: Sequence[torch.Tensor]) -> None:
        for tensor in written:
            self._buffers.pop(memory_of(tensor), None)
        # An embedding with `max_norm` writes its weight in the forward.
        if self._depth:
            return
        if self.masters:
            self.masters.before_op(name, args, written)
        if self._stepping:
            self._rewritten += self._writes.regraded(written)
        if written and (updated := self._writes.updated(name, args, written)):
            self.aside(self._use, updated, None, True)

    def _forward_begins(self, late: bool) -> None:
        """It is `late` if compiled code may have begun already, and changed a buffer."""
        if not self.started:
            self.started = True
            self.inventory.note_buffers()
        if rebound := self._writes.rebound():
            self._use(rebound, None, True)
        if self._updating:
            self._end_round(late)
        self._writes = Writes(self.inventory.trainable() if self._had_backward else ())

    def _backward_begins(self) -> None:
        self._forward_begins(True)
        self.inventory.refresh()
        trainable = self.inventory.trainable()
        self._had_backward, self._depth, self._writes = True, 0, Writes(trainable)
        self.masters = Masters(self.round == 0) if any(map(is_narrow, trainable)) else None

    def _backward_ends(self) -> None:
        self._writes.hold(self.inventory.trainable())
        buffers = [entry.own for entry in self.inventory.entries if not entry.is_parameter]
        self._buffers = {memory_of(x): x.clone() for x in buffers if x.nbytes == x.untyped_storage().nbytes()}

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        """A closure makes the gradients, and Lightning puts its whole step there."""
        self._stepping += 1
        closure: Any = kwargs.get("closure") or next(iter(args[1:]), None)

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
        if len(args) < 2:
            return args, kwargs | {"closure": evaluate}
        return (args[0], evaluate, *args[2:]), kwargs

    def _optimizer_steps(self, optimizer: torch.optim.Optimizer) -> None:
        self._notice_backward()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # Gradients may be set with no forward or backward at all.
        again = not self._had_backward and self._stepping == 1 and self._entries_of(parameters)
        if again or not self.started:
            self.aside(self._forward_begins, False)
        if getattr(optimizer, "found_inf", False):
            # A fused step that a GradScaler skips still counts as a write.
            self._writes = Writes()
        else:
            self.aside(self._use, parameters, getattr(optimizer, "grad_scale", None), False)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._stepping -= 1
        if self._rewritten and not self._stepping:
            rewritten, self._rewritten = self._rewritten, []
            self.aside(self.gradients_rewritten, self._entries_of(rewritten))
        if self.masters:
            self.masters.note_state(optimizer.state)

    def _entries_of(self, tensors: Sequence[torch.Tensor]) -> list[Entry]:
        given = set(map(id, tensors))
        return [entry for entry in self.used if id(entry.tensor) in given]

    def _use(self, tensors: Sequence[torch.Tensor], scale: Any, by_hand: bool) -> None:
        if not self._had_backward:
            self.inventory.refresh()
        gradients = {}
        # An average of weights is written too, and has no gradient.
        needs_gradient = by_hand and (self._writes.has_gradients or (self._updating and self._in_backward))
        for tensor in tensors:
            gradient = self._writes.gradient_of(tensor) if by_hand else tensor.grad
            entry = None if needs_gradient and gradient is None else self.inventory.entry_for(tensor)
            if entry and entry not in self.used:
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
        self.round, self.evidence, self.used = self.round + 1, Evidence(), set()
        self._updating = self._had_backward = False
        self._buffers, self.masters = {}, None
        self._on_step(self.step)
        waiting = (entry for entry in self.inventory.entries if entry.active and entry.own.requires_grad)
        if self.step == self.steps and self._updated.issuperset(waiting):
            raise Enough
