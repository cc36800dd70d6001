"""Matching a solution's outputs with the task's: by key or field where they have one, else in order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from harness.model.errors import Fault


class Field(NamedTuple):
    name: str
    # A caller can unpack a named tuple by position, but not a dict.
    is_key: bool


# The fields on the way to one output. Positions in a plain tuple or list do not count.
Label = tuple[Field, ...]


def labelled(value: Any, label: Label = ()) -> list[tuple[Label, Any]]:
    """The leaves, in the order of `flatten_outputs`."""
    if isinstance(value, dict):
        parts = [((*label, Field(str(key), True)), value[key]) for key in sorted(value, key=str)]
    elif names := getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", None):
        parts = [((*label, Field(name, False)), getattr(value, name)) for name in names]
    elif isinstance(value, list | tuple):
        parts = [(label, item) for item in value]
    else:
        return [] if value is None else [(label, value)]
    return [leaf for path, part in parts for leaf in labelled(part, path)]


def in_order_of(wanted: Sequence[Label], result: Any) -> list[Any]:
    """The leaves of `result`, as the task has them."""
    leaves = labelled(result)
    found = [label for label, _ in leaves]
    if len(found) != len(wanted):
        raise Fault(f"there are {len(found)} outputs, not {len(wanted)}")
    if sorted(found) == sorted(wanted):
        return [leaves.pop([label for label, _ in leaves].index(name))[1] for name in wanted]
    has_keys = any(field.is_key for label in (*found, *wanted) for field in label)
    if has_keys or (any(found) and any(wanted)):
        raise Fault(f"the outputs are named {_in_words(found)}, not {_in_words(wanted)}")
    return [leaf for _, leaf in leaves]


def output_names(labels: Sequence[Label]) -> list[str]:
    if len(labels) == 1:
        return ["the output"]
    return [
        f"the output {_dotted(label)}" if label and labels.count(label) == 1 else f"output {at}"
        for at, label in enumerate(labels)
    ]


def _dotted(label: Label) -> str:
    return ".".join(field.name for field in label)


def _in_words(labels: Sequence[Label]) -> str:
    return ", ".join(_dotted(label) or "nothing" for label in labels)
