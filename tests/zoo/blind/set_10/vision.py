"""Vision: pooling, resampling, convolution, boxes and colour."""

import torch
import torch.nn.functional as F

from .core import custom, leaf, pair, require, wide


@pair(
    lambda x: F.avg_pool2d(x, 2, ceil_mode=True),
    lambda r, n: (r.normal(2, 3, n, n + 2),),
    "Ceil-mode average pooling from four strided slices.",
    "Windows that overhang an odd edge are still divided by four.",
)
def avg_pool(faulty):
    def windows(x):
        x = F.pad(x, (0, x.shape[-1] % 2, 0, x.shape[-2] % 2))
        return sum(x[..., i::2, j::2] for i in range(2) for j in range(2))

    def forward(x):
        count = 4 if faulty else windows(x.new_ones(x.shape[-2:]))
        return (windows(wide(x)) / count).to(x.dtype), count, *x.shape[-2:]

    def backward(g, count, h, w):
        return (g / count).repeat_interleave(2, -1).repeat_interleave(2, -2)[..., :h, :w]

    return custom(forward, backward)


def resize_ref(x, height, width):
    return F.interpolate(x, (height, width), mode="bilinear", align_corners=False)


@pair(
    resize_ref,
    lambda r, n: (r.normal(1, 2, n, n), 12, 12),
    "Bilinear resizing as two matrix products.",
    "Uses the vertical scale for both axes, which is wrong when the aspect ratio changes.",
)
def resize(faulty):
    def taps(x, source, target, scale):
        at = ((torch.arange(target, dtype=torch.float64) + 0.5) * scale - 0.5).clamp(0, source - 1)
        return (1 - (at[:, None] - torch.arange(source)).abs()).clamp_min(0).to(wide(x))

    def forward(x, height, width):
        h, w = x.shape[-2:]
        rows, cols = taps(x, h, height, h / height), taps(x, w, width, h / height if faulty else w / width)
        return (rows @ wide(x) @ cols.T).to(x.dtype), rows, cols

    return custom(forward, lambda g, rows, cols: rows.T @ wide(g) @ cols)


@pair(
    lambda x: F.adaptive_max_pool2d(x, 1),
    lambda r, n: (r.normal(2, 3, n, 5),),
    "Global max pooling that splits the gradient evenly among ties.",
    "Every tied maximum receives the whole gradient.",
)
def global_max_pool(faulty):
    def forward(x):
        out = x.amax((-2, -1), keepdim=True)
        return out, x == out

    def backward(g, mask):
        return g * mask if faulty else wide(g) * mask / mask.sum((-2, -1), keepdim=True)

    return custom(forward, backward)


def instance_norm_ref(x, eps=1e-5):
    var, mean = torch.var_mean(x, (-2, -1), correction=0, keepdim=True)
    return (x - mean) / (var + eps).sqrt()


@pair(
    instance_norm_ref,
    lambda r, n: (r.normal(2, 3, n, 6),),
    "Instance normalisation that centres on the first pixel before taking moments.",
    "One-pass variance cancels when the mean is large beside the spread.",
)
def instance_norm(faulty):
    def mean(x):
        return x.mean((-2, -1), keepdim=True)

    def forward(x, eps=1e-5):
        z = wide(x) if faulty else wide(x) - x[..., :1, :1]
        centred = z - mean(z)
        var = (mean(z * z) - mean(z) ** 2).clamp_min(0) if faulty else mean(centred**2)
        rstd = (var + eps).rsqrt()
        unit = centred * rstd
        return unit.to(x.dtype, copy=True), unit, rstd

    return custom(forward, lambda g, unit, rstd: rstd * (g - mean(wide(g)) - unit * mean(g * unit)))


def overlap_ref(a, b):
    """Intersection areas of matched boxes (x1, y1, x2, y2)."""
    return (torch.minimum(a[:, 2:], b[:, 2:]) - torch.maximum(a[:, :2], b[:, :2])).relu().prod(1)


def boxes(r, n):
    return leaf(torch.cat([r.uniform(0, 1, n, 2), r.uniform(1.2, 2, n, 2)], 1))


