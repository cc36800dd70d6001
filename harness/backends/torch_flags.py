"""Torch's global flags that trade precision for speed.

TF32 has old flags and new, per-operator ones. Torch refuses to read the old while the two disagree.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from harness import torch_private

# Parents come before the flags that inherit from them.
_BY_OP = [(library, op) for library in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")]
_NEW_FLAGS = [("generic", "all"), *_BY_OP]
_HALF_REDUCTIONS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32, and half-precision accumulation in CUDA matmuls, and restore both afterwards."""
    matmul = torch.backends.cuda.matmul
    with ExitStack() as stack:
        stack.callback(_take_tf32_flags())
        _set_old_flags("highest", False)
        _set_new_flags_to_ieee()
        for flag in _HALF_REDUCTIONS:
            stack.callback(setattr, matmul, flag, (getattr(matmul, flag), getattr(matmul, f"{flag}_split_k")))
            setattr(matmul, flag, False)
        stack.callback(setattr, matmul, "allow_fp16_accumulation", matmul.allow_fp16_accumulation)
        matmul.allow_fp16_accumulation = False
        yield


def inherit_precision() -> None:
    """Inside `full_precision`: let a later `torch.backends.fp32_precision = "tf32"` reach each operator."""
    for flag in _NEW_FLAGS:
        torch_private.set_fp32_precision(*flag, "none")


def lowered_precision() -> list[str]:
    """What has been turned on again since `full_precision`, in words."""
    formats = {torch_private.get_fp32_precision(*flag) for flag in _NEW_FLAGS} - {"none", "ieee"}
    flags = (*_HALF_REDUCTIONS, "allow_fp16_accumulation")
    return [
        *(f"{name} for float32 products" for name in sorted(formats)),
        *(flag for flag in flags if getattr(torch.backends.cuda.matmul, flag)),
    ]


@contextmanager
def tf32_allowed() -> Iterator[None]:
    restore = _take_tf32_flags()
    try:
        _set_old_flags("high", True)
        yield
    finally:
        restore()


@contextmanager
def flags_kept() -> Iterator[None]:
    """Leave the TF32 flags as they are, and undo what the block does to them."""
    restore = _take_tf32_flags()
    restore()
    try:
        yield
    finally:
        restore()


@contextmanager
def without_cudnn() -> Iterator[None]:
    before = torch.backends.cudnn.enabled
    try:
        with torch_private.allow_flag_changes():
            torch.backends.cudnn.enabled = False
        yield
    finally:
        with torch_private.allow_flag_changes():
            torch.backends.cudnn.enabled = before


def _take_tf32_flags() -> Callable[[], None]:
    """Returns the call that restores them. Until then the new ones are "ieee", so the old can be read."""
    new = [torch_private.get_fp32_precision(*flag) for flag in _NEW_FLAGS]
    _set_new_flags_to_ieee()
    matmul = torch.get_float32_matmul_precision()
    try:
        cudnn = torch.backends.cudnn.allow_tf32
    except RuntimeError:
        # It disagrees with "ieee".
        cudnn = True

    def restore() -> None:
        _set_old_flags(matmul, cudnn)
        for flag, value in zip(_NEW_FLAGS, new):
            # A flag that inherited its value must go on doing so.
            torch_private.set_fp32_precision(*flag, "none")
            if torch_private.get_fp32_precision(*flag) != value:
                torch_private.set_fp32_precision(*flag, value)

    return restore


def _set_old_flags(matmul: str, cudnn: bool) -> None:
    torch.set_float32_matmul_precision(matmul)
    # Importing PyTorch's own test utilities forbids setting a flag outside such a block.
    with torch_private.allow_flag_changes():
        torch.backends.cudnn.allow_tf32 = cudnn


def _set_new_flags_to_ieee() -> None:
    for flag in _NEW_FLAGS:
        torch_private.set_fp32_precision(*flag, "ieee")
