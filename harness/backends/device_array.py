"""A torch tensor behind NumPy's interface, so that the judge's code runs where the data is.

What device_functions.py lists runs on the tensor's device. Anything else still works, on a copy on the host.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partialmethod
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin

from harness.backends.device_functions import FUNCTIONS, REDUCTIONS, TORCH_DTYPES, UFUNCS
from harness.backends.torch_arrays import snapshot, to_array, to_tensor, window_of
from harness.backends.torch_devices import reference_device
from harness.model.dtypes import Array

_NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
# Up to this size, a copy on the host costs less than the launches would.
_FEW_ELEMENTS = 4096
_SIGNATURES = {name: inspect.signature(function) for name, function in FUNCTIONS.items()}


class DeviceArray(NDArrayOperatorsMixin):
    # Its layout travels inside it: `copy` keeps it, and so does the copy on the host.
    base, flags = None, SimpleNamespace(c_contiguous=True)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.dtype: np.dtype[Any] = _NUMPY_DTYPES[tensor.dtype]
        self.shape, self.ndim, self.size = tuple(tensor.shape), tensor.ndim, tensor.numel()
        self.itemsize, self.nbytes = tensor.itemsize, tensor.nbytes
        # How many elements to work on at a time: enough for the threads, or to hide a launch.
        self.block = 1 << (17 if tensor.is_cpu else 24)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = snapshot(self.tensor)
        return array if dtype is None else array.astype(dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "tensor" or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(_on_host(self), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (target,) = options.pop("out", (None,))
        if method != "__call__" or options or ufunc.__name__ not in UFUNCS:
            result = getattr(ufunc, method)(*_on_host(inputs), **options)
        else:
            function, operands = UFUNCS[ufunc.__name__], self.alike(*inputs)
            if isinstance(target, DeviceArray) and not ufunc.__name__.startswith("is"):
                function(*operands, out=target.tensor)
                return target
            result = DeviceArray(function(*operands))
        if target is None:
            return result
        target[...] = result
        return target

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        try:
            _SIGNATURES[function.__name__].bind(self, *args, **kwargs)
        except (KeyError, TypeError):
            return function(*_on_host(args), **{key: _on_host(value) for key, value in kwargs.items()})
        result = FUNCTIONS[function.__name__](self, *args, **kwargs)
        return DeviceArray(result) if isinstance(result, torch.Tensor) else result

    def alike(self, *values: Any) -> list[torch.Tensor]:
        """As tensors on this device, in the dtype that NumPy would promote them to."""
        values = tuple(np.asarray(value) if isinstance(value, list | tuple) else value for value in values)
        dtype = TORCH_DTYPES[np.result_type(*(getattr(value, "dtype", value) for value in values))]
        return [self.beside(value, dtype) for value in values]

    def beside(self, value: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        if isinstance(value, DeviceArray):
            return value.tensor.to(self.tensor.device, dtype)
        if not np.ndim(value):
            dtype = dtype or TORCH_DTYPES[np.asarray(value).dtype]
            return self.tensor.new_full((), np.asarray(value).item(), dtype=dtype)
        return to_tensor(np.array(value, order="C")).to(self.tensor.device, dtype)

    def _index(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        return tuple(self.beside(part) if np.ndim(part) else part for part in parts)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, slice) and (part.step or 1) < 0 for part in parts):
            return self.__array__()[index]
        return DeviceArray(self.tensor[self._index(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tensor[self._index(index)] = self.beside(value, self.tensor.dtype)

    def __len__(self) -> int:
        return len(self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def copy(self, order: str = "K") -> "DeviceArray":
        tensor = self.tensor
        if order == "C" or not self.size or (tensor.is_contiguous() and not tensor.storage_offset()):
            return DeviceArray(tensor.clone(memory_format=torch.contiguous_format))
        offset, storage = window_of(tensor)
        return DeviceArray(storage.clone().as_strided(tensor.shape, tensor.stride(), offset))

    def astype(self, dtype: Any, order: str = "C", copy: bool = True) -> "DeviceArray":
        wanted = TORCH_DTYPES[np.dtype(dtype)]
        return DeviceArray(
            self.tensor.to(wanted, copy=copy, memory_format=torch.contiguous_format).contiguous()
        )

    def view(self, dtype: Any) -> "DeviceArray":
        return DeviceArray(self.tensor.view(TORCH_DTYPES[np.dtype(dtype)]))

    def reshape(self, *shape: Any) -> "DeviceArray":
        return DeviceArray(self.tensor.reshape(*shape))

    def swapaxes(self, first: int, second: int) -> "DeviceArray":
        return DeviceArray(self.tensor.swapaxes(first, second))

    def ravel(self) -> "DeviceArray":
        return self.reshape(-1)

    flat = property(ravel)

    @property
    def real(self) -> "DeviceArray":
        return DeviceArray(self.tensor.real)

    @property
    def imag(self) -> "DeviceArray":
        return DeviceArray(self.tensor.imag)

    def _reduced(self, name: str, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
        if self.size and axis is None and name == "max" and options.keys() == {"initial"}:
            return np.maximum(self._reduced(name), options["initial"])
        if options or not self.size:
            return getattr(np, name)(_on_host(self), axis=axis, keepdims=keepdims, **options)
        reduce = getattr(torch, f"a{name}" if name in ("max", "min") else name)
        if axis is not None:
            return DeviceArray(reduce(self.tensor, axis, keepdims))
        return np.asarray(reduce(self.tensor).item())[()]


def stays_on_device(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether an example is worth keeping on its device, and the device can hold its reference."""
    large = (tensor for tensor in tensors if not tensor.is_cpu and tensor.numel() > _FEW_ELEMENTS)
    return any(reference_device(str(tensor.device)) != "cpu" for tensor in large)


def in_place(value: Any) -> Array:
    """A tensor's values where they are: in a DeviceArray or, on the CPU, in a NumPy array."""
    if not isinstance(value, torch.Tensor) or value.is_cpu or value.layout != torch.strided:
        return to_array(value)
    known = value.dtype in _NUMPY_DTYPES
    return cast(Array, DeviceArray(value.detach().resolve_conj().resolve_neg())) if known else to_array(value)


def reader_for(arrays: Sequence[Any]) -> Callable[[Any], Array]:
    """What turns the results of a call on these arrays into arrays of the same kind."""
    return in_place if any(isinstance(array, DeviceArray) for array in arrays) else to_array


def _on_host(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_on_host, value))
    # Made dense first, or all the memory that a slice spans would move.
    return to_array(value.tensor.contiguous()).copy() if isinstance(value, DeviceArray) else value


for _name in REDUCTIONS:
    setattr(DeviceArray, _name, partialmethod(DeviceArray._reduced, _name))
