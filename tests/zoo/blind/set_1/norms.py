import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import BF16, F16, F32, faulty, leaf, sound, tiles, up


def add_rms(fault=None, dtype=BF16, n=6, d=32):
    class AddRMS(Function):
        @staticmethod
        def forward(ctx, x, residual, w, eps):
            h = up(x) + up(residual)
            square = up(h.to(x.dtype).square()) if fault == "square" else h.square()
            r = (square.mean(-1, keepdim=True) + eps).rsqrt()
            ctx.save_for_backward(h * r, r, w)
            return (h * r * (1 + up(w))).to(x.dtype), h.to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g, g_stream):
            unit, r, w = ctx.saved_tensors
            gw = up(g) * (1 + up(w))
            dh = r * (gw - unit * (gw * unit).mean(-1, keepdim=True))
            full = dh + g_stream
            dw = (up(g) * unit).reshape(-1, w.shape[0]).sum(0)
            return dh if fault == "stream" else full, full.clone(), dw, None

    def fn(x, residual, w, eps=1e-6):
        return AddRMS.apply(x, residual, w, eps)

    def reference(x, residual, w, eps=1e-6):
        h = up(x) + up(residual)
        return (h * (h.pow(2).mean(-1, keepdim=True) + eps).rsqrt() * (1 + up(w))).to(x.dtype), h.to(x.dtype)

    args = leaf(2, n, d, dtype=dtype), leaf(2, n, d, dtype=dtype), leaf(d, dtype=dtype, std=0.1)
    return fn, reference, args, {}


def layer_norm(fault=None, dtype=F32, n=16, d=40):
    class LayerNorm(Function):
        @staticmethod
        def forward(ctx, x, w, b, eps):
            xf = up(x)
            centred = xf - xf[..., :1]
            centred = centred - centred.mean(-1, keepdim=True)
            var = centred.square().mean(-1, keepdim=True)
            if fault == "moments":
                var = (xf.square().mean(-1, keepdim=True) - xf.mean(-1, keepdim=True) ** 2).clamp_min(0)
            r = (var + eps).rsqrt()
            ctx.save_for_backward(centred * r, r, w)
            return (centred * r * up(w) + up(b)).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            unit, r, w = ctx.saved_tensors
            gw = up(g) * up(w)
            dx = r * (gw - gw.mean(-1, keepdim=True) - unit * (gw * unit).mean(-1, keepdim=True))
            g, unit = up(g).reshape(-1, w.shape[0]), unit.reshape(-1, w.shape[0])
            partial = g.new_zeros(2, 64, w.shape[0])
            for t in tiles(g.shape[0], 64):
                if fault == "slots":
                    partial[:, : t.stop - t.start] = torch.stack([g[t] * unit[t], g[t]])
                else:
                    partial[:, : t.stop - t.start] += torch.stack([g[t] * unit[t], g[t]])
            return dx, partial[0].sum(0), partial[1].sum(0), None

    def fn(x, w, b, eps=1e-5):
        return LayerNorm.apply(x, w, b, eps)

    def reference(x, w, b, eps=1e-5):
        return F.layer_norm(up(x), w.shape, up(w), up(b), eps).to(x.dtype)

    args = leaf(n, d, dtype=dtype), leaf(d, dtype=dtype, std=0.2, mean=1.0), leaf(d, dtype=dtype, std=0.2)
    return fn, reference, args, {}


def batch_norm(fault=None, n=10, d=5):
    class Fused(nn.BatchNorm1d):
        def forward(self, x):
            if x.dim() != 3:
                raise ValueError("expected (batch, channels, length)")
            if self.training:
                count = x.numel() // x.shape[1]
                if count < 2:
                    raise ValueError("training needs more than one value per channel")
                var, mean = torch.var_mean(x, (0, 2), correction=0)
                with torch.no_grad():
                    self.running_mean.lerp_(mean, self.momentum)
                    unbiased = var if fault == "biased" else var * count / (count - 1)
                    self.running_var.lerp_(unbiased, self.momentum)
                    self.num_batches_tracked += 1
            else:
                var, mean = self.running_var, self.running_mean
            scale = self.weight * (var + self.eps).rsqrt()
            return torch.addcmul(self.bias[:, None], x - mean[:, None], scale[:, None])

    return Fused(d), nn.BatchNorm1d(d), (leaf(3, d, n),), {}


