"""Image filters, composed from what PyTorch has."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from harness.backends.torch_ops._widening import fused


@fused
def upfirdn2d(
    x: Tensor, kernel: Tensor, *, up: int = 1, down: int = 1, padding: Sequence[int] = (0, 0)
) -> Tensor:
    spread = functional.pad(x[..., None, :, None], (0, up - 1, 0, 0, 0, up - 1)).flatten(4).flatten(2, 3)
    padded = functional.pad(spread, [*padding] * 2).flatten(0, 1)[:, None]
    return functional.conv2d(padded, kernel.flip(0, 1)[None, None], stride=down)[:, 0].unflatten(
        0, x.shape[:2]
    )


@fused
def correlation(x1: Tensor, x2: Tensor, *, max_displacement: int) -> Tensor:
    displaced = functional.pad(x2, [max_displacement] * 4).unfold(2, x2.shape[2], 1).unfold(3, x2.shape[3], 1)
    return (x1[:, :, None, None] * displaced).mean(1).flatten(1, 2)


OPS: dict[str, Callable[..., Any]] = {"upfirdn2d": upfirdn2d, "correlation": correlation}
