"""Fused activations and rotary position embeddings."""

import torch
import torch.nn.functional as F

from .common import BF16, F16, F32, as_if_contiguous, kernel, randn, require, rows, tiles, wide, widen
from .entry import faulty, sound

BLOCK, MAX_PROGRAMS = 256, 256


def _launch(body, *tensors, stride_loop=True):
    """Map `body` over flat inputs, one sweep of the grid at a time."""
    flat = [wide(t).flatten() for t in tensors]
    out = torch.zeros_like(flat[0])
    for i in tiles(len(out), BLOCK * MAX_PROGRAMS)[: None if stride_loop else 1]:
        out[i] = body(*(t[i] for t in flat))
    return out.view(tensors[0].shape).clone()


@kernel
class SwiGlu(torch.autograd.Function):
    def forward(ctx, gate, up, fault):
        require(gate.shape == up.shape, "shapes do not match")
        ctx.save_for_backward(gate, up)
        ctx.fault = fault
        return _launch(lambda g, u: g * g.sigmoid() * u, gate, up).to(gate.dtype)

    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        if ctx.fault == "gradient strides":
            grad = as_if_contiguous(grad)
        loop = ctx.fault != "grid"
        dgate = _launch(
            lambda d, g, u: d * u * g.sigmoid() * (1 + g * (-g).sigmoid()), grad, gate, up, stride_loop=loop
        )
        return dgate, _launch(lambda d, g: d * g * g.sigmoid(), grad, gate, stride_loop=loop)


def swiglu(fault):
    return lambda gate, up: SwiGlu.apply(gate, up, fault)


def swiglu_reference(gate, up):
    return F.silu(gate) * up


def swiglu_example(dtype, n=8, dim=96):
    return (randn(n, dim, dtype=dtype), randn(n, dim, dtype=dtype)), {}


@kernel
class BiasGelu(torch.autograd.Function):
    """The tanh form of GELU, written as z * sigmoid(2 * inner)."""

    def forward(ctx, x, bias, workspace, fault):
        require(x.numel() and x.ndim and bias.shape == x.shape[-1:], "expected one bias a column")
        z = wide(x) + wide(bias)
        if fault == "workspace":
            ctx.z = workspace.setdefault((z.shape, z.dtype), torch.empty_like(z)).copy_(z)
        ctx.save_for_backward(x, bias)
        ctx.fault = fault
        return (z * _gelu_logit(z).sigmoid()).to(x.dtype)

    def backward(ctx, grad):
        x, bias, grad = widen(*ctx.saved_tensors, grad)
        z = (ctx.z if ctx.fault == "workspace" else x + bias).clamp(-30, 30)
        logit, cubic = _gelu_logit(z), GELU_CUBIC * (1 if ctx.fault == "cubic" else 3)
        dz = grad * logit.sigmoid() * (1 + z * (-logit).sigmoid() * GELU_SCALE * (1 + cubic * z * z))
        return dz, rows(dz).sum(0)


GELU_SCALE, GELU_CUBIC = (8 / torch.pi) ** 0.5, 0.044715


def _gelu_logit(z):
    return GELU_SCALE * (z + GELU_CUBIC * z**3)


def gelu(fault):
    workspace = {}
    return lambda x, bias: BiasGelu.apply(x, bias, workspace, fault)


def gelu_reference(x, bias):
    return F.gelu(x + bias, approximate="tanh")


def gelu_example(dtype=F32, n=8, dim=40):
    return (randn(n, dim, dtype=dtype), randn(dim, dtype=dtype)), {}


@kernel
class Mish(torch.autograd.Function):
    """tanh(softplus(x)) is n / (n + 2), where n = e^x (e^x + 2)."""

    def forward(ctx, x, fault):
        ctx.save_for_backward(x)
        ctx.fault = fault
        e = wide(x).clamp(max=20).exp()
        n = e * (e + 2)
        return (wide(x) * (n / (n + 2))).to(x.dtype)

    def backward(ctx, grad):
        x = wide(ctx.saved_tensors[0])
        if ctx.fault != "overflow":
            x = x.clamp(max=20)
        e = x.exp()
        n = e * (e + 2)
        return (wide(grad) * (n / (n + 2) + x * (4 * e * (e + 1) / (n + 2) / (n + 2))),)


