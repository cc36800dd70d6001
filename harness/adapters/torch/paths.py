"""Paths name the tensors and numbers inside a call's `(args, kwargs)`, as in `[0][1].cache`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from harness.adapters.torch.recipes import public_attributes, unwrapped
from harness.backends.torch_arrays import to_tensor
from harness.model import objects
from harness.model.call import Call
from harness.model.tree import slots_in
from harness.torch_private import memory_of
from harness.variants.arguments import packed_in

# The keyword under which a Call holds a module's parameters and buffers.
STATE = "__module_state__"


def state_path(name: str) -> str:
    """Of a parameter or a buffer."""
    return f"[1][{STATE!r}][{name!r}]"


def without_state(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key != STATE}


def tensors_by_path(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    found = objects.leaves((tuple(args), kwargs), torch.Tensor)
    for path, tensor in list(found.items()):
        for name, value in public_attributes(tensor).items() if type(tensor) is torch.Tensor else ():
            found |= objects.leaves(value, torch.Tensor, f"{path}.{name}")
    return found


def numbers_by_path(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, int | float]:
    return objects.leaves((tuple(args), kwargs), int | float)


def positions_by_path(call: Call) -> dict[str, int]:
    """The array behind each path."""
    marks = [to_tensor(np.zeros(1, array.dtype))[0].expand(array.shape) for array in call.arrays]
    # A sparse or nested tensor is not made of marks on the meta device: its values stand for it.
    packed = [leaf for leaf in packed_in(call) if objects.leaves(leaf.prototype, torch.layout)]
    for at in slots_in(packed):
        marks[at] = torch.empty_like(marks[at], device="meta")
    positions = {memory_of(mark): at for at, mark in enumerate(marks)}
    return {
        path: positions[memory_of(unwrapped(tensor)[0])]
        for path, tensor in tensors_by_path(*call.bind(marks)).items()
    }


def label(path: str, call: Call) -> str:
    """A path as the caller would write it."""
    position = positions_by_path(call).get(path)
    return as_written(path) if position is None else call.names[position]


def as_written(path: str) -> str:
    path = re.sub(rf"^\[1\]\['{STATE}'\]\['(.+?)'\]", r"\1", path)
    path = re.sub(r"^\[1\]\['(\w+)'\]", r"\1", path)
    return re.sub(r"^\[0\]\[(\d+)\]", r"argument \1", path)


def value_name(name: str) -> str:
    return f"the value of {name}"
