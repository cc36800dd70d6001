"""Activations and gated units."""

import math

import torch
import torch.nn.functional as F

from .common import faulty, kernel, leaf, packed, sound, up


def swiglu(bug, n=6, d=40, dtype=torch.float32):
    def forward(ctx, gate, value):
        ctx.save_for_backward(gate, value)
        return (up(gate) * up(gate).sigmoid() * value).to(gate.dtype)

    def backward(ctx, g):
        gate, value = ctx.saved_tensors
        a, s = up(gate), up(gate).sigmoid()
        d_gate, d_value = up(g) * value * s * (1 + a * (1 - s)), up(g) * a * s
        if bug and g.is_contiguous():
            # A raw pointer store does not bump the version counter.
            g.data.copy_(d_value)
        return d_gate, d_value

    def reference(gate, value):
        return F.silu(gate) * value

    return kernel("SwiGLU", forward, backward), reference, tuple(leaf(n, d, dtype=dtype) for _ in "ab"), {}


def bias_gelu(bug, n=7, d=24):
    c = math.sqrt(2 / math.pi)

    def forward(ctx, x, bias):
        ctx.save_for_backward(x, bias)
        z = up(x) + bias
        return (z * (2 * c * (z + 0.044715 * z**3)).sigmoid()).to(x.dtype)

    def backward(ctx, g):
        x, bias = ctx.saved_tensors
        z = up(x) + bias
        s = (2 * c * (z + 0.044715 * z**3)).sigmoid()
        dz = g * (s + z * s * (1 - s) * 2 * c * (1 + (1 if bug else 3) * 0.044715 * z * z))
        return dz, dz.sum_to_size(bias.shape)

    def reference(x, bias):
        return F.gelu(x + bias, approximate="tanh")

    return kernel("BiasGelu", forward, backward), reference, (leaf(2, n, d), leaf(d)), {}


def softplus(bug, n=5, d=30):
    def forward(ctx, x, beta):
        z = up(x) * beta
        ctx.save_for_backward(z)
        return torch.where(z > 20, z if bug else up(x), z.clamp_max(20).exp().log1p() / beta).to(x.dtype)

    def backward(ctx, g):
        (z,) = ctx.saved_tensors
        return g * torch.where(z > 20, 1, z.sigmoid()), None

    def reference(x, beta):
        return F.softplus(x, beta)

    return kernel("Softplus", forward, backward), reference, (leaf(n, d), 2.0), {}


def softmax(bug, n=9, d=33, dtype=torch.float32):
    def forward(ctx, x):
        e = torch.exp2((up(x) - up(x).amax(-1, keepdim=True)) * math.log2(math.e))
        p = e * e.sum(-1, keepdim=True).reciprocal()
        ctx.save_for_backward(p)
        return p.to(x.dtype, copy=True)

    def backward(ctx, g):
        (p,) = ctx.saved_tensors
        g = packed(g) if bug else g.contiguous()
        return p * (g - (g * p).sum(-1, keepdim=True))

    def reference(x):
        return x.softmax(-1)

    return kernel("Softmax", forward, backward), reference, (leaf(n, d, dtype=dtype),), {}


def squared_relu(bug, n=8, d=32):
    def forward(ctx, x):
        if bug:
            out = torch.zeros(x.numel(), dtype=x.dtype)
            covered = min(-(-x.numel() // 128), 32) * 128
            out[:covered] = x.flatten()[:covered].clamp_min(0).square()
        else:
            if x.shape[-1] % 8:
                raise ValueError("the last dimension must be a multiple of 8")
            out = x.flatten().clamp_min(0).square()
        ctx.save_for_backward(x)
        return out.view(x.shape).clone()

    def backward(ctx, g):
        return g * 2 * ctx.saved_tensors[0].clamp_min(0)

    def reference(x):
        return F.relu(x) ** 2

    return kernel("SquaredRelu", forward, backward), reference, (leaf(n, d),), {}


ENTRIES = [
    sound("swiglu_bf16", swiglu, "Recomputes the sigmoid in float32.", dtype=torch.bfloat16),
    faulty("swiglu_lean", swiglu, "scratch", "Overwrites grad_output, which a residual branch shares."),
    sound("bias_gelu", bias_gelu, "The tanh form, rewritten as a sigmoid."),
    faulty("bias_gelu_jit", bias_gelu, "cubic", "The cubic term's derivative lacks its factor of 3."),
    sound("softplus", softplus, "Switches to the identity at the reference's threshold."),
    faulty("softplus_beta", softplus, "linear", "Returns beta * x above the threshold."),
    sound("softmax_fp16", softmax, "Uses exp2 and a reciprocal, in float32.", dtype=torch.float16),
    faulty("softmax_rows", softmax, "strides", "Ignores the strides of grad_output."),
    sound("squared_relu", squared_relu, "Vectorised; raises unless the width is a multiple of 8."),
    faulty("squared_relu_grid", squared_relu, "grid", "A capped grid with no loop stops at 4096 elements."),
]
