import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import BF16, F16, F32, faulty, leaf, randn, sound, tiles, up


def int4_linear(fault=None, dtype=F16, n=6, d=32):
    class Int4(Function):
        @staticmethod
        def forward(ctx, x, packed, scales):
            raw = packed.view(torch.int8)
            # Arithmetic shifts sign-extend each nibble.
            low = (raw & 15) if fault == "sign" else (raw << 4) >> 4
            q = torch.stack([low, raw >> 4], -1).flatten(1).to(up(x).dtype)
            q = q.unflatten(1, (scales.shape[1], -1))
            ctx.save_for_backward(x, q, scales)
            partial = torch.einsum("ngk,ogk->nog", up(x).unflatten(1, q.shape[1:]), q)
            return (partial * up(scales)).sum(-1).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            x, q, scales = ctx.saved_tensors
            ds = ((up(g).T @ up(x)).reshape(q.shape) * q).sum(-1)
            return up(g) @ (q * up(scales)[..., None]).flatten(1), None, ds

    def fn(x, packed, scales):
        return Int4.apply(x, packed, scales)

    def reference(x, packed, scales):
        q = torch.stack([packed.long() % 16, packed.long() // 16], -1).flatten(1)
        w = torch.where(q > 7, q - 16, q) * up(scales).repeat_interleave(q.shape[1] // scales.shape[1], 1)
        return (up(x) @ w.T).to(x.dtype)

    packed, scales = torch.randint(256, (10, d // 2), dtype=torch.uint8), torch.rand(10, 2) * 0.05 + 0.01
    return fn, reference, (leaf(n, d, dtype=dtype), packed, scales.to(dtype)), {}


def lsq(fault=None, n=8, d=20):
    class LSQ(Function):
        @staticmethod
        def forward(ctx, x, step, top):
            z = x / step
            ctx.save_for_backward(z)
            ctx.top = top
            return z.clamp(-top - 1, top).round() * step

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            (z,) = ctx.saved_tensors
            low = -ctx.top if fault == "range" else -ctx.top - 1
            inside = (z >= low) & (z <= ctx.top)
            q = z.clamp(-ctx.top - 1, ctx.top).round()
            return g * inside, (g * torch.where(inside, q - z, q)).sum(-1, keepdim=True), None

    def fn(x, step, bits=4):
        return LSQ.apply(x, step, 2 ** (bits - 1) - 1)

    def reference(x, step, bits=4):
        z = (x / step).clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        return (z + (z.round() - z).detach()) * step

    return fn, reference, (leaf(n, d), (torch.rand(n, 1) * 0.1 + 0.15).requires_grad_()), {"bits": 4}


def per_token(fault=None, dtype=F32, n=7, d=40):
    def fn(x):
        peaks = [
            up(x[:, t]).amax(1) if fault == "abs" else up(x[:, t]).abs().amax(1)
            for t in tiles(x.shape[1], 16)
        ]
        peak = torch.stack(peaks).amax(0)[:, None]
        scale = (peak if fault == "zero" else peak.clamp_min(1e-8)) / 127
        return ((up(x) / scale).round_().clamp_(-127, 127) * scale).to(x.dtype)

    def reference(x):
        scale = up(x).abs().amax(1, keepdim=True).clamp_min(1e-8) / 127
        return ((up(x) / scale).round().clamp(-127, 127) * scale).to(x.dtype)

    return fn, reference, (randn(n, d, dtype=dtype),), {}


def fp8(fault=None, dtype=BF16, n=8, d=24):
    def fn(x, scale=16.0):
        z = (up(x) * scale).clamp(-448, 448)
        exponent = torch.frexp(z).exponent
        if fault != "subnormal":
            exponent = exponent.clamp_min(-5)
        grid = torch.exp2((exponent - 4).to(z.dtype))
        return ((z / grid).round() * grid / scale).to(x.dtype)

    def reference(x, scale=16.0):
        z = (up(x) * scale).clamp(-448, 448)
        return (z.to(torch.float8_e4m3fn).to(z.dtype) / scale).to(x.dtype)

    return fn, reference, (randn(n, d, dtype=dtype),), {"scale": 16.0}


def w8a8(fault=None, n=6, d=32):
    def fn(a, w, a_scale, w_scale, zero_point=3):
        acc = sum(a[:, t].int() @ w[:, t].int().T for t in tiles(a.shape[1], 16))
        column = w.sum(1, dtype=torch.int8 if fault == "wrap" else torch.int32).int()
        return (acc - zero_point * column).to(a_scale.dtype) * a_scale[:, None] * w_scale

    def reference(a, w, a_scale, w_scale, zero_point=3):
        x = (a.to(a_scale.dtype) - zero_point) * a_scale[:, None]
        return x @ (w.to(w_scale.dtype) * w_scale[:, None]).T

    a, w = (torch.randint(-128, 128, (rows, d), dtype=torch.int8) for rows in (n, 9))
    return fn, reference, (a, w, torch.rand(n) * 0.02 + 0.01, torch.rand(9) * 0.02 + 0.01), {"zero_point": 3}


def block_dequant(fault=None, dtype=BF16, n=32, d=48):
    def fn(q, scales):
        rows, cols = q.shape
        if scales.shape != (-(-rows // 16), -(-cols // 16)):
            raise ValueError("expected one scale per 16 x 16 block")
        stride = cols // 16 if fault == "stride" else scales.shape[1]
        index = (torch.arange(rows) // 16 * stride)[:, None] + torch.arange(cols) // 16
        return (q * up(scales).reshape(-1)[index]).to(scales.dtype)

    def reference(q, scales):
        full = up(scales).repeat_interleave(16, 0).repeat_interleave(16, 1)
        return (q * full[: q.shape[0], : q.shape[1]]).to(scales.dtype)

    scales = (torch.rand(-(-n // 16), -(-d // 16)) * 0.02 + 0.001).to(dtype)
    return fn, reference, (torch.randint(-127, 128, (n, d), dtype=torch.int8), scales), {}


def codebook(fault=None, n=20, d=6):
    class Lookup(Function):
        @staticmethod
        def forward(ctx, book, codes):
            ctx.save_for_backward(codes)
            ctx.shape = book.shape
            return book.index_select(0, codes.reshape(-1)).reshape(*codes.shape, book.shape[1]).sum(1)

        @staticmethod
        def backward(ctx, g):
            (codes,) = ctx.saved_tensors
            out = g.new_zeros(ctx.shape)
            for stage in codes.T:
                out = (
                    out.index_put((stage,), out[stage] + g)
                    if fault == "repeat"
                    else out.index_add(0, stage, g)
                )
            return out, None

    def fn(book, codes):
        return Lookup.apply(book, codes)

    def reference(book, codes):
        return book[codes].sum(1)

    return fn, reference, (leaf(16, d), torch.randint(16, (n, 2))), {}


ENTRIES = [
    sound("w4a16", int4_linear, "Unpacks by shifts and scales after each group's product."),
    sound("lsq", lsq, "The straight-through gradient is deliberately not the true derivative."),
    sound("int8_per_token", per_token, "Discontinuous output with a tiled maximum and a floor on the scale."),
    sound("fp8_emulated", fp8, "Emulates e4m3 rounding, subnormals included, by frexp."),
    sound("w8a8", w8a8, "Exact integer product with the zero point corrected afterwards."),
    sound("block_dequant", block_dequant, "Flat scale indexing with ragged edge blocks.", d=40),
    sound("rvq_decode", codebook, "Backward accumulates over repeated codes."),
    faulty("int4_gemm", int4_linear, "sign", "The low nibble is not sign-extended."),
    faulty("lsq_fused", lsq, "range", "The backward mask is symmetric though the integer range is not."),
    faulty("act_quant", per_token, "zero", "An all-zero padding row divides by a zero scale."),
    faulty("kv_quant", per_token, "abs", "The scale comes from the maximum, not the magnitude.", dtype=F16),
    faulty("fp8_cast", fp8, "subnormal", "Values in the subnormal range keep too many bits.", n=4),
    faulty("w8a8_azp", w8a8, "wrap", "The zero-point correction's column sums wrap in int8."),
    faulty("weight_dequant", block_dequant, "stride", "The scale stride is floored for ragged widths."),
    faulty("vq_lookup", codebook, "repeat", "Backward loses the gradients of repeated codes."),
]
