"""Carrying a user's functions and tensors to another process of ours."""

import importlib
import io
import marshal
import pickle
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from harness.model.dtypes import DTYPES, Array
from harness.model.layouts import is_plain, storage_of, view_into

_OURS = "harness.ranks.", "harness.process.", "harness.model.objects"
_NAMES = {dtype.numpy: name for name, dtype in DTYPES.items()}


def dumps(*values: Any) -> bytes:
    """One pickle after the other."""
    file = io.BytesIO()
    for value in values:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def write(path: Path, value: Any) -> None:
    """Whole or not at all."""
    partial = path.with_suffix(".part")
    partial.write_bytes(dumps(value))
    partial.replace(path)


def read(path: Path) -> Any:
    """Runs whatever the file says."""
    return pickle.loads(path.read_bytes())


@contextmanager
def module_sent_along(fn: Any) -> Iterator[None]:
    """Meanwhile the module that defines `fn` is pickled by value, unless it is on the path."""
    # Through a partial, or a bound method such as a Function's `apply`.
    defined = getattr(fn, "func", fn)
    name = getattr(getattr(defined, "__self__", defined), "__module__", None) or "__main__"
    by_value = name == "__main__" or name in cloudpickle.list_registry_pickle_by_value()
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    on_the_path = any(finder.find_spec(name.partition(".")[0], None) for finder in finders)
    with ExitStack() as stack:
        if name in sys.modules and not (by_value or on_the_path):
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        named = value if type(value) in (type, FunctionType) else type(value)
        if str(named.__module__).startswith(_OURS) and "<" not in named.__qualname__:
            # Most of a message, and every process of ours can import it.
            return NotImplemented
        if type(value) is CodeType:
            # cloudpickle drops the name of a lambda's file, which a stack should show.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            # Such as torch.ops and torch.backends.cudnn.
            return pkgutil.resolve_name, (value.__name__,)
        if type(value) in (torch.Tensor, torch.nn.Parameter) and _on_accelerator(value):
            return _by_way_of_the_host(value)
        if type(value) is torch.TypedStorage:
            # Each tensor wraps its memory anew. Pickling what is inside keeps together those that share it.
            return _typed, (value._untyped_storage, value.dtype)
        if type(value) is torch.UntypedStorage:
            # Torch cannot unpickle one that has no dtype.
            return _typed(value, torch.uint8).__reduce__()
        if type(value) is np.ndarray and value.size and (dtype := _NAMES.get(value.dtype)):
            # NumPy would make it contiguous, and is slow to describe a dtype.
            storage, strides, offset = (value, None, 0) if is_plain(value) else storage_of(value)
            memory = pickle.PickleBuffer(storage.ravel().view(np.uint8).data)
            return _array, (memory, dtype, value.shape, strides, offset)
        if type(value).__module__ == "torch._ops" and callable(value):
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        if _is_wrapper(value) and id(value) in self._wrappers:
            return _global, self._wrappers[id(value)]
        return super().reducer_override(value)

    @cached_property
    def _wrappers(self) -> dict[int, tuple[str, str]]:
        """The module and name of each that is a global. One that came first is nearer its definition."""
        return {
            id(value): (module_name, name)
            for module_name, module in reversed(list(sys.modules.items()))
            # multiprocessing lists the script under a second name.
            if module is not sys.modules["__main__"]
            for name, value in list(getattr(module, "__dict__", {}).items())
            if _is_wrapper(value)
        }


def _is_wrapper(value: Any) -> bool:
    """A custom op, a Triton kernel or a compiled function, which cannot be copied and must be imported."""
    kind = type(value)
    if kind is FunctionType:
        return "__wrapped__" in vars(value)
    return str(kind.__module__).startswith(("torch._library.", "triton.runtime."))


def _array(memory: Any, dtype: str, shape: tuple[int, ...], strides: Any, offset: int) -> Array:
    storage = np.frombuffer(memory, DTYPES[dtype].numpy)
    return storage.reshape(shape) if strides is None else view_into(storage.copy(), shape, strides, offset)


def _global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _typed(memory: Any, dtype: torch.dtype) -> Any:
    untyped = getattr(memory, "_untyped_storage", memory)
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def _on_accelerator(tensor: torch.Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta) and tensor.layout == torch.strided


def _by_way_of_the_host(tensor: torch.Tensor) -> Any:
    """Not every device can load a storage, but each can copy a tensor."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    memory = tensor.detach().as_strided([length], [1], 0).cpu()
    layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return _rebuilt, (memory, layout, str(tensor.device), type(tensor), tensor.requires_grad)


def _rebuilt(memory: torch.Tensor, layout: Any, device: str, kind: type, requires_grad: bool) -> torch.Tensor:
    tensor = memory.to(device).as_strided(*layout).detach()
    return tensor.requires_grad_(requires_grad) if kind is torch.Tensor else kind(tensor, requires_grad)  # type: ignore[no-any-return]
