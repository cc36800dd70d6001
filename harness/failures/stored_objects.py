"""An object among a call's arguments, as plain data: the name of each class, and its attributes.

Reading imports nothing and calls no constructor. The class must be loaded already, and its instances must be
mere data: they cannot be called, do nothing when collected, and are at most containers of Python's own.
"""

from collections.abc import Callable
from typing import Any

from harness.model import objects
from harness.model.errors import UsageError

Coder = Callable[[Any], Any]
# The first row is the object itself. Rows refer to each other by number, as objects may form cycles.
Table = list[dict[str, Any]]


def table_of(value: Any, encode: Coder) -> Table:
    table: Table = []
    rows: dict[int, int] = {}

    def entry(value: Any) -> tuple[str, Any]:
        if type(value) is objects.Hole:
            return "tensor", int(value)
        if isinstance(value, type):
            return "class", _name(value)
        if type(value) is tuple:
            return "tuple", [entry(item) for item in value]
        if objects.blank(type(value)) is None:
            return "value", encode(value)
        if id(value) not in rows:
            rows[id(value)] = len(table)
            row: dict[str, Any] = {"class": _name(type(value))}
            table.append(row)
            row["items"] = [(encode(key), entry(item)) for key, item in objects.items(value)]
            row["attributes"] = {name: entry(item) for name, item in objects.attributes(value).items()}
        return "row", rows[id(value)]

    entry(value)
    return table


def from_table(table: Table, decode: Coder) -> Any:
    made = [objects.blank(_loaded(row["class"])) for row in table]

    def value(entry: tuple[str, Any], holder: Any) -> Any:
        kind, content = entry
        if kind == "tuple":
            return tuple(value(item, holder) for item in content)
        if kind == "class":
            return _class_held_by(holder, content)
        return {"tensor": objects.Hole, "row": made.__getitem__, "value": decode}[kind](content)  # type: ignore[operator]

    for new, row in zip(made, table):
        if new is None or callable(new):
            raise UsageError(f"one of its arguments holds a {row['class']}, which is not mere data")
        for key, item in row["items"]:
            objects.add_item(new, decode(key), value(item, new))
        for name, item in row["attributes"].items():
            objects.set_attribute(new, name, value(item, new))
    return made[0]


def _class_held_by(holder: Any, name: str) -> type:
    """The holder may call it, so it must be of the holder's own package, or be a container or a tensor."""
    kind = _loaded(name)
    is_tensor = any(_name(base) == "torch:Tensor" for base in kind.__mro__)
    related = _package(kind) == _package(type(holder)) and not objects.is_standard(kind)
    if not (related or is_tensor or kind in objects.CONTAINERS):
        raise UsageError(f"one of its arguments holds the class {name}, which is not mere data")
    return kind


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _name(kind: type) -> str:
    return f"{getattr(kind, '__module__', '')}:{kind.__qualname__}"


def _is_named(kind: type, name: str) -> bool:
    """Our own classes move between modules, which a stored file must outlast."""
    if issubclass(kind, objects.Recipe) and name.startswith("harness."):
        return kind.__qualname__ == name.partition(":")[2]
    return _name(kind) == name


def _loaded(name: str) -> type:
    """The latest class of that name."""
    pending, seen, found = [object], set(), None
    for kind in pending:
        for subclass in type.__subclasses__(kind):
            if id(subclass) not in seen:
                seen.add(id(subclass))
                pending.append(subclass)
                found = subclass if _is_named(subclass, name) else found
    if found is None:
        raise UsageError(f"one of its arguments is a {name}: import or define that class first")
    return found
