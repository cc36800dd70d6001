"""Tiled matrix products and their fused epilogues."""

import math

import torch
import torch.nn.functional as F

from .common import BF16, F16, F32, kernel, randn, require, rows, tiles, wide, widen
from .entry import faulty, sound

TILE, GROUP, SPLITS = 64, 4, 4


def _grouped(a, b, fault=None):
    """Visit output tiles in groups of rows, as Triton's tutorial does for cache reuse."""
    out = wide(a.new_zeros(len(a), b.shape[1]))
    down, across = tiles(len(a), TILE), tiles(b.shape[1], TILE)
    for program in range(len(down) * len(across)):
        group, within = divmod(program, GROUP * len(across))
        height = min(len(down) - (0 if fault == "last group" else group * GROUP), GROUP)
        row, column = group * GROUP + within % height, within // height
        if row < len(down):
            i, j = down[row], across[column]
            out[i, j] = sum(wide(a[i, k]) @ wide(b[k, j]) for k in tiles(len(b), 256))
    return out


def _split_k(a, b, fault=None):
    depth = len(b)
    if fault == "remainder" and depth > TILE:
        parts = tiles(depth // SPLITS * SPLITS, depth // SPLITS)
    else:
        parts = tiles(depth, max(1, -(-depth // SPLITS)))
    out = wide(a.new_zeros(len(a), b.shape[1]))
    for k in parts:
        out += wide(a[:, k]) @ wide(b[k])
    return out


def _streamed(a, b, fault=None):
    out = a.new_zeros(len(a), b.shape[1])
    if fault != "half accumulator":
        out = wide(out)
    for k in tiles(len(b), 32):
        out += wide(a[:, k]) @ wide(b[k])
    return out


@kernel
class Matmul(torch.autograd.Function):
    def forward(ctx, a, b, product, fault):
        require(a.ndim == b.ndim == 2 and a.shape[1] == len(b), "expected (m, k) and (k, n)")
        ctx.save_for_backward(a, b)
        ctx.product, ctx.fault = product, fault
        return product(a, b, fault).to(a.dtype)

    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return ctx.product(grad, b.T, ctx.fault), ctx.product(a.T, grad, ctx.fault)


def matmul(product):
    return lambda fault: lambda a, b: Matmul.apply(a, b, product, fault)


def matmul_reference(a, b):
    return a @ b


def matmul_example(dtype=F32, n=48, depth=128, dim=32):
    return (randn(n, depth, dtype=dtype), randn(depth, dim, dtype=dtype, scale=depth**-0.5)), {}


@kernel
class LinearGelu(torch.autograd.Function):
    def forward(ctx, x, weight, bias, fault):
        require(weight.ndim == 2 and weight.shape == bias.shape + x.shape[-1:], "shapes do not match")
        ctx.save_for_backward(x, weight, bias)
        ctx.fault = fault
        z = (_split_k(rows(x), weight.T) + wide(bias)).view(*x.shape[:-1], len(bias))
        return (0.5 * z * torch.erfc(-z / math.sqrt(2))).to(x.dtype)

    def backward(ctx, grad):
        x, weight, bias = ctx.saved_tensors
        z = _split_k(rows(x), weight.T)
        if ctx.fault != "recomputed bias":
            z = z + wide(bias)
        slope = 0.5 * torch.erfc(-z / math.sqrt(2)) + z * (-0.5 * z * z).exp() / math.sqrt(2 * math.pi)
        dz = wide(rows(grad)) * slope
        return _split_k(dz, weight).view(x.shape), _split_k(dz.T, rows(x)), dz.sum(0)


def gelu(fault):
    return lambda x, weight, bias: LinearGelu.apply(x, weight, bias, fault)


def gelu_reference(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


def gelu_example(dtype, n=10, dim=48):
    weight, bias = randn(24, dim, dtype=dtype, scale=dim**-0.5), randn(24, dtype=dtype, scale=0.1)
    return (randn(2, n, dim, dtype=dtype), weight, bias), {}


@kernel
class Lora(torch.autograd.Function):
    def forward(ctx, x, weight, down, up, scale, fault):
        require(x.ndim == weight.ndim == down.ndim == up.ndim == 2, "expected matrices")
        require(weight.shape == (len(up), down.shape[1]), "the adapter must match the weight")
        ctx.save_for_backward(x, weight, down, up)
        ctx.scale, ctx.fault = scale, fault
        return (wide(x) @ (wide(weight) + scale * wide(up) @ wide(down)).T).to(x.dtype)

    def backward(ctx, grad):
        x, weight, down, up, grad = widen(*ctx.saved_tensors, grad)
        low = grad @ up
        dx = grad @ weight + (1 if ctx.fault == "scale" else ctx.scale) * low @ down
        return dx, grad.T @ x, ctx.scale * low.T @ x, ctx.scale * grad.T @ (x @ down.T)


def lora(fault):
    return lambda x, weight, down, up, scale=1.0: Lora.apply(x, weight, down, up, scale, fault)


def lora_reference(x, weight, down, up, scale=1.0):
    return x @ weight.T + scale * (x @ down.T) @ up.T


def lora_example(dtype, n=16, dim=32):
    weight = randn(24, dim, dtype=dtype, scale=0.2).detach()
    down, up = randn(4, dim, dtype=dtype, scale=0.2), randn(24, 4, dtype=dtype, scale=0.1)
    return (randn(n, dim, dtype=dtype), weight, down, up), {"scale": 2.0}


@kernel
class PackedMatmul(torch.autograd.Function):
    def forward(ctx, x, weight, packed):
        require(x.ndim == 2 and x.shape[1] == len(packed), "shapes do not match")
        ctx.save_for_backward(x, packed)
        return _streamed(x, packed).to(x.dtype)

    def backward(ctx, grad):
        x, packed = ctx.saved_tensors
        return _streamed(grad, packed.T), _streamed(grad.T, x)


class PlainLinear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(24, 48) / 7)

    def forward(self, x):
        return x @ self.weight.T


class PackedLinear(PlainLinear):
    """Keep a transposed copy of the weight, keyed on the weight's address."""

    key = packed = None

    def forward(self, x):
        key = self.weight.data_ptr(), self.weight.dtype
        if key != self.key:
            self.key, self.packed = key, self.weight.detach().T.contiguous()
        return PackedMatmul.apply(x, self.weight, self.packed)


def linear_example(n=12):
    return (randn(n, 48),), {}


ENTRIES = [
    faulty(
        "linear_gelu_recomputed_bias",
        "Backward recomputes the pre-activation without the bias.",
        gelu,
        "recomputed bias",
        gelu_reference,
        gelu_example,
        dtype=F16,
    ),
    faulty(
        "lora_scale",
        "The adapter's share of the input gradient is not scaled.",
        lora,
        "scale",
        lora_reference,
        lora_example,
        dtype=BF16,
    ),
    faulty(
        "matmul_split_remainder",
        "Above a depth of 64, the remainder after four equal splits is dropped.",
        matmul(_split_k),
        "remainder",
        matmul_reference,
        matmul_example,
    ),
    faulty(
        "matmul_half_accumulator",
        "The accumulator is rounded to bfloat16 after each tile, which drifts in deep products.",
        matmul(_streamed),
        "half accumulator",
        matmul_reference,
        matmul_example,
        dtype=BF16,
        n=32,
        depth=64,
    ),
    faulty(
        "matmul_last_group",
        "A short last group of row tiles is decoded as a full one, so some tiles are never written.",
        matmul(_grouped),
        "last group",
        matmul_reference,
        matmul_example,
        dtype=F16,
        n=96,
        dim=80,
    ),
    faulty(
        "linear_stale_packing",
        "The packed weight is not refreshed after an in-place update such as an optimizer step.",
        lambda _: PackedLinear(),
        None,
        PlainLinear,
        linear_example,
    ),
    sound(
        "matmul_grouped",
        "Grouped ordering visits every tile once, short last group included.",
        matmul(_grouped),
        matmul_reference,
        matmul_example,
        dtype=F16,
        n=70,
    ),
    sound(
        "matmul_split",
        "Four splits cover the whole depth.",
        matmul(_split_k),
        matmul_reference,
        matmul_example,
        depth=130,
    ),
    sound(
        "matmul_streamed",
        "Tiles of bfloat16 are accumulated in float32.",
        matmul(_streamed),
        matmul_reference,
        matmul_example,
        dtype=BF16,
    ),
    sound(
        "linear_gelu",
        "The pre-activation is recomputed in float32 with its bias.",
        gelu,
        gelu_reference,
        gelu_example,
        dtype=BF16,
    ),
    sound(
        "lora_merged",
        "Forward merges the adapter into the weight and backward keeps it factored.",
        lora,
        lora_reference,
        lora_example,
        dtype=F32,
    ),
]
