"""Memory that custom code overwrote without telling autograd. That is wrong only if other code then reads it.

Kernels reuse their cotangent and their inputs to save memory, and often may. But `y = f(x) + x` hands one
cotangent to both of its terms, and nothing stops the backward of `f` from spoiling it for the other.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from harness.auditing.judge import Judge
from harness.auditing.places import Place
from harness.auditing.reading import address, memory_of, twin
from harness.auditing.schemas import tensors_in
from harness.auditing.tally import Entry
from harness.auditing.verdicts import Verdict
from harness.model.result import Outcome


class Span:
    """Where a tensor lies. It does not keep the memory alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        memory = memory_of(tensor)
        self.storage = weakref.ref(tensor.untyped_storage()) if memory is not None else None
        self.start, self.size = (0, 0) if memory is None else (int(memory.storage_offset()), len(memory))

    def memory(self) -> torch.Tensor | None:
        storage = self.storage() if self.storage else None
        if storage is None or storage.nbytes() < self.start + self.size:
            return None
        window = torch.empty(0, dtype=torch.uint8, device=storage.device)
        return window.set_(storage, self.start, [self.size], [1])


# For each name, a tensor's memory and a copy of it.
Copies = dict[str, tuple[Span, torch.Tensor]]


def copies_of(spans: Mapping[str, Span]) -> Copies:
    return {name: (each, now.clone()) for name, each in spans.items() if (now := each.memory()) is not None}


@dataclass(eq=False)
class _Damage:
    # Over the bytes of the whole storage.
    changed: torch.Tensor
    what: str
    entry: Entry
    place: Place
    # The culprit's effects. It may read what it left there.
    culprit: Any


class Overwrites:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._damage: weakref.WeakKeyDictionary[Any, list[_Damage]] = weakref.WeakKeyDictionary()
        # The parameters that have a gradient from the running backward.
        self.served: list[weakref.ref[torch.Tensor]] = []

    def note(self, before: Copies, entry: Entry, place: Place, culprit: Any) -> None:
        """After a unit's forward or backward."""
        for what, (span, old) in before.items():
            if (now := span.memory()) is None or torch.equal(now, old):
                continue
            storage = now.untyped_storage()
            if any(each.culprit is culprit and each.place != place for each in self._damage.get(storage, ())):
                # A reversible layer puts back what its forward overwrote.
                del self._damage[storage]
                continue
            changed = torch.zeros(storage.nbytes(), dtype=torch.bool, device=now.device)
            changed[span.start : span.start + span.size] = now != old
            self._damage.setdefault(storage, []).append(_Damage(changed, what, entry, place, culprit))
            self.read(
                [leaf.grad for each in self.served if (leaf := each()) is not None], "a parameter's .grad"
            )

    def moved_out(self, gradients: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...] | None:
        """The gradients, with copies for those in overwritten memory: then nothing is meant to read that."""
        inside = {id(each): each for each in tensors_in(gradients) if self._of(each)}
        for each in inside.values():
            if each.requires_grad:
                self._damage.pop(each.untyped_storage(), None)
        moved = {key: twin(each) for key, each in inside.items() if not each.requires_grad}
        return tuple(moved.get(id(each), each) for each in gradients) if moved else None

    def _of(self, tensor: torch.Tensor) -> list[_Damage]:
        return self._damage.get(tensor.untyped_storage(), []) if self._damage and address(tensor) else []

    def read(self, value: Any, reader: str, running: Sequence[Any] = ()) -> None:
        for tensor in tensors_in(value) if self._damage else ():
            size = tensor.element_size()
            where = (
                [*tensor.shape, size],
                [*(size * each for each in tensor.stride()), 1] if self._of(tensor) else [],
            )
            for damage in list(self._of(tensor)):
                if damage.culprit in running or len(damage.changed) != tensor.untyped_storage().nbytes():
                    continue
                if damage.changed.as_strided(*where, size * tensor.storage_offset()).any():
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
            damages[:] = [each for each in damages if each.place.phase != "backward"]

    def _blame(self, damage: _Damage, reader: str) -> None:
        message = f"it overwrites {damage.what}, which is shared\n  {reader} then got the overwritten values"
        verdict = Verdict(Outcome("failed", message), lines=["write into a copy, or into a new tensor"])
        self._judge.overturn(damage.entry, damage.place, verdict)
