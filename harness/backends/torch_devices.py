"""What a torch device can do, through one code path for CUDA, MPS and devices from other packages."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from harness import torch_private


def _is_cpu(device: str) -> bool:
    return device.startswith("cpu")


def wait(device: str) -> None:
    """Return once the work queued on `device` is done. A fault in that work is raised here."""
    if not _is_cpu(device):
        module = torch.get_device_module(device)
        # MPS has one device, and takes no argument.
        with made_current(device):
            getattr(module, "synchronize", lambda: None)()


def made_current(device: str) -> AbstractContextManager[Any]:
    """Triton and raw kernels launch on the current device, wherever their tensors are."""
    if _is_cpu(device) or torch.device(device).index is None:
        return nullcontext()
    return getattr(torch.get_device_module(device), "device", nullcontext)(torch.device(device))  # type: ignore[no-any-return]


def reference_device(device: str) -> str:
    """Where a float64 reference for tensors on `device` runs: there, or on the CPU if it has no float64."""
    if _is_cpu(device):
        return device
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return "cpu"
    return device


def free_bytes(device: str) -> int | None:
    """The memory left for tensors on an accelerator. None if it is the host's, or torch cannot tell."""
    module = torch.get_device_module(device)
    if _is_cpu(device) or not hasattr(module, "mem_get_info"):
        return None
    free, _ = module.mem_get_info(device)
    if hasattr(module, "memory_reserved"):
        # The driver counts as taken what torch only keeps for reuse.
        free += module.memory_reserved(device) - module.memory_allocated(device)
    return int(free)


class OnHost(torch_private.Mode):
    """Runs a function on the CPU, even if it names a device or holds tensors that are on one."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_on_host(args), **{key: _on_host(value) for key, value in (kwargs or {}).items()})


def _on_host(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_host(each) for each in value]
    if isinstance(value, torch.device) and value.type != "meta":
        return torch.device("cpu")
    return value.cpu() if isinstance(value, torch.Tensor) and not value.is_meta else value
