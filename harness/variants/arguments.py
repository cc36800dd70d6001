"""The arguments that are no tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from harness.model.call import Call
from harness.model.tree import map_leaves

# These change what counts as an answer, not the answer.
_UNTURNED = frozenset(["inplace", "in_place", "sorted", "stable", "sparse", "sparse_grad"])


def _by_name(call: Call) -> dict[str, Any]:
    return {**{f"argument {at}": each for at, each in enumerate(call.args)}, **call.kwargs}


def plain_arguments(call: Call) -> dict[str, Any]:
    """Every flag, number and word, by its path."""
    found: dict[str, Any] = {}
    for name, value in _by_name(call).items():
        if name not in _UNTURNED:
            map_leaves(lambda leaf, path: found.setdefault(path, leaf), value, name)
    return {path: leaf for path, leaf in found.items() if type(leaf) in (bool, int, float, str)}


def with_arguments(call: Call, values: Mapping[str, Any]) -> Call:
    changed = {
        name: map_leaves(lambda leaf, path: values.get(path, leaf), each, name)
        for name, each in _by_name(call).items()
    }
    args = tuple(changed.pop(f"argument {at}") for at in range(len(call.args)))
    return replace(call, args=args, kwargs=changed)
