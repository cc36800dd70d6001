"""What the built-in backends share."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from harness.backends.protocol import Backend

KNOWN = Path(__file__).with_name("known")


class BuiltInBackend(Backend):
    """A framework's stock ops and their known issues, unless a subclass lists `ops` of its own."""

    # The built-in name, and the package of the framework's bindings.
    _stock_name: str
    _bindings: str
    _is_stock = False

    def __init__(self) -> None:
        if not self.ops:
            self.ops, self._is_stock = self._stock_ops(), True
            self.known_issues = KNOWN / f"{self._stock_name}.toml"

    def _stock_ops(self) -> dict[str, Callable[..., Any]]:
        return bindings_in(self._bindings)

    @property
    def name(self) -> str:
        return self._stock_name if "_stock_name" in vars(type(self)) else super().name


def bindings_in(package: str) -> dict[str, Callable[..., Any]]:
    """The OPS of a package's public modules, in one table."""
    names = [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    tables = [importlib.import_module(f"{package}.{name}").OPS for name in names if not name.startswith("_")]
    return dict(sorted(binding for table in tables for binding in table.items()))


def map_present(function: Callable[[Any], Any], tensors: Iterable[Any]) -> list[Any]:
    return [None if tensor is None else function(tensor) for tensor in tensors]


def present(tensors: Iterable[Any]) -> list[Any]:
    return [tensor for tensor in tensors if tensor is not None]


def with_gaps(values: Iterable[Any], like: Sequence[Any]) -> list[Any]:
    """Undo `present`: `values`, with None wherever `like` has it."""
    remaining = iter(values)
    return map_present(lambda _: next(remaining), like)