def group_norm(fault=None, dtype=F16, n=5, d=6):
    def fn(x, w, b, groups=2, eps=1e-5):
        rows = up(x).reshape(x.shape[0], groups, -1)
        var, mean = torch.var_mean(rows, -1, correction=0, keepdim=True)
        r = 1 / (var.sqrt() + eps) if fault == "eps" else (var + eps).rsqrt()
        unit = ((rows - mean) * r).reshape(x.shape)
        return F.silu(unit * up(w)[:, None, None] + up(b)[:, None, None]).to(x.dtype)

    def reference(x, w, b, groups=2, eps=1e-5):
        return F.silu(F.group_norm(up(x).contiguous(), groups, up(w), up(b), eps)).to(x.dtype)

    args = leaf(2, 8, n, d, dtype=dtype), leaf(8, dtype=dtype, mean=1.0, std=0.2), leaf(8, dtype=dtype)
    return fn, reference, args, {"groups": 2}


def ada_norm(fault=None, dtype=F32, n=9, d=16):
    class Modulate(Function):
        @staticmethod
        def forward(ctx, unit, scale, shift):
            ctx.save_for_backward(unit, scale)
            return torch.addcmul(shift[:, None], unit, 1 + scale[:, None])

        @staticmethod
        def backward(ctx, g):
            unit, scale = ctx.saved_tensors
            gain = scale if fault == "one" else 1 + scale
            return g * gain[:, None], (g * unit).sum(1), g.sum(1)

    def fn(x, condition):
        scale, shift = up(condition).chunk(2, -1)
        return Modulate.apply(F.layer_norm(up(x), x.shape[-1:], eps=1e-6), scale, shift).to(x.dtype)

    def reference(x, condition):
        scale, shift = up(condition)[:, None].chunk(2, -1)
        return (F.layer_norm(up(x), x.shape[-1:], eps=1e-6) * (1 + scale) + shift).to(x.dtype)

    return fn, reference, (leaf(2, n, d, dtype=dtype), leaf(2, 2 * d, dtype=dtype, std=0.3)), {}


ENTRIES = [
    sound("add_rms", add_rms, "Two outputs, both of whose gradients reach both inputs."),
    sound("add_rms_f16", add_rms, "Squares in float32, so large activations do not overflow.", dtype=F16),
    sound("layer_norm_shifted", layer_norm, "Shifted variance and slotted partial weight gradients."),
    sound("layer_norm_bf16", layer_norm, "Half storage with more rows than slots.", dtype=BF16, n=70),
    sound("batch_norm_folded", batch_norm, "Updates its running statistics by hand, in both modes."),
    sound("group_norm_silu", group_norm, "Reshapes any layout into rows and fuses the activation."),
    sound("ada_ln", ada_norm, "Backward reduces the broadcast modulation over tokens."),
    faulty("rms_half", add_rms, "square", "Squares overflow float16 for activations above 256.", dtype=F16),
    faulty("prenorm_rms", add_rms, "stream", "The residual output's gradient never reaches x."),
    faulty("layer_norm_1pass", layer_norm, "moments", "E[x^2] - E[x]^2 cancels when the mean is large."),
    faulty("layer_norm_slots", layer_norm, "slots", "Partial weight sums are overwritten past 64 rows."),
    faulty("batch_norm_fused", batch_norm, "biased", "The running variance is updated with the biased one."),
    faulty("vae_group_norm", group_norm, "eps", "Epsilon is outside the root, wrong at small variance."),
    faulty("dit_modulate", ada_norm, "one", "Backward multiplies by scale, not 1 + scale.", dtype=BF16),
]
