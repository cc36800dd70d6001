"""A call's arguments as data that `torch.load(weights_only=True)` accepts.

Numbers, strings, None, lists and tuples stand for themselves. Anything else is a dict with a "type".
"""

from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from harness.backends.torch_arrays import to_array, to_tensor
from harness.failures import stored_objects
from harness.model.dtypes import DTYPES
from harness.model.errors import UsageError
from harness.model.ragged import Ragged
from harness.model.tree import Packed, Slot

_PLAIN = (type(None), bool, int, float, str)
_TORCH_CONSTANTS = {
    str(value): value
    for value in vars(torch).values()
    if type(value) in (torch.dtype, torch.memory_format, torch.layout)
}


def encode(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return tuple(encode(item) for item in value)
    kind, content = _tagged(value)
    return {"type": kind, "value": content}


def _tagged(value: Any) -> tuple[str, Any]:
    match value:
        case Slot():
            return "input", value.index
        case Packed():
            return "object", [encode(value.parts), stored_objects.table_of(value.prototype, encode)]
        case Ragged():
            return "ragged", encode([value.data, value.recursive_sequence_lengths()])
        case Mapping():
            return "dict", encode(list(value.items()))
        case tuple():
            return "namedtuple", encode(list(zip(value._fields, value)))  # type: ignore[attr-defined]
        case set() | frozenset():
            return "set", encode(sorted(value, key=repr))
        case slice() | range():
            return type(value).__name__, encode([value.start, value.stop, value.step])
        case np.ndarray() | np.generic() if value.dtype.name in DTYPES:
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return kind, to_tensor(np.array(value, order="C"))
        case complex():
            return "complex", [value.real, value.imag]
        case bytes():
            return "bytes", value.hex()
        case torch.device():
            return "device", str(value)
        case torch.dtype() | torch.memory_format() | torch.layout():
            return "torch", str(value)
    if value is Ellipsis:
        return "ellipsis", None
    return "unstorable", type(value).__qualname__


def _refuse(type_name: str) -> None:
    raise UsageError(f"one of its arguments, of type {type_name}, could not be stored")


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "input": Slot,
    "ragged": lambda parts: Ragged(*parts),
    "dict": dict,
    "namedtuple": lambda pairs: namedtuple("Arguments", dict(pairs))(**dict(pairs)),  # type: ignore[misc]
    "set": set,
    "slice": lambda parts: slice(*parts),
    "range": lambda parts: range(*parts),
    "array": to_array,
    "scalar": lambda tensor: to_array(tensor)[()],
    "complex": lambda parts: complex(*parts),
    "bytes": bytes.fromhex,
    "device": torch.device,
    "torch": _TORCH_CONSTANTS.__getitem__,
    "ellipsis": lambda _: Ellipsis,
    "unstorable": _refuse,
}


def decode(value: Any) -> Any:
    """The inverse of `encode`. It raises UsageError for what could not be stored."""
    if isinstance(value, list | tuple):
        return type(value)(decode(item) for item in value)
    if isinstance(value, dict) and value["type"] == "object":
        parts, table = value["value"]
        return Packed(stored_objects.from_table(table, decode), decode(parts))
    if isinstance(value, dict):
        return _DECODERS[value["type"]](decode(value["value"]))
    return value
