"""The arguments of a call that variants may change."""

import inspect
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.model.tree import Packed, Slot, is_packed, map_leaves, slots_in

# These change what counts as an answer, not the answer.
_UNTURNED = frozenset(["inplace", "in_place", "sorted", "stable", "sparse", "sparse_grad"])
WITH_NONE = (bool, int, float, str, type(None))


def unpinned(call: Call) -> dict[int, Array]:
    """By position, the tensors that are no parameter or buffer."""
    return {at: array for at, array in enumerate(call.arrays) if at not in call.pinned}


def named_arguments(call: Call) -> dict[str, Any]:
    return {**{f"argument {at}": value for at, value in enumerate(call.args)}, **call.kwargs}


def with_named_arguments(call: Call, named: Mapping[str, Any]) -> Call:
    """The inverse of `named_arguments`."""
    kwargs = dict(named)
    args = tuple(kwargs.pop(f"argument {at}") for at in range(len(call.args)))
    return replace(call, args=args, kwargs=kwargs)


def plain_arguments(call: Call, kinds: Collection[type] = (bool, int, float, str)) -> dict[str, Any]:
    """Every flag, number and word, or only those of some `kinds`, by its path."""
    found: dict[str, Any] = {}
    for name, value in named_arguments(call).items():
        if name not in _UNTURNED:
            map_leaves(lambda leaf, path: found.setdefault(path, leaf), value, name)
    return {path: leaf for path, leaf in found.items() if type(leaf) in kinds}


def with_arguments(call: Call, values: Mapping[str, Any]) -> Call:
    changed = {
        name: map_leaves(lambda leaf, path: values.get(path, leaf), value, name)
        for name, value in named_arguments(call).items()
    }
    # A tensor that is no longer passed stays among the arrays.
    dropped = set(slots_in(named_arguments(call))) - set(slots_in(changed))
    return with_named_arguments(call, changed).with_wrt([at for at in call.wrt if at not in dropped])


def in_words(change: Mapping[str, Any]) -> str:
    return "with " + " and ".join(f"{path} set to {value}" for path, value in change.items())


def parameter_of(task: Task, path: str) -> str:
    """The path, with the reference's own name for an argument that is passed by position."""
    names = dict(enumerate(p.name for p in task.once(_parameters) if p.kind <= p.POSITIONAL_OR_KEYWORD))
    return re.sub(r"^argument (\d+)", lambda found: names.get(int(found[1]), found[0]), path)


def key_of(parameter: str) -> str:
    """The innermost name in a parameter's path: "step" for `states[0]['step']`."""
    return re.findall(r"[^\W\d][\w ]*", parameter)[-1]


def other_defaults(task: Task, call: Call) -> dict[str, Any]:
    """The reference's plain defaults, for the arguments to which the call gives a tensor or another value."""
    defaults = {p.name: p.default for p in task.once(_parameters) if type(p.default) in WITH_NONE}
    given = {
        path: x
        for path, x in named_arguments(call).items()
        # Without a tensor that it writes into, a function has other outputs.
        if type(x) in WITH_NONE or (type(x) is Slot and x.index not in call.mutates)
    }
    names = {
        path: name for path in given if (name := parameter_of(task, path)) in defaults.keys() - _UNTURNED
    }
    return {path: defaults[name] for path, name in names.items() if defaults[name] != given[path]}


def _parameters(task: Task) -> list[inspect.Parameter]:
    reference: Any = getattr(getattr(task.oracle, "fn", None), "fn", None)
    # A builtin has no signature.
    with suppress(TypeError, ValueError):
        return list(inspect.signature(getattr(reference, "forward", reference)).parameters.values())
    return []


def packed_in(call: Call) -> list[Packed]:
    leaves: list[Packed] = []
    map_leaves(lambda leaf, _: leaves.append(leaf), (call.args, call.kwargs), "", is_packed)
    return list(filter(is_packed, leaves))
