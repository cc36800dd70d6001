import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import BF16, F16, F32, faulty, leaf, randn, sound, tiles, up


def bilinear(fault=None, n=7, d=9):
    def fn(image, grid):
        batch, channels, h, w = image.shape
        x, y = ((grid[..., 0] + 1) * w - 1) / 2, ((grid[..., 1] + 1) * h - 1) / 2
        x0, y0 = (x.long(), y.long()) if fault == "trunc" else (x.floor().long(), y.floor().long())
        fx, fy, out = x - x0, y - y0, 0
        for row, wy in ((y0, 1 - fy), (y0 + 1, fy)):
            for col, wx in ((x0, 1 - fx), (x0 + 1, fx)):
                inside = (row >= 0) & (row < h) & (col >= 0) & (col < w)
                index = (row.clamp(0, h - 1) * w + col.clamp(0, w - 1)).reshape(batch, 1, -1)
                texel = image.flatten(2).gather(2, index.expand(-1, channels, -1))
                out = out + texel.unflatten(2, x.shape[1:]) * (wx * wy * inside)[:, None]
        return out

    def reference(image, grid):
        return F.grid_sample(image, grid, align_corners=False)

    return fn, reference, (leaf(2, 3, n, d), (torch.rand(2, 4, 5, 2) * 1.4 - 0.7).requires_grad_()), {}


def composite(fault=None, dtype=F32, n=12, d=6):
    class Blend(Function):
        @staticmethod
        def forward(ctx, alpha, colour, background):
            a, c, bg = up(alpha), up(colour), up(background)
            through = F.pad(1 - a, (1, 0), value=1).cumprod(1)
            ctx.save_for_backward(a, c, bg, through)
            return (((a * through[:, :-1])[..., None] * c).sum(1) + through[:, -1:] * bg).to(colour.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            a, c, bg, through = ctx.saved_tensors
            g, da = up(g), torch.zeros_like(a)
            behind, t = torch.zeros_like(bg) if fault == "background" else bg, through[:, -1]
            for i in reversed(range(a.shape[1])):
                t = t / (1 - a[:, i]).clamp_min(1e-10) if fault == "divide" else through[:, i]
                da[:, i] = t * (g * (c[:, i] - behind)).sum(-1)
                behind = a[:, i, None] * c[:, i] + (1 - a[:, i, None]) * behind
            return da, (a * through[:, :-1])[..., None] * g[:, None], (through[:, -1:] * g).sum(0)

    def fn(alpha, colour, background):
        return Blend.apply(alpha, colour, background)

    def reference(alpha, colour, background):
        out = up(background)
        for i in reversed(range(alpha.shape[1])):
            a = up(alpha[:, i, None])
            out = a * up(colour[:, i]) + (1 - a) * out
        return out.to(colour.dtype)

    alpha, colour = ((torch.rand(s) * 0.9).to(dtype).requires_grad_() for s in ((d, n), (d, n, 3)))
    return fn, reference, (alpha, colour, torch.zeros(3, dtype=dtype)), {}


def covariance(fault=None, n=10, d=None):
    class Unit(Function):
        @staticmethod
        def forward(ctx, q):
            length = q.norm(dim=-1, keepdim=True)
            ctx.save_for_backward(q / length, length)
            return q / length

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            u, length = ctx.saved_tensors
            tangent = g - u * (g * u).sum(-1, keepdim=True)
            return tangent if fault == "length" else tangent / length

    def fn(quat, log_scale):
        q = Unit.apply(quat)
        axes = torch.diag_embed(log_scale.exp())
        w, v = q[:, None, :1], q[:, None, 1:].expand(-1, 3, -1)
        t = 2 * torch.linalg.cross(v, axes)
        axes = axes + w * t + torch.linalg.cross(v, t)
        return axes.mT @ axes

    def reference(quat, log_scale):
        w, x, y, z = (quat / quat.norm(dim=-1, keepdim=True)).unbind(-1)
        r0 = [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)]
        r1 = [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)]
        r2 = [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)]
        m = torch.stack(r0 + r1 + r2, -1).reshape(-1, 3, 3) * log_scale.exp()[:, None]
        return m @ m.mT

    return fn, reference, (F.normalize(randn(n, 4), dim=-1).requires_grad_(), leaf(n, 3, std=0.5)), {}


