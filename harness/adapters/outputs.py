"""Pairing what two functions return: by name wherever both give names, and otherwise by position."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from harness.model.errors import listed
from harness.model.objects import deeper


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


# That of a nested tensor, for which the other side may return a list.
_NESTED = Form((), (), frozenset(), is_sequence=True)


class Components:
    """A list that stands for a nested tensor."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.tensors = tensors


def _items(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        # Torch's own named tuples have no `_fields`.
        names = getattr(value, "_fields", None) or getattr(value, "__match_args__", ())
        return dict(zip(names, value) if len(names) == len(value) else enumerate(value))
    if isinstance(value, Mapping):
        return {str(key): value[key] for key in sorted(value, key=str)}
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return None


def form_of(value: Any, depth: int = 0) -> Form | None:
    if (items := _items(value)) is None:
        return _NESTED if getattr(value, "is_nested", False) is True else None
    absent = frozenset(name for name, item in items.items() if item is None or _items(item) == {})
    parts = [form_of(item, deeper(depth, "the result")) for item in items.values()]
    return Form(tuple(items), tuple(parts), absent, isinstance(value, list | tuple))


def _paired(candidate: Form, reference: list[str | int]) -> Iterator[tuple[Form | None, str | int]]:
    """The reference's names in the candidate's order, each with its part. Unmatched ones pair by position."""
    others = (name for name in reference if name not in candidate.names or type(name) is int)
    for name, part in zip(candidate.names, candidate.parts):
        if name not in candidate.absent:
            found = name if name in reference and type(name) is str else next(others, None)
            if found is not None:
                yield part, found
    yield from ((None, name) for name in reference if name in candidate.absent and type(name) is str)
    yield from ((None, name) for name in others)


def in_order_of(form: Form | None, value: Any) -> Any:
    """`value` as nested lists, with each part where `form` has its namesake."""
    if form is None or (items := _items(value)) is None:
        return value
    if form is _NESTED and type(value) is list:
        return Components(value)
    present = [name for name, item in items.items() if item is not None]
    return [in_order_of(part, items[name]) for part, name in _paired(form, present)]


def disagreement(candidate: Form | None, reference: Form | None) -> str | None:
    """Why a caller who reads the reference's results would not find them among the function's."""
    if candidate is None or reference is None:
        return None
    by_name = not (candidate.is_sequence or reference.is_sequence)
    # Of sequences, another count is told as such.
    moved = candidate.names == reference.names and len(candidate.present) == len(reference.present)
    if (by_name or moved) and set(candidate.present) != set(reference.present):
        return f"the outputs are {_spelt(candidate)}, and the reference's are {_spelt(reference)}"
    parts = dict(zip(reference.names, reference.parts))
    found = (disagreement(part, parts[name]) for part, name in _paired(candidate, reference.present))
    return next(filter(None, found), None)


def _spelt(form: Form) -> str:
    return ("at " if form.is_sequence else "") + (listed(list(map(repr, form.present))) or "none")
