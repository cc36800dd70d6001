"""MLX's implementation of the catalogue's ops. Each module here lists its bindings in OPS.

A binding turns PyTorch's arguments into MLX's, and calls MLX's own function wherever there is one. It never
makes up for a wrong result: those go in known/mlx.toml.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any


def stock_ops() -> dict[str, Callable[..., Any]]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    tables = [importlib.import_module(f"{__name__}.{name}").OPS for name in names]
    return dict(sorted(binding for table in tables for binding in table.items()))
