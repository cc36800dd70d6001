"""Norms, activations, embeddings and quantisation."""

import torch
import torch.nn.functional as F

from .common import fused, handles_dtypes, leaf, pair, positions, row_mean


@pair("Variance as E[x^2] - E[x]^2 cancels for rows with a large mean.", "Uses shifted moments.")
def layer_norm(bug, n=8, d=16):
    def ref(x, weight, eps=1e-5):
        return F.layer_norm(x, x.shape[-1:], weight, None, eps)

    def fn(x, weight, eps=1e-5):
        x = x if bug else x - row_mean(x).detach()
        return (x - row_mean(x)) * (row_mean(x * x) - row_mean(x) ** 2 + eps).rsqrt() * weight

    return fn, ref, (leaf(n, d), leaf(d)), {}


@pair(
    "The backward recovers the normalised input as out / weight, which fails for zero weights.",
    "Hand-written backward that recomputes the inverse RMS.",
)
def rms_norm(bug, n=8, d=16):
    def ref(x, weight, eps=1e-6):
        return x * (row_mean(x * x) + eps).rsqrt() * weight

    def fn(x, weight, eps=1e-6):
        def backward(g, out, x, w):
            r = (row_mean(x * x) + eps).rsqrt()
            unit = out / w if bug else x * r
            return r * (g * w - unit * row_mean(g * w * unit)), (g * unit).sum_to_size(w.shape)

        return fused(lambda x, w: ref(x, w, eps), backward, x, weight)

    return fn, ref, (leaf(n, d), leaf(d)), {}


@pair("Groups are read in storage order, which is wrong for channels-last input.", "Reshapes into groups.")
def group_norm(bug, n=5, d=6):
    def ref(x, groups=2, eps=1e-5):
        return F.group_norm(x.contiguous(), groups, eps=eps)

    def fn(x, groups=2, eps=1e-5):
        flat = x.clone().as_strided((x.numel(),), (1,)) if bug else x.flatten()
        rows = flat.reshape(len(x) * groups, -1)
        rows = rows - row_mean(rows)
        return (rows * (row_mean(rows * rows) + eps).rsqrt()).reshape(x.shape)

    return fn, ref, (leaf(2, 4, n, d),), {}


@pair(
    "The running variance gets the biased estimate in training mode.",
    "Updates its running statistics in place, as the reference does.",
)
def batch_norm(bug, n=16, d=4):
    @handles_dtypes
    def ref(x, mean, var, training=False, momentum=0.1):
        return F.batch_norm(x, mean, var, training=training, momentum=momentum)

    @handles_dtypes
    def fn(x, mean, var, training=False, momentum=0.1):
        if x.dim() != 2 or (training and len(x) < 2):
            raise ValueError("needs a matrix, with two or more rows in training")
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        v, m = torch.var_mean(wide, 0, correction=0) if training else (var.to(wide), mean.to(wide))
        if training:
            mean.lerp_(m.detach().to(mean), momentum)
            var.lerp_((v.detach() * (1 if bug else len(x) / (len(x) - 1))).to(var), momentum)
        return ((wide - m) * (v + 1e-5).rsqrt()).to(x.dtype)

    return fn, ref, (leaf(n, d), torch.randn(d), torch.rand(d) + 0.5), {}


@pair("The backward overwrites its saved input, so a second backward is wrong.", "Fused SwiGLU backward.")
def swiglu(bug, n=8, d=16):
    def ref(gate, up, beta=1.0):
        return gate * (beta * gate).sigmoid() * up

    def fn(gate, up, beta=1.0):
        def backward(g, _, a, b):
            s = (beta * a).sigmoid()
            da, db = g * b * s * (1 + beta * a * (1 - s)), g * a * s
            return (b.data.copy_(da).clone() if bug else da), db

        return fused(lambda a, b: ref(a, b, beta), backward, gate, up.clone())

    return fn, ref, (leaf(n, d), leaf(n, d)), {}


