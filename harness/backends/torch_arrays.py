"""Moving arrays between NumPy and torch with their dtype, strides and offset intact."""

from typing import Any

import numpy as np
import torch

from harness.model.dtypes import DTYPES, Array
from harness.model.errors import UsageError
from harness.model.layouts import is_plain, storage_of, view_into

# The dtypes that the two libraries cannot exchange directly travel as integers of the same width.
_CARRIERS = {"bfloat16": "int16"} | {
    name: "int8" for name in DTYPES if name.startswith("float8") and hasattr(torch, name)
}
_TO_TORCH = {DTYPES[name].numpy: (np.dtype(bits), getattr(torch, name)) for name, bits in _CARRIERS.items()}
_TO_NUMPY = {
    getattr(torch, name): (getattr(torch, bits), DTYPES[name].numpy) for name, bits in _CARRIERS.items()
}


def to_tensor(array: Array, device: str = "cpu") -> torch.Tensor:
    """On the CPU the tensor shares the array's memory, and so it does on a DeviceArray's own device."""
    if hasattr(array, "tensor"):
        return array.tensor.detach().to(device)  # type: ignore[no-any-return]
    if is_plain(array):
        return _dense_tensor(array, device)
    storage, strides, offset = storage_of(array)
    return _dense_tensor(storage, device).as_strided(array.shape, strides, offset).detach()


def _dense_tensor(array: Array, device: str) -> torch.Tensor:
    if carrier := _TO_TORCH.get(array.dtype):
        bits, dtype = carrier
        tensor = torch.from_numpy(array.view(bits)).view(dtype)
    else:
        tensor = torch.from_numpy(array)
    if not array.size:
        # NumPy gives an empty array strides of zero, which no torch factory does.
        tensor = tensor.new_empty(array.shape)
    return tensor if device == "cpu" else tensor.to(device)


def to_array(value: Any) -> Array:
    """A tensor's values, or a plain number's. Copying from a device waits for its work to finish."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.layout != torch.strided:
        # Adding up repeated entries is our doing, and must add no error of its own.
        wide = torch.float64 if value.is_floating_point() else value.dtype
        value = value.detach().to(wide).to_dense().to(value.dtype)
    if value.dtype == torch.complex32:
        value = value.to(torch.complex64)
    if value.dtype in _TO_NUMPY:
        bits, dtype = _TO_NUMPY[value.dtype]
        return value.resolve_neg().view(bits).numpy(force=True).view(dtype)
    return value.numpy(force=True)


def snapshot(tensor: torch.Tensor) -> Array:
    """A private copy of a caller's tensor, in the same layout."""
    if dtype_name(tensor.dtype) not in DTYPES or tensor.layout != torch.strided or tensor.is_meta:
        raise UsageError(f"cannot check a {tensor.dtype} tensor of layout {tensor.layout} on {tensor.device}")
    if not tensor.numel() or (tensor.is_contiguous() and not tensor.storage_offset()):
        return to_array(tensor).copy()
    offset, memory = window_of(tensor)
    window = to_array(memory)
    storage = np.zeros(max(window.size, offset + tensor.numel()), window.dtype)
    storage[: window.size] = window
    return view_into(storage, tensor.shape, tensor.stride(), int(offset))


def window_of(tensor: torch.Tensor) -> tuple[int, torch.Tensor]:
    """The flat memory that a tensor spans, and its offset in that."""
    # A slice from deep inside a large buffer keeps its alignment, not the whole buffer before it.
    offset = (int(tensor.storage_offset()) - 1) % 64 + 1 if tensor.storage_offset() else 0
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return offset, tensor.detach().as_strided([offset + extent], [1], tensor.storage_offset() - offset)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
