"""Stock PyTorch's CPU kernels, in a process where nobody has overridden them."""

import re
import sys
import warnings
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from harness import torch_private
from harness.backends.torch_arrays import to_array, to_tensor
from harness.process.forking import Template, after_fork
from harness.process.isolation import Child, Died, Process
from harness.torch_private import tree_leaves, tree_map_only

# This module must import nothing that registers a kernel, and torch must not load a vendor's plug-in.
_TEMPLATE = Template(__name__, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
_STDERR = 2
_FOREIGN = re.compile(r"\n(CPU|Composite\w+\[alias\]): registered at (?!.*(ATen|csrc.jit))")


def has_overrides() -> bool:
    """Whether some ATen op has a CPU kernel that is not PyTorch's. Any stock kernel may call that op."""
    # Asking about every op is slow. Python lists its own kernels, and others come with a module or a library.
    keys = [key for key in list(torch_private.python_kernels) if key[:5] == "aten/" and key[-5:] != "/Meta"]
    in_python = [f"aten::{key.split('/')[1]}" for key in keys]
    return any(
        map(_is_overridden, in_python + _overridden(len(sys.modules), len(torch.ops.loaded_libraries)))
    )


@lru_cache(1)
def _overridden(*_what_registers_kernels: int) -> list[str]:
    return [
        name for name in torch_private.all_op_names() if name.startswith("aten::") and _is_overridden(name)
    ]


def _is_overridden(name: str) -> bool:
    return bool(_FOREIGN.search(torch_private.dispatch_dump(name)))


def call(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`op(*args, **kwargs)`, with what it overwrites copied back."""
    schema = torch_private.schema_of(op)
    keys = [at if at < len(args) else arg.name for at, arg in enumerate(schema.arguments) if arg.is_write]
    sent = str(op), _packed((args, kwargs)), keys, torch.get_default_dtype()
    try:
        error, result, written = _unpacked(_process().call(_run, *sent, timeout=None))
    except Died:
        _process().close()
        _process.cache_clear()
        raise RuntimeError(f"the clean process died in {op}") from None
    if error:
        raise RuntimeError(error)
    own = [old.resize_(new.shape).copy_(new) for old, new in zip(_tensors_at(keys, args, kwargs), written)]
    if own and schema.returns and all(returned.alias_info for returned in schema.returns):
        return own[0] if len(own) == 1 else tuple(own)
    return result


@cache
def _process() -> Process:
    return Process(stdout=_STDERR, stderr=_STDERR, template=_TEMPLATE)


after_fork(_process.cache_clear)


def _run(_: Child, name: str, arguments: Any, keys: list[Any], default_dtype: torch.dtype) -> Any:
    """Over there: the op's error, its result, and what it overwrote."""
    torch.set_default_dtype(default_dtype)
    args, kwargs = _unpacked(arguments)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = attrgetter(name)(torch.ops)(*args, **kwargs)
        return _packed((None, result, _tensors_at(keys, args, kwargs)))
    except Exception as error:
        return str(error) or type(error).__name__, None, None


def _packed(value: Any) -> Any:
    """Dense arrays pickle fast. A view would take its whole buffer along, and a subclass its module."""
    return tree_map_only(torch.Tensor, lambda tensor: to_array(tensor.clone()).copy(), value)


def _unpacked(value: Any) -> Any:
    # NumPy's memory cannot be resized.
    return tree_map_only(np.ndarray, lambda array: to_tensor(array).clone(), value)


def _tensors_at(keys: list[Any], args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Those in the arguments of these positions and keywords."""
    arguments = dict(enumerate(args)) | kwargs
    return [tensor for tensor in tree_leaves([arguments.get(key) for key in keys]) if tensor is not None]
