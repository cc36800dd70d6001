"""Arguments and results without their tensors, which travel apart and are split or joined."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from harness.model.objects import Hole, copied
from harness.model.tree import map_leaves


def _replaced(kind: type, change: Callable[[Any, str], Any], value: Any, path: str = "") -> Any:
    def visit(leaf: Any, at: str) -> Any:
        return change(leaf, at) if isinstance(leaf, kind) else leaf

    return map_leaves(lambda leaf, at: copied(leaf, visit, at), value, path)


def template_of(value: Any, position: Callable[[torch.Tensor, str], int], path: str = "") -> Any:
    """Each tensor, in containers or in objects, is replaced by a Hole at `position(tensor, path)`."""
    return _replaced(torch.Tensor, lambda tensor, at: Hole(position(tensor, at)), value, path)


def taken_apart(value: Any) -> tuple[Any, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []

    def position(tensor: torch.Tensor, _: str) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    return template_of(value, position), tensors


def filled(template: Any, tensors: Sequence[torch.Tensor]) -> Any:
    return _replaced(Hole, lambda hole, _: tensors[hole], template)
