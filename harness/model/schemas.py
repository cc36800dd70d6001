"""Holding a table from a file to the annotations of a dataclass.

An annotation may end with the words for what it takes, as in `Annotated[int, "a whole number"]`.
"""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, get_type_hints

from harness.model.errors import UsageError, unknown_name


def validated(
    kind: type, table: Mapping[str, Any], required: Collection[str] = (), keys: Collection[str] | None = None
) -> dict[str, Any]:
    """The values for `kind`'s fields. Given `keys`, any other key is an error; otherwise it is ignored."""
    for key in table:
        if keys is not None and key not in keys:
            raise unknown_name("key", key, keys)
    for key in required:
        if key not in table:
            raise UsageError(": ".join([f"it needs `{key}`", *_schema(kind, key)[1]]))
    return {key: _value(kind, key, value) for key, value in table.items() if key in _annotations(kind)}


def _value(kind: type, key: str, value: Any) -> Any:
    adapter, words = _schema(kind, key)
    try:
        return adapter.validate_python(value, strict=True)
    except ValueError:
        complaint = f"must be {words[0]}, not" if words else "cannot be"
        raise UsageError(f"`{key}` {complaint} {value!r:.60}") from None


@cache
def _annotations(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


@cache
def _schema(kind: type, key: str) -> tuple[Any, list[str]]:
    # Not at the top, as `harness.check` imports this module and reads no table.
    from pydantic import TypeAdapter

    annotation = _annotations(kind)[key]
    words = [note for note in getattr(annotation, "__metadata__", ()) if isinstance(note, str)]
    return TypeAdapter(annotation, config={"arbitrary_types_allowed": True}), words
