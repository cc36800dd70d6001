"""Nested tensors of both layouts as plain ones: their components joined, and the offsets of those."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from harness.model.errors import users_code
from harness.model.objects import Recipe


@dataclass(eq=False)
class Nested(Recipe):
    values: Any
    offsets: Any
    layout: torch.layout
    # The axis of `values` that the offsets divide.
    axis: int
    # Of a jagged tensor with gaps between its components.
    lengths: Any = None
    # Of components that differ along several axes, and are therefore joined flat.
    shapes: tuple[tuple[int, ...], ...] | None = None
    # Whether a jagged tensor has its longest length at hand. If not, torch pads it to the total length.
    knows_longest: bool = False

    @classmethod
    def of(cls, tensor: Any) -> "Nested":
        if tensor.layout != torch.jagged:
            return cls.joining(tensor.unbind())
        names, context = tensor.__tensor_flatten__()
        axis, knows = context["ragged_idx"] - 1, any("max_seqlen" in name for name in names)
        return cls(tensor.values(), tensor.offsets(), torch.jagged, axis, tensor.lengths(), None, knows)

    @classmethod
    def joining(cls, parts: Sequence[torch.Tensor]) -> "Nested":
        shapes = tuple(tuple(part.shape) for part in parts)
        ragged = [axis for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1] or [0]
        if flat := len(ragged) > 1 or not all(shapes):
            parts, ragged = [part.flatten() for part in parts], [0]
        values = torch.cat(list(parts) or [torch.empty(0)], ragged[0])
        offsets = torch.tensor(
            [0, *accumulate(part.shape[ragged[0]] for part in parts)], device=values.device
        )
        return cls(values, offsets, torch.strided, ragged[0], None, shapes if flat else None)

    def made(self) -> torch.Tensor:
        # A stand-in has no offsets to read.
        if self.values.is_meta:
            return self.values  # type: ignore[no-any-return]
        with users_code():
            lengths = (self.offsets.diff() if self.lengths is None else self.lengths).tolist()
            spans = self.offsets.tolist()[0] == 0 and sum(lengths) == self.values.shape[self.axis]
            if min(lengths, default=0) < 0 or not (spans or self.lengths is not None):
                raise ValueError("the offsets of a nested tensor do not fit its values")
            if self.layout == torch.jagged:
                ends = (min(lengths), max(lengths)) if self.knows_longest else ()
                parts = self.values, self.offsets, self.lengths, self.axis + 1
                return torch.nested.nested_tensor_from_jagged(*parts, *ends)
            pieces = self.values.split(lengths, self.axis)
            shapes = self.shapes or [piece.shape for piece in pieces]
            return torch.nested.as_nested_tensor(list(map(torch.reshape, pieces, shapes)))


def by_value(tensor: Any) -> list[torch.Tensor]:
    """Plain tensors that do not depend on its layout. It may also be a list of components."""
    if isinstance(tensor, list | tuple):
        joined = Nested.joining(tensor)
    elif (joined := Nested.of(tensor)).lengths is not None:
        joined = Nested.joining(tensor.unbind())
    return [joined.values, torch.tensor(joined.shapes) if joined.shapes else joined.offsets.long()]
