"""What a torch device can do, through one code path for CUDA, MPS and devices from other packages."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch

from harness import torch_private

# Their compiled code launches no kernel on a pointer that it has not checked.
_TRUSTED = {*sys.stdlib_module_names, *"harness torch triton optree numpy scipy ml_dtypes jax jaxlib".split()}


def _is_cpu(device: str) -> bool:
    return device.startswith("cpu")


def wait(device: str) -> None:
    """Return once the work queued on `device` is done. A fault in that work is raised here."""
    if not _is_cpu(device):
        module = torch.get_device_module(device)
        # MPS has one device, and takes no argument.
        with made_current(device):
            getattr(module, "synchronize", lambda: None)()


def finish(device: str, backward: bool = False) -> None:
    """`wait`, which also raises for a launch that was refused, as one of 0 blocks is.

    Only the next launch from the same thread reports that, and a `backward` has a thread of its own.
    """
    if not _is_cpu(device):
        with torch_private.disable_current_modes():
            one = torch.ones(1, dtype=torch.float32, device=device, requires_grad=backward)
            if backward:
                with torch.enable_grad():
                    torch.autograd.grad(one.neg(), one, one)
        wait(device)


def is_capturing() -> bool:
    """Whether this thread's work goes into a graph, such as a CUDA graph. The host may then read no value."""
    module = torch.get_device_module()
    captures = hasattr(module, "is_current_stream_capturing")
    return bool(captures and module.is_initialized() and module.is_current_stream_capturing())


def seed_generators(seed: int, device: str) -> None:
    """Those of the CPU and of `device`. `torch.manual_seed` would reset the user's other GPUs too."""
    torch.default_generator.manual_seed(seed)
    if not _is_cpu(device):
        module = torch.get_device_module(device)
        with made_current(device):
            (getattr(module, "manual_seed", None) or module.manual_seed_all)(seed)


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


@contextmanager
def raw_kernels_refused() -> Iterator[None]:
    """Code that takes a tensor's pointer, or calls a compiled extension, raises before it does so."""
    before = sys.getprofile()
    sys.setprofile(_refuse_raw_kernel)
    try:
        yield
    finally:
        # cProfile's profiler is no function.
        getattr(before, "enable", partial(sys.setprofile, before))()


def _refuse_raw_kernel(frame: FrameType, event: str, called: Any) -> None:
    if event == "c_call":
        is_pointer = called.__name__.endswith("data_ptr") and isinstance(called.__self__, torch.Tensor)
        package = frame.f_globals.get("__name__", "") if is_pointer else called.__module__ or "builtins"
        if package.partition(".")[0] not in _TRUSTED:
            raise RuntimeError(f"it calls {called.__name__}, and a raw kernel cannot be run on the CPU")


@contextmanager
def moved_to_host() -> Iterator[None]:
    """For a function that belongs on a device. A kernel launched on host pointers would kill that."""
    with OnHost(), raw_kernels_refused():
        yield


class OnHost(torch_private.Mode):
    """Runs a function on the CPU, even if it names a device or holds tensors that are on one."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_on_host(args), **{key: _on_host(value) for key, value in (kwargs or {}).items()})


def _on_host(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_host(part) for part in value]
    if isinstance(value, torch.device) and value.type != "meta":
        return torch.device("cpu")
    return value.cpu() if isinstance(value, torch.Tensor) and not value.is_meta else value
