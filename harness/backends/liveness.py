"""Whether a device still works. After some faults on a GPU, every later call in the process fails."""

import re

from harness.backends.protocol import Backend

_STICKY_ERROR = re.compile(
    r"(CUDA|HIP|cuda)\b.*(device-side assert\b|illegal (memory access|address|instruction)|misaligned address"
    r"|launch failure|launch timed out|ECC error|hardware stack error|invalid program counter)[^\n]*"
    r"|CUDA_ERROR_(ILLEGAL|LAUNCH_FAILED|MISALIGNED|ASSERT)\w*"
)


def sticky_error(text: str) -> str | None:
    """The words in `text` that tell of such a fault."""
    match = _STICKY_ERROR.search(text)
    return match[0] if match else None


def why_dead(backend: Backend, device: str, errors: str = "") -> str | None:
    """The error that has left `device` unusable, or None if it works.

    `errors` are those just seen. They count too, as a kernel may use a GPU whatever its inputs are on.
    """
    return sticky_error(errors) or (None if device.startswith("cpu") else backend.device_problem(device))


def is_assert(error: str) -> bool:
    """Whether the kernel stopped itself, which is how a GPU refuses invalid input."""
    return "assert" in error.lower()