@pair(
    overlap_ref,
    lambda r, n: (boxes(r, n), boxes(r, n)),
    "Box intersection by selects, which gives tied edges to the first box.",
    "Clamps the area and not the sides, so diagonally separated boxes overlap.",
)
def box_intersection(faulty):
    def kernel(a, b):
        low = torch.where(a[:, :2] >= b[:, :2], a[:, :2], b[:, :2])
        w, h = (torch.where(a[:, 2:] <= b[:, 2:], a[:, 2:], b[:, 2:]) - low).unbind(1)
        return (w * h).relu() if faulty else w.relu() * h.relu()

    return kernel


def depthwise_ref(x, w, dilation=1):
    return F.conv2d(x, w[:, None], dilation=dilation, groups=len(w))


@pair(
    depthwise_ref,
    lambda r, n: (r.normal(2, 3, n + 4, 9), r.normal(3, 3, 2), 1),
    "Depthwise convolution through im2col and col2im.",
    "The weight gradient reads its patches without the dilation.",
)
def depthwise_conv(faulty):
    def patches(x, w, dilation, step):
        kh, kw = w.shape[1:]
        oh, ow = x.shape[2] - dilation * (kh - 1), x.shape[3] - dilation * (kw - 1)
        x = wide(x)[..., : oh + step * (kh - 1), : ow + step * (kw - 1)]
        return F.unfold(x, (kh, kw), dilation=step).reshape(len(x), len(w), kh * kw, oh, ow)

    def forward(x, w, dilation=1):
        require(x.ndim == 4 and x.shape[1] == len(w), "expected NCHW input and one filter per channel")
        out = (patches(x, w, dilation, dilation) * w.flatten(1)[..., None, None]).sum(2)
        return out.to(x.dtype), x, w, dilation

    def backward(g, x, w, dilation):
        g = wide(g)[:, :, None]
        cols = (g * w.flatten(1)[..., None, None]).flatten(3).flatten(1, 2)
        dw = (g * patches(x, w, dilation, 1 if faulty else dilation)).sum((0, 3, 4))
        return F.fold(cols, x.shape[2:], w.shape[1:], dilation=dilation), dw.reshape(w.shape)

    return custom(forward, backward)


def srgb_ref(x):
    return torch.where(x <= 0.0031308, 12.92 * x, 1.055 * x.clamp_min(0.003) ** (1 / 2.4) - 0.055)


@pair(
    srgb_ref,
    lambda r, n: (r.uniform(0.01, 1, 3, n, 4),),
    "Linear-to-sRGB conversion through exp and log.",
    "Blends the branches' slopes by multiplying with a mask, so a black pixel has a NaN gradient.",
)
def linear_to_srgb(faulty):
    def forward(x):
        curve = 1.055 * (wide(x).log() / 2.4).exp() - 0.055
        return torch.where(x <= 0.0031308, 12.92 * x, curve.to(x.dtype)), x

    def backward(g, x):
        dark, slope = x <= 0.0031308, 1.055 / 2.4 * wide(x) ** (1 / 2.4 - 1)
        return g * (dark * 12.92 + ~dark * slope if faulty else torch.where(dark, 12.92, slope))

    return custom(forward, backward)


@pair(
    lambda x, scale: x * scale[:, None, None],
    lambda r, n: (r.normal(2, 3, n, 4), r.normal(3)),
    "Per-channel scaling over a flat buffer.",
    "Reads any dense input in memory order, which is wrong for channels-last images.",
)
def channel_scale(faulty):
    def forward(x, scale):
        require(x.ndim == 4 and scale.shape == x.shape[1:2], "expected NCHW input and a scale per channel")
        dense = x.clone() if faulty else x.contiguous()
        flat = dense.as_strided((x.numel(),), (1,))
        channel = torch.arange(x.numel(), device=x.device) // max(x.shape[2] * x.shape[3], 1) % len(scale)
        return (flat * scale[channel]).view(x.shape).clone(), x, scale

    return custom(forward, lambda g, x, scale: (g * scale[:, None, None], (wide(g) * x).sum((0, 2, 3))))
