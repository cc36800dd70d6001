"""What becomes of each trainable parameter. To leave one untrained may be meant, so this only reports."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from harness import torch_private
from harness.auditing.call_sites import CallSites, Owner
from harness.auditing.reading import memory_of, unreadable, viewed
from harness.judge.elements import same_bits
from harness.model.dtypes import Array
from harness.model.errors import listed

_SAMPLE = 4096
# Even float32 loses some updates. The terminal has the share from this size on, and the page always.
_NOTABLE = 0.01


@dataclass(eq=False)
class Parameter:
    name: str
    owner: Owner
    tensor: torch.Tensor
    # A sample of its values, from before the first update.
    initial: Array
    has_gradient: bool = False
    has_optimizer: bool = False

    @property
    def has_moved(self) -> bool:
        return not same_bits(self.initial, sample(self.tensor))


class Parameters:
    def __init__(self, sites: CallSites) -> None:
        self._sites = sites
        # By name, since a sharded module swaps its tensors. The keys are the same on every rank.
        self.known: dict[Hashable, Parameter] = {}
        # How many elements had a gradient in an optimizer's step, and how many of those stayed as they were.
        self._due = self._lost = 0.0
        self._before: dict[int, Array] = {}
        self._idle: list[str] = []

    def look(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        """After a backward and around a step, which is when gradients are there."""
        stepped = {id(x): x for group in getattr(optimizer, "param_groups", ()) for x in group["params"]}
        found = {id(x): (name, owner, x) for name, owner, x in self._sites.parameters()}
        for at, tensor in enumerate(stepped.values()):
            found.setdefault(id(tensor), (f"parameter {at} of {type(optimizer).__name__}", Owner(), tensor))
        for name, owner, tensor in reversed(found.values()):
            if tensor.requires_grad and tensor.is_leaf:
                if (key := (owner.root, name)) not in self.known:
                    self.known[key] = Parameter(name, owner, tensor, sample(tensor))
                known = self.known[key]
                known.tensor = tensor
                known.has_gradient |= tensor.grad is not None
                known.has_optimizer |= id(tensor) in stepped

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.look(optimizer)
        self._before |= {id(tensor): sample(tensor) for tensor in _to_update(optimizer)}

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Only now are the gradients there, if the step was given a closure."""
        self.look(optimizer)
        for tensor in _to_update(optimizer):
            old, new = self._before.pop(id(tensor), None), sample(tensor)
            due = None if tensor.grad is None else sample(tensor.grad) != 0
            if old is not None and due is not None and due.size == old.size == new.size > 0:
                self._due += tensor.numel() * due.mean()
                self._lost += tensor.numel() * (due & (old == new)).mean()

    def close(self) -> None:
        """Name the parameters that were not trained, and let go of them all."""
        known, self.known = list(self.known.values()), {}
        # A teacher or an average of weights gets no gradient at all, and master weights are copied over.
        in_training = {p.owner.root for p in known if p.has_gradient}
        still = [p for p in known if (p.has_optimizer or p.owner.root in in_training) and not p.has_moved]
        if in_training and (names := [p.name for p in still if not p.has_gradient]):
            self._idle.append(f"trainable, but got no gradient: {listed(names)}")
        if any(p.has_optimizer for p in known) and (names := [p.name for p in still if not p.has_optimizer]):
            self._idle.append(f"trainable, but in no optimizer that took a step: {listed(names)}")

    def remarks(self, in_full: bool = False) -> list[str]:
        share = self._lost / self._due if self._due else None
        if share is None or (share < _NOTABLE and not in_full):
            return self._idle
        return [*self._idle, f"{share:.1%} of the updates were lost to rounding"]


def _to_update(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    """A warm-up starts at a rate of zero, and a loss scaler may call the step off."""
    for group in () if getattr(optimizer, "found_inf", None) else optimizer.param_groups:
        yield from group["params"] if group.get("lr") != 0 else ()


def sample(tensor: torch.Tensor) -> Array:
    """Evenly spaced elements of this rank's part. There are none if it cannot be read."""
    local = torch_private.local_part(tensor).detach()
    if unreadable(local) or memory_of(local) is None:
        return np.empty(0)
    return viewed(local.reshape(-1)[:: local.numel() // _SAMPLE | 1].contiguous()).copy()