@pair("The linear branch tests x instead of beta * x.", "Stable log-add-exp without a linear branch.")
def softplus(bug, n=8, d=16):
    def ref(x, beta=1.0):
        return F.softplus(x, beta, threshold=40)

    def fn(x, beta=1.0):
        def forward(x):
            y = torch.logaddexp(beta * x, torch.zeros_like(x)) / beta
            return torch.where(x > 20, x, y) if bug else y

        return fused(forward, lambda g, _, x: g * (beta * x).sigmoid(), x)

    return fn, ref, (leaf(n, d),), {}


@pair(
    "The backward takes the sign from the output, which is wrong for negative slopes.",
    "Chooses the other valid subgradient at zero.",
)
def prelu(bug, n=8, d=16):
    def ref(x, slope, gain=1.0):
        return torch.where(x > 0, x, x * slope) * gain

    def fn(x, slope, gain=1.0):
        def backward(g, out, x, a):
            positive = (out if bug else x) >= 0
            return torch.where(positive, g, g * a), torch.where(positive, 0, g * x).sum_to_size(a.shape)

        return fused(ref, backward, x, slope) * gain

    return fn, ref, (leaf(n, d), torch.full((d,), 0.25, requires_grad=True)), {}


@pair(
    "The saved slope is detached, so gradient penalties lose the second derivative.",
    "Writes tanh-GELU as a sigmoid, with a differentiable hand-written backward.",
)
def bias_gelu(bug, n=8, d=16):
    def ref(x, bias=None):
        return F.gelu(x if bias is None else x + bias, approximate="tanh")

    def fn(x, bias=None):
        def gate(x):
            return (1.5957691216057308 * (x + 0.044715 * x**3)).sigmoid()

        def backward(g, _, x):
            x = x.detach() if bug else x
            return g * gate(x) * (1 + x * (1 - gate(x)) * 1.5957691216057308 * (1 + 0.134145 * x * x))

        return fused(lambda x: x * gate(x), backward, x if bias is None else x + bias)

    return fn, ref, (leaf(n, d),), {"bias": leaf(d)}


@pair(
    "A negative padding_idx is not normalised, so the padding row gets a gradient.",
    "Accumulates gradient rows by index_add and zeroes the padding row.",
)
def embedding(bug, n=10, d=8):
    def ref(ids, table, padding_idx=None):
        return F.embedding(ids, table, padding_idx)

    def fn(ids, table, padding_idx=None):
        def backward(g, _, ids, table):
            dw = torch.zeros_like(table).index_add(0, ids.flatten(), g.reshape(-1, g.shape[-1]))
            if padding_idx is not None:
                row = padding_idx if bug else padding_idx % len(table)
                dw = dw.masked_fill((positions(table, 0) == row)[:, None], 0)
            return None, dw

        return fused(F.embedding, backward, ids, table)

    return fn, ref, (torch.randint(6, (2, n)), leaf(6, d)), {"padding_idx": 0}


@pair("Rounds halves up instead of to even.", "Straight-through gradient by a custom backward.")
def fake_quantise(bug, n=8, d=16):
    def ref(x, scale=0.125, bits=8):
        q, top = (x / scale).detach().round(), 2 ** (bits - 1)
        return q.clamp(-top, top - 1) * scale + (x - x.detach()) * ((q >= -top) & (q < top))

    def fn(x, scale=0.125, bits=8):
        top = 2 ** (bits - 1)
        q = (x.detach() / scale + 0.5).floor() if bug else (x.detach() / scale).round()
        kept = q.clamp(-top, top - 1)
        return fused(lambda x: kept * scale, lambda g, *_: g * (kept == q), x)

    return fn, ref, (leaf(n, d),), {}


@pair(
    "Subtracts the zero point in int8, which wraps for extreme codes.",
    "Folds the scale into the output of the matrix product.",
)
def int8_linear(bug, n=8, d=16):
    def ref(x, codes, scale, zero_point=0):
        return x @ ((codes.to(x) - zero_point) * scale[:, None]).T

    def fn(x, codes, scale, zero_point=0):
        return x @ ((codes if bug else codes.int()) - zero_point).to(x).T * scale

    return fn, ref, (leaf(n, d), torch.randint(-128, 128, (12, d)).to(torch.int8), torch.rand(12) / 64), {}
