"""Stock PyTorch's implementation of every catalogue op.

An op that PyTorch has is found by name. Each module here lists, in OPS, those that need a binding.
"""

from collections.abc import Callable
from typing import Any

import torch

from harness.backends.built_in import bindings_in
from harness.reference import catalogue_ops

NAMESPACES = (torch.nn.functional, torch.linalg, torch.special, torch.fft, torch)


def native(name: str) -> Callable[..., Any] | None:
    """PyTorch's function of that name, from the first namespace that has one."""
    found = (getattr(namespace, name, None) for namespace in NAMESPACES)
    return next((function for function in found if callable(function)), None)


def stock_ops() -> dict[str, Callable[..., Any]]:
    bindings = bindings_in(__name__)
    found = {name: bindings.get(name) or native(name) for name in catalogue_ops()}
    return {name: function for name, function in found.items() if function is not None}
