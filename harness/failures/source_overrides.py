"""The source that puts a user's ATen kernels in the place of torch's, for a standalone script."""

import ast
import sys
from collections.abc import Mapping

from harness.backends import aten_kernels
from harness.backends.aten import AtenBackend
from harness.backends.protocol import Backend
from harness.failures.source import NotSeparable, class_attribute, definitions, whole_module


def overrides_source(backend: Backend, device: str) -> list[str]:
    """Top-level statements. NotSeparable if only the backend itself can be relied on to register them."""
    own = [kind for kind in type(backend).__mro__[:-1] if not kind.__module__.startswith("harness.")]
    if not own:
        return []
    if any("session" in vars(kind) for kind in own):
        raise NotSeparable
    statements = []
    # An out-of-tree device is registered by the same means.
    if any(map(aten_kernels.foreign_keys, aten_kernels.all_ops())):
        if any("__init__" in vars(kind) for kind in own):
            raise NotSeparable
        statements += [line for kind in reversed(own) for line in whole_module(sys.modules[kind.__module__])]
    if isinstance(backend, AtenBackend) and isinstance(backend.overrides, Mapping):
        module, table = class_attribute(backend, "overrides")
        key = backend.dispatch_key or aten_kernels.dispatch_key(device)
        statements += [
            *definitions(module, table),
            "aten_library = torch.library.Library('aten', 'IMPL')",
            f"for aten_name, aten_kernel in zip({backend.kernels}, ({ast.unparse(table)}).values()):\n"
            f"    aten_library.impl(aten_name, aten_kernel, {key!r}, allow_override=True)",
        ]
    return statements
