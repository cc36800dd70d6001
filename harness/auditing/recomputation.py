"""Checkpointing runs a forward twice. Unless the second gives what the first gave, the gradient is wrong."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from harness import torch_private
from harness.auditing.call_sites import CallSite
from harness.auditing.reading import address, unobserved, unreadable, viewed
from harness.auditing.scheduler import Scheduler
from harness.auditing.schemas import Given, Schema, tensors_in
from harness.auditing.verdicts import Verdict, against_formula
from harness.backends.torch_arrays import dtype_name
from harness.judge.elements import same_bits
from harness.model.dtypes import Array
from harness.model.failure import Failure
from harness.model.result import Outcome

_FIRST = "its first forward"
# A tensor is kept as this many sums.
_SUMS = 4093
# Kernels need not repeat their bits, and the difference grows through the ops of a region.
_SLACK = {"float32": 16.0, "float64": 16.0}
# A tensor's sums, its dtype and its shape. None for one that is not compared.
Digest = tuple[Array, str, tuple[int, ...]] | None


class Recomputation:
    def __init__(self, scheduler: Scheduler, is_unwritten: Callable[[torch.Tensor], bool]) -> None:
        self._scheduler, self._is_unwritten = scheduler, is_unwritten
        self._first = weakref.WeakKeyDictionary[Any, tuple[CallSite, list[Digest]]]()
        # Batch norm saves its running statistics, though its backward does not read them in training.
        self._statistics: weakref.WeakSet[Any] = weakref.WeakSet()

    def saw(self, schema: Schema, given: Given) -> None:
        for tensor in tensors_in([given.get(name) for name in schema.written if name.startswith("running_")]):
            self._statistics.add(tensor.untyped_storage())

    def reentrant(self, region: Callable[..., Any]) -> Callable[..., Any]:
        """The region, with its outputs compared each time that it runs again."""
        site, first = self._scheduler.sites.here(), []

        def run(*args: Any) -> Any:
            outputs = region(*args)
            if not self._scheduler.closed:
                first.append(list(map(self._digest, tensors_in(outputs))))
                if len(first) > 1:
                    self._compare(site, first[0], first.pop(), "output")
            return outputs

        return run

    def saving(self, frame: Any) -> Callable[[torch.Tensor], None]:
        """What to call with each tensor that a non-reentrant region saves for its backward."""
        digests: list[Digest] = []
        self._first[frame] = self._scheduler.sites.here(), digests
        return lambda tensor: digests.append(self._digest(tensor))

    def saving_again(self, frame: "weakref.ref[Any]") -> Callable[[torch.Tensor], None]:
        site, first = self._first.get(frame(), (CallSite(), []))
        again: list[Digest] = []

        def saved(tensor: torch.Tensor) -> None:
            again.append(self._digest(tensor))
            if len(again) == len(first):
                self._compare(site, first, again, "saved tensor")

        return saved

    def _digest(self, tensor: torch.Tensor) -> Digest:
        with unobserved():
            tensor = torch_private.local_part(tensor).detach()
            if unreadable(tensor) or not address(tensor) or self._is_unwritten(tensor):
                return None
            if _is_opaque(tensor) or tensor.untyped_storage() in self._statistics:
                return None
            is_wide = tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() > 1)
            dtype = dtype_name(tensor.dtype.to_real()) if is_wide else "float32"
            return sums_of(tensor, _SUMS), dtype, tuple(tensor.shape)

    def _compare(self, site: CallSite, first: Sequence[Digest], again: Sequence[Digest], what: str) -> None:
        scheduler = self._scheduler
        counted = scheduler.count(site.in_backward, "checkpoint")
        if scheduler.closed or not scheduler.is_due(counted):
            return
        verdict = Verdict(Outcome("passed", margin=0.0), _FIRST)
        for at, (old, new) in enumerate(zip(first, again)):
            if old and new and not verdict.failed:
                found = scheduler.verdict(_verdict, old, new[0], f"{what} {at}")
                verdict = verdict if found.passed else found
        scheduler.record(counted, verdict)


def _is_opaque(tensor: torch.Tensor) -> bool:
    """A lone integer may be a seed that was never set. A row of bytes is a workspace, unless it is a mask."""
    if tensor.dtype == torch.uint8 and tensor.ndim == 1:
        return bool((tensor > 1).any())
    return not (tensor.ndim or tensor.is_floating_point())


def sums_of(tensor: torch.Tensor, count: int) -> Array:
    """Element i of this rank's part goes to sum i % count."""
    tensor = torch_private.local_part(tensor).detach()
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    flat = real.to(torch.float64 if real.dtype == torch.float64 else torch.float32).reshape(-1)
    flat = flat.nan_to_num(0.0, 0.0, 0.0)
    if len(flat) > count:
        flat = torch.nn.functional.pad(flat, (0, -len(flat) % count)).view(-1, count).sum(0)
    return viewed(flat).copy()


def against_sums(name: str, sums: Array, new: Array, dtype: str) -> Verdict:
    """Whether two computations of one tensor agree up to the rounding of `dtype`."""
    if same_bits(sums, new):
        return Verdict(Outcome("passed", margin=0.0), name)
    typical, slack = float(np.sqrt(np.mean(np.square(sums, dtype=float)))), _SLACK.get(dtype, 1.0)
    # Any element may be what is left of terms of the typical size.
    return against_formula(name, lambda x: (x + typical) - typical, sums, [new], precision=dtype, slack=slack)


def _verdict(old: Any, new: Array, subject: str) -> Verdict:
    sums, dtype, shape = old
    verdict = against_sums(_FIRST, sums, new, dtype)
    if found := verdict.outcome.failure:
        headline = f"run again for the backward, it gives other values in {subject}, of shape {shape}"
        cause = "did it draw other random numbers, or has a flag or a tensor that it reads changed since?"
        # Where the errors lie means something only if each sum is one element.
        failure = replace(found, headline=headline) if len(sums) == math.prod(shape) else Failure(headline)
        failure = replace(failure, evidence=[*failure.evidence, cause])
        verdict.outcome = Outcome.failed(failure, verdict.outcome.finding)
    return verdict
