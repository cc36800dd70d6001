"""Pairing what two functions return: by name wherever both give names, and otherwise by position."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from harness.model.errors import listed


@dataclass(frozen=True)
class Form:
    """A container of results, without their values. Its parts are in the order of the flat outputs."""

    # Of a plain sequence, the positions.
    names: tuple[str | int, ...]
    parts: tuple["Form | None", ...]
    absent: frozenset[str | int]
    # Whether callers may take its parts by position, as those of any tuple.
    is_sequence: bool

    @property
    def present(self) -> list[str | int]:
        return [name for name in self.names if name not in self.absent]


def _items(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        # Torch's own named tuples have no `_fields`.
        names = getattr(value, "_fields", None) or getattr(value, "__match_args__", ())
        return dict(zip(names, value) if len(names) == len(value) else enumerate(value))
    if isinstance(value, Mapping):
        return {str(key): value[key] for key in sorted(value, key=str)}
    if is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    return None


def form_of(value: Any) -> Form | None:
    if (items := _items(value)) is None:
        return None
    absent = frozenset(name for name, item in items.items() if item is None or _items(item) == {})
    return Form(tuple(items), tuple(map(form_of, items.values())), absent, isinstance(value, list | tuple))


def _paired(ours: Form, theirs: list[str | int]) -> Iterator[tuple[Form | None, str | int]]:
    """Their names in our order, each with our part. Those that we lack fill the places that they lack."""
    others = (name for name in theirs if name not in ours.names or type(name) is int)
    for name, part in zip(ours.names, ours.parts):
        if name not in ours.absent:
            found = name if name in theirs and type(name) is str else next(others, None)
            if found is not None:
                yield part, found
    yield from ((None, name) for name in theirs if name in ours.absent and type(name) is str)
    yield from ((None, name) for name in others)


def in_order_of(form: Form | None, value: Any) -> Any:
    """`value` as nested lists, with each part where `form` has its namesake."""
    if form is None or (items := _items(value)) is None:
        return value
    present = [name for name, item in items.items() if item is not None]
    return [in_order_of(part, items[name]) for part, name in _paired(form, present)]


def disagreement(ours: Form | None, theirs: Form | None) -> str | None:
    """Why a caller who reads the reference's results would not find them among the function's."""
    if ours is None or theirs is None:
        return None
    by_name = not (ours.is_sequence or theirs.is_sequence)
    # Of sequences, another count is told as such.
    moved = ours.names == theirs.names and len(ours.present) == len(theirs.present)
    if (by_name or moved) and set(ours.present) != set(theirs.present):
        return f"the outputs are {_spelt(ours)}, and the reference's are {_spelt(theirs)}"
    parts = dict(zip(theirs.names, theirs.parts))
    found = (disagreement(part, parts[name]) for part, name in _paired(ours, theirs.present))
    return next(filter(None, found), None)


def _spelt(form: Form) -> str:
    return ("at " if form.is_sequence else "") + (listed(list(map(repr, form.present))) or "none")
