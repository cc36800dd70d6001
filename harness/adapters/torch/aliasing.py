"""State that a call leaves in the memory of another argument, as `state["momentum"] = grad` does."""

from collections.abc import Iterable, Mapping

import torch

from harness.adapters.torch.paths import as_written
from harness.model.errors import Fault
from harness.torch_private import memory_of
from harness.variants.histories import is_ordinary


def memories(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    return {path: memory_of(x) for path, x in tensors.items() if is_ordinary(x) and x.numel()}


def require_no_new_alias(state: Iterable[str], before: Mapping[str, int], after: Mapping[str, int]) -> None:
    """Two tensors may still change places, as a pair of buffers does."""
    unmoved = {memory: path for path, memory in before.items() if after.get(path) == memory}
    for path in state:
        if after.get(path) != before.get(path) and (other := unmoved.get(after.get(path, 0))):
            advice = "a later write into either one changes both, so it needs a copy"
            raise Fault(f"{as_written(path)} now shares its memory with {as_written(other)}\n{advice}")
