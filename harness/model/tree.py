"""Taking the tensors out of nested arguments, and putting others in their place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.model.ragged import Ragged


@dataclass(frozen=True)
class Slot:
    """Stands where a tensor was; `index` is its place in the flat list."""

    index: int


def map_leaves(visit: Callable[[Any, str], Any], value: Any, path: str = "") -> Any:
    """Rebuild `value` with `visit(leaf, path)` for everything that is not a container."""
    if isinstance(value, list | tuple):
        items = [map_leaves(visit, item, f"{path}[{index}]") for index, item in enumerate(value)]
        if isinstance(value, list):
            return items
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, Mapping):
        return {key: map_leaves(visit, item, f"{path}[{key!r}]") for key, item in value.items()}
    if isinstance(value, Ragged):
        return value.with_data(visit(value.data, path))
    return visit(value, path)


def fill(template: Any, tensors: Sequence[Any]) -> Any:
    """`template` with each Slot replaced by its tensor."""
    if type(template) is Slot:
        return tensors[template.index]
    if not isinstance(template, list | tuple | dict | Ragged):
        return template
    return map_leaves(lambda leaf, _: tensors[leaf.index] if type(leaf) is Slot else leaf, template)


def flatten_outputs(value: Any) -> list[Any]:
    """An op's outputs in order. None is dropped; a Ragged gives its data, then each level's offsets."""
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flatten_outputs(item)]
    if isinstance(value, dict):
        return flatten_outputs([value[key] for key in sorted(value, key=str)])
    if isinstance(value, Ragged):
        return [value.data, *(np.array(level, dtype=np.int64) for level in value.lod())]
    if hasattr(value, "__dataclass_fields__"):
        return flatten_outputs([getattr(value, name) for name in value.__dataclass_fields__])
    return [] if value is None else [value]
