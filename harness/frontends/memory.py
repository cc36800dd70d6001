"""Refusing an example that the machine cannot hold, before anything is allocated."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from harness.model.errors import UsageError

# A check's peak, as a multiple of the float64 size of the inputs and outputs.
PEAK_FACTOR = 16
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Below this, asking costs more than it could save.
_SURELY_FITS = 1 << 24


def wide_bytes(tensors: Sequence[torch.Tensor]) -> int:
    return sum(each.numel() * (16 if each.is_complex() else 8) for each in tensors)


def require_room(size: int) -> None:
    """`size` is that of the inputs and outputs, in float64."""
    needed = PEAK_FACTOR * size
    if needed > _SURELY_FITS and needed > (free := available_bytes()):
        raise UsageError(
            f"the example is too large: checking it needs about {needed / 2**30:,.1f} GiB of memory "
            f"({PEAK_FACTOR} times its inputs and outputs in float64), and {free / 2**30:,.1f} GiB is free. "
            f"Use an example with at most 1/{-(-needed // max(free, 1))} as many elements, "
            "such as a smaller batch"
        )


def available_bytes() -> int:
    free = int(psutil.virtual_memory().available)
    for path in _CGROUP_LIMITS:
        # In a container, the host's free memory is not ours.
        with suppress(OSError, ValueError):
            free = min(free, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0)
