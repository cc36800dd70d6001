"""Taking the tensors out of nested arguments, and putting others in their place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.model.objects import Hole, copied, deeper, like_tuple
from harness.model.ragged import Ragged


@dataclass(frozen=True)
class Slot:
    """Stands where a tensor was; `index` is its place in the flat list."""

    index: int


@dataclass(frozen=True, eq=False)
class Packed:
    """Stands where an object was. Each call gets a new copy of it, and so cannot change the next one's."""

    # The object, with a Hole for each of `parts`.
    prototype: Any
    parts: tuple[Slot, ...]

    def unpacked(self, tensors: Sequence[Any]) -> Any:
        def tensor(leaf: Any, _: str) -> Any:
            return tensors[self.parts[leaf].index] if type(leaf) is Hole else leaf

        return copied(self.prototype, tensor, make=True)

    def __repr__(self) -> str:
        return f"{type(self.prototype).__name__}(...)"


def map_leaves(
    visit: Callable[[Any, str], Any],
    value: Any,
    path: str = "",
    whole: Callable[[Any], bool] | None = None,
    depth: int = 0,
) -> Any:
    """Rebuild `value` with `visit(leaf, path)` for everything that is not a container, or is `whole`."""
    if whole and whole(value):
        return visit(value, path)
    if isinstance(value, list | tuple):
        depth = deeper(depth, path)
        items = [map_leaves(visit, item, f"{path}[{at}]", whole, depth) for at, item in enumerate(value)]
        return items if isinstance(value, list) else like_tuple(value, items)
    if isinstance(value, Mapping):
        depth = deeper(depth, path)
        return {key: map_leaves(visit, item, f"{path}[{key!r}]", whole, depth) for key, item in value.items()}
    if isinstance(value, Ragged):
        return value.with_data(visit(value.data, path))
    if type(value) is Packed:
        return Packed(value.prototype, map_leaves(visit, value.parts, path))
    return visit(value, path)


def require_shallow(value: Any, name: str) -> None:
    """Before a walk that has no limit of its own, such as torch's, or that would not know the name."""
    map_leaves(lambda leaf, _: leaf, value, name, lambda part: type(part) not in (list, tuple, dict))


def is_packed(value: Any) -> bool:
    return type(value) is Packed


def slots_in(template: Any) -> list[int]:
    found: list[int] = []
    map_leaves(lambda leaf, _: found.append(leaf.index) if type(leaf) is Slot else None, template)
    return found


def fill(template: Any, tensors: Sequence[Any]) -> Any:
    """`template` with each Slot replaced by its tensor, and each Packed by its object."""
    if type(template) is Slot:
        return tensors[template.index]
    if type(template) is Packed:
        return template.unpacked(tensors)
    if type(template) in (list, tuple):
        return type(template)([fill(part, tensors) for part in template])
    if not isinstance(template, (list, tuple, dict, Ragged)):
        return template
    return map_leaves(
        lambda leaf, _: fill(leaf, tensors) if type(leaf) in (Slot, Packed) else leaf, template, "", is_packed
    )


def flatten_outputs(value: Any, depth: int = 0) -> list[Any]:
    """An op's outputs in order. None is dropped; a Ragged gives its data, then each level's offsets."""
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flatten_outputs(item, deeper(depth, "the result"))]
    if isinstance(value, dict):
        return flatten_outputs([value[key] for key in sorted(value, key=str)], depth)
    if isinstance(value, Ragged):
        return [value.data, *(np.array(level, dtype=np.int64) for level in value.lod())]
    if hasattr(value, "__dataclass_fields__"):
        return flatten_outputs([getattr(value, name) for name in value.__dataclass_fields__], depth)
    return [] if value is None else [value]
