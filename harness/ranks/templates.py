"""Arguments and results without their tensors, which travel apart and are split or joined.

torch's pytrees would not do: they do not look inside the user's own objects.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from harness.model.objects import Hole, copied
from harness.model.tree import map_leaves


def _replaced(kind: type, change: Callable[[Any, str], Any], value: Any, path: str = "") -> Any:
    if isinstance(value, kind):
        return change(value, path)

    def visit(leaf: Any, at: str) -> Any:
        return change(leaf, at) if isinstance(leaf, kind) else leaf

    return map_leaves(lambda leaf, at: copied(leaf, visit, at), value, path)


def taken_apart(value: Any, path: str = "") -> tuple[Any, list[tuple[str, torch.Tensor]]]:
    """`value` with a numbered Hole for each tensor, and those tensors with their paths."""
    found: list[tuple[str, torch.Tensor]] = []

    def hole(tensor: torch.Tensor, at: str) -> Hole:
        found.append((at, tensor))
        return Hole(len(found) - 1)

    return _replaced(torch.Tensor, hole, value, path), found


def filled(template: Any, tensors: Sequence[Any]) -> Any:
    return _replaced(Hole, lambda hole, _: tensors[hole], template)
