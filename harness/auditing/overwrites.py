"""Memory that custom code overwrote without telling autograd. That is wrong only if other code then reads it.

Kernels reuse their cotangent and their inputs to save memory, and often may. But `y = f(x) + x` hands one
cotangent to both of its terms, and nothing stops the backward of `f` from spoiling it for the other.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from harness.auditing.reading import Span, address, twin
from harness.auditing.scheduler import Scheduler
from harness.auditing.schemas import tensors_in
from harness.auditing.tally import CountedCall
from harness.auditing.verdicts import Verdict
from harness.model.failure import Failure
from harness.model.result import Outcome

# For each name, a tensor's memory and a copy of it.
Copies = dict[str, tuple[Span, torch.Tensor]]


def copies_of(spans: Mapping[str, Span]) -> Copies:
    return {name: (span, now.clone()) for name, span in spans.items() if (now := span.memory()) is not None}


@dataclass(eq=False)
class _Damage:
    # Over the bytes of the whole storage.
    changed: torch.Tensor
    what: str
    call: CountedCall
    # The culprit's effects. It may read what it left there.
    culprit: Any


class Overwrites:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._damage: weakref.WeakKeyDictionary[Any, list[_Damage]] = weakref.WeakKeyDictionary()
        # The parameters that have a gradient from the running backward.
        self.served: list[weakref.ref[torch.Tensor]] = []

    def note(self, before: Copies, call: CountedCall, culprit: Any) -> None:
        """After the forward or the backward of custom code."""
        for what, (span, old) in before.items():
            if (now := span.memory()) is None or torch.equal(now, old):
                continue
            storage = now.untyped_storage()
            if any(known.culprit is culprit and known.call.site != call.site for known in self._of(now)):
                # A reversible layer puts back what its forward overwrote.
                del self._damage[storage]
                continue
            changed = torch.zeros(storage.nbytes(), dtype=torch.bool, device=now.device)
            changed[span.start : span.stop] = now != old
            self._damage.setdefault(storage, []).append(_Damage(changed, what, call, culprit))
            grads = [leaf.grad for served in self.served if (leaf := served()) is not None]
            self.read(grads, "a parameter's .grad")

    def moved_out(self, gradients: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...] | None:
        """The gradients, with copies for those in overwritten memory: then nothing is meant to read that."""
        inside = {id(g): g for g in tensors_in(gradients) if self._of(g)}
        for g in inside.values():
            if g.requires_grad:
                self._damage.pop(g.untyped_storage(), None)
        moved = {key: twin(g) for key, g in inside.items() if not g.requires_grad}
        return tuple(moved.get(id(g), g) for g in gradients) if moved else None

    def _of(self, tensor: torch.Tensor) -> list[_Damage]:
        return self._damage.get(tensor.untyped_storage(), []) if self._damage and address(tensor) else []

    def read(self, value: Any, reader: str, running: Sequence[Any] = ()) -> None:
        for tensor in tensors_in(value) if self._damage else ():
            for damage in list(self._of(tensor)):
                if damage.culprit in running or len(damage.changed) != tensor.untyped_storage().nbytes():
                    continue
                size = tensor.element_size()
                strides = [*(size * stride for stride in tensor.stride()), 1]
                offset = size * tensor.storage_offset()
                if damage.changed.as_strided([*tensor.shape, size], strides, offset).any():
                    self._of(tensor).remove(damage)
                    self._blame(damage, reader)

    def written(self, value: Any) -> None:
        for tensor in tensors_in(value) if self._damage else ():
            if self._of(tensor):
                del self._damage[tensor.untyped_storage()]

    def end_of_backward(self, gradients: Any) -> None:
        self.read(gradients, "the caller of torch.autograd.grad")
        self.served.clear()
        for damages in self._damage.values():
            damages[:] = [damage for damage in damages if damage.call.site.phase != "backward"]

    def _blame(self, damage: _Damage, reader: str) -> None:
        headline = f"it overwrites {damage.what}, which is shared"
        outcome = Outcome.failed(Failure(headline, [f"{reader} then got the overwritten values"]))
        # The call was counted already, perhaps as a pass.
        damage.call.entry.passed = max(0, damage.call.entry.passed - 1)
        verdict = Verdict(outcome, remarks=["write into a copy, or into a new tensor"])
        self._scheduler.record(damage.call, verdict)
