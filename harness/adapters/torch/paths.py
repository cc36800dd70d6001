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
    positions = {mark.untyped_storage().data_ptr(): at for at, mark in enumerate(marks)}
    return {
        path: positions[unwrapped(tensor)[0].untyped_storage().data_ptr()]
        for path, tensor in tensors_by_path(*call.bind(marks)).items()
    }


def label(path: str, call: Call) -> str:
    """A path as the caller would write it."""
    if (position := positions_by_path(call).get(path)) is not None:
        return call.names[position]
    path = re.sub(r"^\[1\]\['(\w+)'\]", r"\1", path)
    return re.sub(r"^\[0\]\[(\d+)\]", r"argument \1", path)


def value_name(name: str) -> str:
    return f"the value of {name}"