def mish(fault):
    return lambda x: Mish.apply(x, fault)


def mish_reference(x):
    return x * F.softplus(x, threshold=40).tanh()


def mish_example(dtype=F32, n=8, scale=2.0):
    return (randn(n, 50, dtype=dtype, scale=scale),), {}


@kernel
class Rotary(torch.autograd.Function):
    def forward(ctx, x, cos, sin, fault):
        require(x.ndim >= 2 and x.shape[-1] % 2 == 0, "expected (..., length, even dim)")
        require(cos.shape == sin.shape == (x.shape[-2], x.shape[-1] // 2), "tables do not match")
        ctx.save_for_backward(x, cos, sin)
        ctx.fault = fault
        turned = torch.complex(*wide(x).tensor_split(2, -1)) * torch.complex(wide(cos), wide(sin))
        return torch.cat([turned.real, turned.imag], -1).to(x.dtype)

    def backward(ctx, grad):
        x, cos, sin, grad = widen(*ctx.saved_tensors, grad)
        (a, b), (da, db) = x.tensor_split(2, -1), grad.tensor_split(2, -1)
        if ctx.fault == "sign":
            sin = -sin
        dx = torch.cat([da * cos + db * sin, db * cos - da * sin], -1)
        return dx, (da * a + db * b).sum_to_size(cos.shape), (db * a - da * b).sum_to_size(cos.shape)


def rotary(fault):
    return lambda x, cos, sin: Rotary.apply(x, cos, sin, fault)


def rotary_reference(x, cos, sin):
    a, b = x.tensor_split(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def rotary_example(dtype, n=12):
    angles = torch.arange(n)[:, None] * 1e4 ** (-torch.arange(8) / 8)
    return (randn(2, 3, n, 16, dtype=dtype), angles.cos().to(dtype), angles.sin().to(dtype)), {}


ENTRIES = [
    faulty(
        "bias_gelu_cubic",
        "The cubic term's derivative lacks its factor of three.",
        gelu,
        "cubic",
        gelu_reference,
        gelu_example,
        dtype=F16,
    ),
    faulty(
        "rotary_sign",
        "Backward rotates forwards, not by the inverse angle.",
        rotary,
        "sign",
        rotary_reference,
        rotary_example,
        dtype=BF16,
    ),
    faulty(
        "swiglu_grid",
        "Backward caps its grid without looping, so elements past 65,536 get no gradient.",
        swiglu,
        "grid",
        swiglu_reference,
        swiglu_example,
        dtype=BF16,
    ),
    faulty(
        "swiglu_gradient_strides",
        "The output gradient is read as contiguous, even when transposed or expanded.",
        swiglu,
        "gradient strides",
        swiglu_reference,
        swiglu_example,
        dtype=F32,
    ),
    faulty(
        "mish_overflow",
        "Backward's exponential is not clamped and gives NaN for inputs above 44.",
        mish,
        "overflow",
        mish_reference,
        mish_example,
    ),
    faulty(
        "bias_gelu_workspace",
        "The pre-activation is kept in a shared buffer that a second forward call overwrites.",
        gelu,
        "workspace",
        gelu_reference,
        gelu_example,
    ),
    sound(
        "swiglu",
        "A grid-stride loop covers any size, with float32 arithmetic.",
        swiglu,
        swiglu_reference,
        swiglu_example,
        dtype=BF16,
    ),
    sound(
        "bias_gelu",
        "The sigmoid form equals the tanh form, and backward clamps only where it is saturated.",
        gelu,
        gelu_reference,
        gelu_example,
    ),
    sound(
        "bias_gelu_half",
        "The bias is added, and its gradient summed, in float32.",
        gelu,
        gelu_reference,
        gelu_example,
        dtype=F16,
        n=20,
    ),
    sound(
        "mish_rational",
        "One exponential, clamped where the gate has already reached one.",
        mish,
        mish_reference,
        mish_example,
    ),
    sound(
        "rotary_complex",
        "Forward is a complex product and backward its conjugate.",
        rotary,
        rotary_reference,
        rotary_example,
        dtype=F16,
    ),
]
