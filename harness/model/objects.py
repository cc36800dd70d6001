"""Objects that hold tensors, such as dataclasses and caches: copying them, with other tensors inside.

A copy is made attribute by attribute. No constructor, `__setattr__` or `__reduce__` of the object runs.
"""

import argparse
import dataclasses
import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from types import MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, cast

from harness.model.errors import TooDeep

Visit = Callable[[Any, str], Any]
# The classes of the standard library that only hold data. Its others, such as loggers and locks, are shared.
CONTAINERS = (OrderedDict, defaultdict, dict, list, deque, SimpleNamespace, argparse.Namespace)
# Walking or pickling a value takes several of Python's 1,000 frames for each level.
MAX_DEPTH = 200
# For the containers that the harness puts around a user's value.
_OWN_LEVELS = 8


class Hole(int):
    """Stands where an object held a tensor, and counts them."""


class Recipe:
    """Stands for something that no copy of attributes can make, such as a tensor of a subclass."""

    def made(self) -> Any:
        raise NotImplementedError


def deeper(depth: int, path: str = "") -> int:
    """The depth of a container's items. Every recursive walk of a user's value counts with this."""
    if depth >= MAX_DEPTH + _OWN_LEVELS:
        name = re.split(r"[.\[]", path)[0] or "an argument or a result"
        raise TooDeep(f"{name} contains itself, or is nested beyond the limit of {MAX_DEPTH} levels")
    return depth + 1


def is_standard(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in sys.stdlib_module_names


def blank(kind: type) -> Any:
    """An instance with nothing in it, or None for a class whose instances are shared and not copied."""
    if kind not in CONTAINERS and is_standard(kind) and not dataclasses.is_dataclass(kind):
        return None
    if issubclass(kind, Enum) or hasattr(kind, "__del__"):
        return None
    base: Any = next((known for known in CONTAINERS if issubclass(kind, known)), object)
    try:
        return base.__new__(kind)
    except TypeError:
        # It keeps its state in C.
        return None


def attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {})) if type(value).__dictoffset__ else {}
    for name, member in _members(type(value)):
        try:
            found[name] = member.__get__(value)
        except AttributeError:
            continue
    return found


def set_attribute(value: Any, name: str, item: Any) -> None:
    if member := dict(_members(type(value))).get(name):
        member.__set__(value, item)
    else:
        vars(value)[name] = item


def _members(kind: type) -> Iterator[tuple[str, MemberDescriptorType]]:
    for base in kind.__mro__:
        if "__slots__" in vars(base) or base is defaultdict:
            yield from (pair for pair in vars(base).items() if isinstance(pair[1], MemberDescriptorType))


def add_item(container: Any, key: Any, item: Any) -> None:
    """To a dict, or to the end of a list."""
    base: Any = next(known for known in CONTAINERS if isinstance(container, known))
    if isinstance(container, dict):
        base.__setitem__(container, key, item)
    else:
        base.append(container, item)


def items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list((OrderedDict if isinstance(value, OrderedDict) else dict).items(value))  # type: ignore[arg-type]
    return list(enumerate(value)) if isinstance(value, list | deque) else []


def like_tuple(old: tuple[Any, ...], parts: Iterable[Any]) -> tuple[Any, ...]:
    """A named tuple stays one. Its constructor does not run, as it may insist on tensors."""
    return tuple.__new__(type(old), parts) if hasattr(old, "_fields") else tuple(parts)


def copied(value: Any, visit: Visit, path: str = "", *, make: bool = False) -> Any:
    """A deep copy, with `visit(leaf, path)` for all that is not copied. `make` carries out the recipes."""
    copies: dict[int, Any] = {}

    def copy(value: Any, path: str, depth: int) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, tuple):
            depth = deeper(depth, path)
            parts = [copy(item, f"{path}[{index}]", depth) for index, item in enumerate(value)]
            if all(new is old for new, old in zip(parts, value)):
                return value
            return like_tuple(value, parts)
        if type(value) is MethodType and id(value.__self__) in copies:
            return MethodType(value.__func__, copies[id(value.__self__)])
        if type(value) is set:
            return set(value)
        if (new := blank(type(value))) is None:
            return visit(value, path)
        if isinstance(value, deque):
            deque.__init__(new, (), value.maxlen)
        copies[id(value)], depth = new, deeper(depth, path)
        for key, item in items(value):
            add_item(new, key, copy(item, f"{path}[{key!r}]", depth))
        for name, item in attributes(value).items():
            set_attribute(new, name, copy(item, f"{path}.{name}", depth))
        if make and isinstance(new, Recipe):
            copies[id(value)] = new.made()
        return copies[id(value)]

    try:
        return copy(value, path, 0)
    finally:
        # It refers to itself, and would keep the tensors that it has seen until the next garbage collection.
        copy = cast(Any, None)


def leaves(value: Any, kind: Any, path: str = "") -> dict[str, Any]:
    """The instances of `kind` anywhere inside `value`, by path."""
    found: dict[str, Any] = {}
    copied(value, lambda leaf, at: found.setdefault(at, leaf) if isinstance(leaf, kind) else leaf, path)
    return found
