"""Refusing an example that the machine cannot hold, before its memory runs out."""

import math
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from harness import torch_private
from harness.backends.torch_devices import free_bytes, reference_device
from harness.model.errors import UsageError
from harness.oracles.op_log import is_inexact

# A check's peak, as multiples of the float64 size of the inputs and outputs, and of the intermediate results.
PEAK_FACTOR = 16
INTERMEDIATE_FACTOR = 8
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Below this, asking costs more than it could save.
_SURELY_FITS = 1 << 24


class TooLarge(UsageError):
    def __init__(self, need: str, advice: str = "") -> None:
        super().__init__(f"{need}. {advice}" if advice else need)
        self.need = need


def wide_bytes(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor.numel() * (16 if tensor.is_complex() else 8) for tensor in tensors)


def require_room(size: int, device: str = "cpu", intermediates: int = 0) -> None:
    """`size` is that of the inputs and outputs in float64, and `intermediates` a Meter's peak."""
    for_ends, for_inner = PEAK_FACTOR * size, INTERMEDIATE_FACTOR * intermediates
    if max(for_ends, for_inner) <= _SURELY_FITS:
        return
    on_device = free_bytes(device) if reference_device(device) == device else None
    # Wherever the reference runs, a failure is explained on the host.
    if on_device is not None:
        _require(for_ends, for_inner, on_device, f"memory on {device}")
    _require(for_ends, for_inner if on_device is None else 0, available_bytes(), "memory")


def _require(for_ends: int, for_inner: int, free: int, what: str) -> None:
    needed = max(for_ends, for_inner)
    if needed > free:
        why = (
            f"{PEAK_FACTOR} times its inputs and outputs"
            if needed == for_ends
            else f"{INTERMEDIATE_FACTOR} times the reference's intermediate results"
        )
        raise TooLarge(
            f"the example is too large: checking it needs about {needed / 2**30:,.1f} GiB of {what} "
            f"({why} in float64), and {free / 2**30:,.1f} GiB is free",
            f"Use an example with at most 1/{-(-needed // max(free, 1))} as many elements, "
            "such as a smaller batch",
        )


def available_bytes() -> int:
    free = int(psutil.virtual_memory().available)
    for path in _CGROUP_LIMITS:
        # In a container, the host's free memory is not ours.
        with suppress(OSError, ValueError):
            free = min(free, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0)


class Meter(torch_private.Mode):
    """The most that a function's results hold at one time, as they would in float64.

    It raises TooLarge as soon as that is too much, and again from `require_room`.
    """

    def __init__(self, device: str) -> None:
        super().__init__()
        self.peak = 0
        self._device, self._held, self._asked = device, 0, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "is_view", True) or torch_private.schema_of(func).is_mutable:
            return result
        # The reference's attention is not fused: it holds the scores and the weights.
        attends = "scaled_dot_product" in func.__name__ and "backward" not in func.__name__
        unseen = 2 * 8 * math.prod(args[0].shape[:-1]) * args[1].shape[-2] if attends else 0
        for output in result if isinstance(result, list | tuple) else [result]:
            if type(output) is torch.Tensor and output.layout == torch.strided and not output.is_meta:
                size = wide_bytes([output]) if is_inexact(output) else output.nbytes
                size, unseen = size + unseen, 0
                self._held += size
                weakref.finalize(output.untyped_storage(), self._release, size)
        self.peak = max(self.peak, self._held)
        # Asking is slow, so not for every op.
        if self.peak > 1.25 * self._asked:
            self._asked = self.peak
            self.require_room()
        return result

    def _release(self, size: int) -> None:
        self._held -= size

    def require_room(self) -> None:
        require_room(0, self._device, self.peak)
