"""Grouped and quantized matrix products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def grouped_mm(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor | None = None) -> Tensor:
    if mat_a.dtype == torch.float64:
        raise NotImplementedError("grouped_mm has no float64 kernel")
    return torch._grouped_mm(mat_a, mat_b, offs)


def scaled_mm(x: Tensor, mat2: Tensor, *scales_and_bias: Tensor, out_dtype: str) -> Tensor:
    # cuBLAS takes the second operand only column by column.
    operands = x, mat2.T.contiguous().T, *scales_and_bias
    return torch._scaled_mm(*operands, out_dtype=getattr(torch, out_dtype))  # type: ignore[misc, arg-type]


def scaled_int_mm(
    x: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None, *, out_dtype: str
) -> Tensor:
    # The faults of _int_mm's own layouts are reported for that op.
    scaled = torch._int_mm(x.contiguous(), mat2.contiguous()) * scale_a * scale_b
    return (scaled if bias is None else scaled + bias).to(getattr(torch, out_dtype))


def _dequantized(x: Tensor, scales: Tensor) -> Tensor:
    blocks = x.float().unflatten(1, (scales.shape[1], -1)).unflatten(0, (len(scales), -1))
    return (blocks * scales.float()[:, None, :, None]).reshape(x.shape)


def block_scaled_mm(x: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor, *, out_dtype: str) -> Tensor:
    return (_dequantized(x, scale_a) @ _dequantized(mat2, scale_b)).to(getattr(torch, out_dtype))


OPS: dict[str, Callable[..., Any]] = {
    "grouped_mm": grouped_mm,
    "_scaled_mm": scaled_mm,
    "scaled_int_mm": scaled_int_mm,
    "block_scaled_mm": block_scaled_mm,
}