def srgb(fault=None, dtype=F32, n=6, d=8):
    class Encode(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            curve = 1.055 * (up(x).clamp_min(0.0031308).log2() / 2.4).exp2() - 0.055
            return torch.where(up(x) <= 0.0031308, 12.92 * up(x), curve).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            x = up(ctx.saved_tensors[0])
            dark, slope = x <= 0.0031308, 1.055 / 2.4 * x ** (1 / 2.4 - 1)
            return g * (dark * 12.92 + ~dark * slope if fault == "black" else torch.where(dark, 12.92, slope))

    def fn(x):
        return Encode.apply(x)

    def reference(x):
        curve = 1.055 * up(x).clamp_min(0.0031308) ** (1 / 2.4) - 0.055
        return torch.where(up(x) <= 0.0031308, 12.92 * up(x), curve).to(x.dtype)

    return fn, reference, (torch.rand(3, n, d).to(dtype).requires_grad_(),), {}


def blur(fault=None, dtype=F32, n=10, d=12):
    def passes(x, taps, mode):
        x = F.pad(x, (2, 2, 2, 2), mode=mode)
        return (x.unfold(3, 5, 1) @ taps).unfold(2, 5, 1) @ taps

    def gaussian(sigma, x):
        return (-((torch.arange(5, dtype=up(x).dtype) - 2) ** 2) / (2 * sigma**2)).softmax(0)

    class SelfAdjoint(Function):
        @staticmethod
        def forward(ctx, x, taps):
            ctx.taps = taps
            return passes(x, taps, "reflect")

        @staticmethod
        def backward(ctx, g):
            return passes(g, ctx.taps, "reflect"), None

    def fn(x, sigma=1.2):
        taps = gaussian(sigma, x)
        out = SelfAdjoint.apply(up(x), taps) if fault == "border" else passes(up(x), taps, "reflect")
        return out.to(x.dtype)

    def reference(x, sigma=1.2):
        taps = gaussian(sigma, x)
        kernel = torch.outer(taps, taps).expand(x.shape[1], 1, 5, 5)
        return F.conv2d(F.pad(up(x), (2, 2, 2, 2), mode="reflect"), kernel, groups=x.shape[1]).to(x.dtype)

    return fn, reference, (leaf(2, 3, n + 2, d, dtype=dtype),), {"sigma": 1.2}


def box_iou(fault=None, n=9, d=7):
    def fn(a, b):
        out = []
        for t in tiles(a.shape[0], 4):
            x0, y0, x1, y1 = a[t, :, None].unbind(1)
            w = torch.minimum(x1, b[:, 2]) - torch.maximum(x0, b[:, 0])
            h = torch.minimum(y1, b[:, 3]) - torch.maximum(y0, b[:, 1])
            both = (w * h).clamp_min(0) if fault == "diagonal" else w.clamp_min(0) * h.clamp_min(0)
            out.append(
                both / ((x1 - x0) * (y1 - y0) + (b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1]) - both + 1e-7)
            )
        return torch.cat(out)

    def reference(a, b):
        sides = torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])
        both = sides.clamp_min(0).prod(-1)
        return both / ((a[:, 2:] - a[:, :2]).prod(-1)[:, None] + (b[:, 2:] - b[:, :2]).prod(-1) - both + 1e-7)

    def boxes(count):
        corner = torch.rand(count, 2) * 60
        return torch.cat([corner, corner + 5 + torch.rand(count, 2) * 30], 1)

    return fn, reference, (boxes(n).requires_grad_(), boxes(d)), {}


ENTRIES = [
    sound("bilinear_gather", bilinear, "Four masked gathers reproduce zero-padded sampling."),
    sound("splat_blend", composite, "Front-to-back blending with a division-free backward."),
    sound("splat_blend_f16", composite, "Half colours with float32 transmittance.", dtype=F16, n=30),
    sound("splat_covariance", covariance, "Rotates the axes by cross products instead of a matrix."),
    sound("srgb_encode", srgb, "The branch not taken is NaN or infinite and is selected away.", dtype=F16),
    sound("separable_blur", blur, "Two one-dimensional passes with reflected borders.", dtype=BF16),
    sound("iou_tiled", box_iou, "Piecewise-smooth overlap computed in row tiles."),
    faulty("deform_sample", bilinear, "trunc", "Truncation replaces floor at the top and left borders."),
    faulty("raster_blend", composite, "background", "The opacity gradient assumes a black background."),
    faulty("volume_render", composite, "divide", "Transmittance recovered by division fails when opaque."),
    faulty("quat_covariance", covariance, "length", "The normalisation's backward assumes unit length."),
    faulty("tone_map", srgb, "black", "Masking by product gives NaN gradients at black pixels."),
    faulty("ssim_window", blur, "border", "Backward treats the reflect-padded blur as self-adjoint."),
    faulty("iou_fused", box_iou, "diagonal", "Two negative overlaps multiply to a positive area."),
]
