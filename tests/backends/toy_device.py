"""An out-of-tree torch device, "toy", with a handful of kernels. Its memory is CPU tensors kept aside.

Importing this registers the device for the rest of the process.
"""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from harness.backends.torch import TorchBackend

_setup_privateuseone_for_python_backend("toy")
_library = torch.library.Library("aten", "IMPL")
# By the address of a toy storage: that storage, kept alive so that no other takes its place, and its values.
_memory = {}


def _empty(size, *strides, dtype=None, **options):
    tensor = torch._C._acc.create_empty_tensor(tuple(size), dtype or torch.float32)
    storage = tensor.untyped_storage()
    _memory[storage._cdata] = storage, torch.empty(tuple(size), dtype=dtype)
    return tensor


def _values(tensor):
    return tensor if tensor.is_cpu else _memory[tensor.untyped_storage()._cdata][1]


def _copy_from(source, target, non_blocking=False):
    _values(target).copy_(_values(source))
    return target


def _kernel(function):
    return lambda *tensors: function(*map(_values, tensors)).to("toy")


_KERNELS = {
    "empty.memory_format": _empty,
    "empty_strided": _empty,
    "_copy_from": _copy_from,
    "fill_.Scalar": lambda tensor, value: _copy_from(torch.tensor(value), tensor),
    "tanh": _kernel(torch.tanh),
    "tanh_backward": _kernel(lambda g, y: g * (1 - y * y)),
    "sigmoid": _kernel(torch.sigmoid),
    # Wrong on purpose: the factor 1 - y is missing.
    "sigmoid_backward": _kernel(lambda g, y: g * y),
}
for _name, _function in _KERNELS.items():
    _library.impl(_name, _function, "PrivateUse1")


class Toy(TorchBackend):
    ops = {"tanh": torch.tanh, "sigmoid": torch.sigmoid, "exp": torch.exp}
