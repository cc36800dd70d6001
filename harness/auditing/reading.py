"""Reading the step's tensors without leaving a trace on them."""

import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torch

from harness import torch_private
from harness.auditing.schemas import flat, tensors_in
from harness.backends.torch_arrays import dtype_name, snapshot, to_array, window_of
from harness.model.dtypes import DTYPES, Array


class Worst(IntEnum):
    """The worst that a value holds. Minus infinity comes first, since masks are made of it."""

    FINITE = 0
    MINUS_INFINITY = 1
    INFINITY = 2
    NAN = 3


@contextmanager
def unobserved() -> Iterator[None]:
    """Our own ops pass by every mode, the user's included."""
    with torch_private.DisableTorchDispatch(), torch_private.DisableTorchFunction(), torch.no_grad():
        yield


def is_dense(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return False
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    # The wrappers of vmap and of torch.func have no storage.
    return plain and not torch_private.is_zero_tensor(tensor) and torch_private.has_storage(tensor)


def special_layout(tensor: torch.Tensor) -> str | None:
    return "nested" if tensor.is_nested else "sparse" if "sparse" in str(tensor.layout) else None


def unreadable(tensor: torch.Tensor) -> str | None:
    if not is_dense(tensor):
        layout = special_layout(tensor)
        return f"it has a {layout} tensor" if layout else "it has a tensor that is not a plain dense one"
    return None if dtype_name(tensor.dtype) in DTYPES else f"it has a tensor of {tensor.dtype}"


def first_unreadable(value: Any) -> str | None:
    return next(filter(None, map(unreadable, tensors_in(value))), None)


def device_of(tensors: Iterable[torch.Tensor]) -> str:
    """The first accelerator that one of them is on, or else the CPU."""
    return next((str(tensor.device) for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)), "cpu")


class Span:
    """Where a tensor lies in its storage, from first byte to last. It does not keep the memory alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage, self.start, self.stop = None, 0, 0
        if address(tensor) and tensor.numel():
            first, size = int(tensor.storage_offset()), tensor.element_size()
            last = first + sum((count - 1) * step for count, step in zip(tensor.shape, tensor.stride()))
            if (storage := tensor.untyped_storage()).nbytes() >= size * (last + 1):
                self._storage, self.start, self.stop = weakref.ref(storage), size * first, size * (last + 1)

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.stop and other.start < self.stop

    def memory(self) -> torch.Tensor | None:
        """None if it has no bytes, or if code that saves memory has shrunk the storage."""
        storage = self._storage() if self._storage else None
        if storage is None or storage.nbytes() < self.stop:
            return None
        window = torch.empty(0, dtype=torch.uint8, device=storage.device)
        return window.set_(storage, self.start, [self.stop - self.start], [1])


def memory_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return Span(tensor).memory()


def twin(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and alignment, on which a kernel gives the same bits."""
    if not tensor.numel():
        return tensor.detach().clone()
    offset, window = window_of(tensor)
    return window.clone().as_strided(tensor.shape, tensor.stride(), offset).detach()


def address(tensor: torch.Tensor) -> int:
    """The same for all views of one buffer."""
    try:
        return tensor.untyped_storage().data_ptr() if is_dense(tensor) else 0
    except RuntimeError:
        # That of a functionalized tensor has no memory.
        return 0


def copied(tensor: torch.Tensor) -> Array:
    return snapshot(_alias(tensor))


def viewed(tensor: torch.Tensor) -> Array:
    """On the CPU, valid only until the step goes on."""
    return to_array(_alias(tensor))


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """Torch never again resizes a storage that NumPy has seen, so NumPy is shown another over its memory."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if not tensor.is_cpu:
        return tensor
    whole = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
    return torch.from_dlpack(whole).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def worst(value: Any) -> Worst:
    return max(map(_worst_in, flat(value)), default=Worst.FINITE)


def _worst_in(value: Any) -> Worst:
    if isinstance(value, float):
        low = high = value
    elif isinstance(value, torch.Tensor) and _has_floats(value):
        value = value.detach()
        value = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        value = value.float() if value.element_size() == 1 else value
        # In the order of its memory, or `aminmax` would copy a transposed tensor first.
        axes = sorted(range(value.ndim), key=value.stride, reverse=True)
        low, high = map(float, torch.aminmax(value if value.is_contiguous() else value.permute(axes)))
    else:
        return Worst.FINITE
    if math.isnan(low) or math.isnan(high):
        return Worst.NAN
    return Worst.INFINITY if high == math.inf else Worst(low == -math.inf)


def _has_floats(tensor: torch.Tensor) -> bool:
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return inexact and not unreadable(tensor) and tensor.numel() > 0
