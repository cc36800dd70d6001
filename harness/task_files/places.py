"""Where a solution keeps one of the task's tensors: renamed, cast, transposed, or packed with others."""

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from harness.adapters.torch.captures import CapturedTensor, Captures

Shape = tuple[int, ...]
_MOST_PACKED, _MOST_AXES = 16, 5


class Window(NamedTuple):
    """The part of a solution's tensor that stands for one of the task's, whose shape is `shape`."""

    shape: Shape
    # Axis, start and length. None is the whole tensor.
    cut: tuple[int, int, int] | None
    # The order in which the solution has the axes that are longer than 1.
    order: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def part(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.narrow(*self.cut) if self.cut else tensor

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        lengths = _long_axes(self.shape)
        part = self.part(tensor).reshape([lengths[axis] for axis in self.order])
        return part.permute([self.order.index(axis) for axis in range(len(lengths))]).reshape(self.shape)

    def write(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        part = self.part(tensor)
        part.copy_(values.reshape(_long_axes(self.shape)).permute(self.order).reshape(part.shape))

    def holds(self, tensor: torch.Tensor, values: torch.Tensor) -> bool:
        if _kind(tensor) != _kind(values):
            return False
        narrower = min(tensor.dtype, values.dtype, key=lambda dtype: dtype.itemsize)
        # Most candidates differ in their first element, which no order of axes moves.
        first, other = (side[(0,) * side.ndim].to("cpu", narrower) for side in (self.part(tensor), values))
        return bool(first == other) and torch.equal(
            self.read(tensor).to("cpu", narrower), values.to(narrower)
        )


class Place(NamedTuple):
    name: str
    window: Window


@cache
def windows(held: Shape, shape: Shape) -> list[Window]:
    """All the ways in which a tensor of shape `held` may hold one of `shape`, the plainest first."""
    size, count, lengths = math.prod(shape), math.prod(held), _long_axes(shape)
    if not 0 < size <= count <= _MOST_PACKED * size:
        return []
    cuts: list[tuple[int, int, int] | None] = [None] if count == size else []
    for axis, whole in enumerate(held) if count > size else ():
        length, rest = divmod(size * whole, count)
        starts = () if rest else sorted({*range(0, whole - length, length), whole - length})
        cuts += [(axis, start, length) for start in starts]
    plain, found = tuple(range(len(lengths))), []
    for cut in cuts:
        part = _long_axes((*held[: cut[0]], cut[2], *held[cut[0] + 1 :]) if cut else held)
        orders = itertools.permutations(plain) if len(plain) <= _MOST_AXES else ()
        fitting = [order for order in orders if tuple(lengths[axis] for axis in order) == part]
        found += [Window(shape, cut, order) for order in dict.fromkeys([*fitting, plain])]
    return found


def tensors_of(model: torch.nn.Module) -> dict[str, CapturedTensor]:
    """Its parameters and buffers, and the tensors in its other attributes."""
    return {held.name: held for held in Captures(model).tensors if is_plain(held.tensor)}


def is_plain(tensor: Any) -> bool:
    """Whether its elements can be read and compared."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    packed = tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize == 1)
    return tensor.layout == torch.strided and not (packed or tensor.is_meta or tensor.is_nested)


def places_holding(values: torch.Tensor, tensors: Mapping[str, CapturedTensor]) -> Iterator[Place]:
    for name, held in tensors.items():
        for window in windows(tuple(held.tensor.shape), tuple(values.shape)):
            if window.holds(held.tensor.detach(), values):
                yield Place(name, window)


def _long_axes(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _kind(tensor: torch.Tensor) -> tuple[bool, bool]:
    return tensor.is_floating_point(), tensor.is_complex()
