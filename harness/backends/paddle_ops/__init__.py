"""Paddle's implementation of each catalogue op that it has, for both graph modes.

Each module lists its bindings in OPS. A binding adapts names, argument order and documented conventions,
and raises NotImplementedError for an option that Paddle lacks. It never repairs a wrong result.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any


def stock_ops() -> dict[str, Callable[..., Any]]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    tables = [importlib.import_module(f"{__name__}.{name}").OPS for name in names]
    return dict(sorted(binding for table in tables for binding in table.items()))
