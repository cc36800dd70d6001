"""Checkpointing runs a forward twice. Unless the second gives what the first gave, the gradient is wrong."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.auditing.judge import Judge
from harness.auditing.places import Place
from harness.auditing.reading import address, unobserved, unreadable, viewed
from harness.auditing.schemas import Given, Schema, tensors_in
from harness.auditing.verdicts import Verdict, against_formula
from harness.backends.torch_arrays import dtype_name
from harness.judge.elements import same_bits
from harness.model.dtypes import Array
from harness.model.result import Outcome

_LABEL, _FIRST = "checkpoint", "its first forward"
# A tensor is kept as this many sums, to each of which every so-manieth element goes.
_SUMS = 4093
# Kernels need not repeat their bits, and the difference grows through the ops of a region.
_SLACK = {"float32": 16.0, "float64": 16.0}
# A tensor's sums, its dtype and its shape. None for one that is not compared.
Digest = tuple[Array, str, tuple[int, ...]] | None


class Recomputation:
    def __init__(self, judge: Judge, is_unwritten: Callable[[torch.Tensor], bool]) -> None:
        self._judge, self._is_unwritten = judge, is_unwritten
        self._first: weakref.WeakKeyDictionary[Any, tuple[Place, list[Digest]]] = weakref.WeakKeyDictionary()
        # Batch norm saves its running statistics, though its backward does not read them in training.
        self._statistics: weakref.WeakSet[Any] = weakref.WeakSet()

    def saw(self, schema: Schema, given: Given) -> None:
        for each in tensors_in([given.get(name) for name in schema.written if name.startswith("running_")]):
            self._statistics.add(each.untyped_storage())

    def reentrant(self, region: Callable[..., Any]) -> Callable[..., Any]:
        """The region, with its outputs compared each time that it runs again."""
        place, first = self._judge.places.here(), []

        def run(*args: Any) -> Any:
            outputs = region(*args)
            if not self._judge.closed:
                first.append(list(map(self._digest, tensors_in(outputs))))
                if len(first) > 1:
                    self._compare(place, first[0], first.pop(), "output")
            return outputs

        return run

    def saving(self, frame: Any) -> Callable[[torch.Tensor], None]:
        """What to call with each tensor that a non-reentrant region saves for its backward."""
        digests: list[Digest] = []
        self._first[frame] = self._judge.places.here(), digests
        return lambda tensor: digests.append(self._digest(tensor))

    def saving_again(self, frame: Any) -> Callable[[torch.Tensor], None]:
        place, first = self._first.get(frame, (Place(), []))
        again: list[Digest] = []

        def saved(tensor: torch.Tensor) -> None:
            again.append(self._digest(tensor))
            if len(again) == len(first):
                self._compare(place, first, again, "saved tensor")

        return saved

    def _digest(self, tensor: torch.Tensor) -> Digest:
        with unobserved():
            tensor = getattr(tensor, "_local_tensor", tensor).detach()
            if unreadable(tensor) or not address(tensor) or self._is_unwritten(tensor):
                return None
            if _is_opaque(tensor) or tensor.untyped_storage() in self._statistics:
                return None
            real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            wide = torch.float64 if real.dtype == torch.float64 else torch.float32
            flat = real.to(wide).reshape(-1).nan_to_num(0.0, 0.0, 0.0)
            if len(flat) > _SUMS:
                flat = torch.nn.functional.pad(flat, (0, -len(flat) % _SUMS)).view(-1, _SUMS).sum(0)
            dtype = dtype_name(real.dtype if real.is_floating_point() and real.element_size() > 1 else wide)
            return viewed(flat).copy(), dtype, tuple(tensor.shape)

    def _compare(self, place: Place, first: Sequence[Digest], again: Sequence[Digest], what: str) -> None:
        judge, place = self._judge, replace(place, phase="backward", recomputed=False)
        entry = judge.tally.count(place, _LABEL)
        if judge.closed or not judge.is_due(entry, None):
            return
        pairs = {at: (old, new) for at, (old, new) in enumerate(zip(first, again)) if old and new}
        verdict = Verdict(Outcome("passed", margin=0.0), _FIRST)
        for at, (old, new) in pairs.items():
            if verdict.outcome.status != "failed" and not same_bits(old[0], new[0]):
                found = judge.verdict(partial(_verdict, old, new, f"{what} {at}"))
                verdict = verdict if found.outcome.status == "passed" else found
        judge.record(entry, place, verdict)


def _is_opaque(tensor: torch.Tensor) -> bool:
    """A lone integer may be a seed that was never set. A row of bytes is a workspace, unless it is a mask."""
    if tensor.dtype == torch.uint8 and tensor.ndim == 1:
        return bool((tensor > 1).any())
    return not (tensor.ndim or tensor.is_floating_point())


def _verdict(old: Any, new: Any, subject: str) -> Verdict:
    sums, dtype, shape = old
    typical = float(np.sqrt(np.mean(np.square(sums, dtype=float))))
    # Any element may be what is left of terms of the typical size.
    verdict = against_formula(
        _LABEL,
        lambda x: (x + typical) - typical,
        sums,
        [new[0]],
        _FIRST,
        exact=False,
        precision=dtype,
        slack=_SLACK.get(dtype, 1.0),
    )
    if verdict.outcome.status == "failed":
        details = verdict.outcome.message.split("\n  ")[1:] * (len(sums) == math.prod(shape))
        cause = "did it draw other random numbers, or has a flag or a tensor that it reads changed since?"
        headline = f"run again for the backward, it gives other values in {subject}, of shape {shape}"
        verdict.outcome.message = "\n  ".join([headline, *details, cause])
    return verdict
