"""Matrix products of int8 and float8 operands. None has a gradient.

The working dtype is that of the output. `out_dtype` is given by its name, such as "bfloat16".
"""

from typing import Any

import numpy as np

from harness.model.dtypes import HALVES, Array
from harness.model.op import in_pytorch, op
from harness.reference.products import mm

OUTPUTS = ("float32", *HALVES)


@op(name="_int_mm", dtypes=("int8",))
def int_mm(x: Array, mat2: Array) -> Array:
    """Summed and returned in int32."""
    return mm(x.astype(np.int32), mat2.astype(np.int32))


@op(name="_weight_int8pack_mm", dtypes=OUTPUTS)
def weight_int8pack_mm(x: Array, mat2: Array, scales: Array) -> Array:
    """`x @ mat2.T * scales`, where mat2 is int8 and has one scale for each row."""
    if scales.shape != mat2.shape[:1]:
        raise ValueError(f"scales of shape {scales.shape} do not fit a weight of shape {mat2.shape}")
    return mm(x, mat2.T) * scales


def _rescaled(product: Array, scale_a: Array, scale_b: Array, bias: Array | None) -> Array:
    rows, columns = product.shape
    if not (scale_a.size == scale_b.size == 1 or (scale_a.shape, scale_b.shape) == ((rows, 1), (1, columns))):
        raise ValueError(f"scales of shapes {scale_a.shape} and {scale_b.shape} do not fit {product.shape}")
    scaled = product * scale_a * scale_b
    return scaled if bias is None else scaled + bias.reshape(columns)


@in_pytorch("input, mat2, scale_a, scale_b, bias, scale_result=None, out_dtype, use_fast_accum=...")
@op(name="_scaled_mm", dtypes=OUTPUTS)
def scaled_mm(
    x: Array, mat2: Array, scale_a: Array, scale_b: Array, bias: Array | None = None, *, out_dtype: Any
) -> Array:
    """`x @ mat2 * scale_a * scale_b + bias` on float8: one scale for each tensor, or each row and column."""
    return _rescaled(mm(x, mat2), scale_a, scale_b, bias)


@op(dtypes=OUTPUTS)
def scaled_int_mm(
    x: Array, mat2: Array, scale_a: Array, scale_b: Array, bias: Array | None = None, *, out_dtype: Any
) -> Array:
    """`_scaled_mm` on int8."""
    return _rescaled(int_mm(x, mat2), scale_a, scale_b, bias)


def _dequantized(x: Array, scales: Array) -> Array:
    if x.ndim != 2 or scales.ndim != 2 or not scales.size or any(np.remainder(x.shape, scales.shape)):
        raise ValueError(f"scales of shape {scales.shape} do not tile a matrix of shape {x.shape}")
    return x * scales.repeat(len(x) // len(scales), 0).repeat(x.shape[1] // scales.shape[1], 1)


@op(dtypes=OUTPUTS)
def block_scaled_mm(x: Array, mat2: Array, scale_a: Array, scale_b: Array, *, out_dtype: Any) -> Array:
    """Each float8 operand is cut into as many equal blocks as it has scales, which multiply them."""
    return mm(_dequantized(x, scale_a), _dequantized(mat2, scale_b))
