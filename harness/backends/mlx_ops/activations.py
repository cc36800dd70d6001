"""Activations, gated units, softmaxes and dropout."""

from functools import partial

import mlx.core as mx
from mlx import nn

from harness.backends.array_ops.arguments import Bindings, Tensor, in_float32, require
from harness.backends.array_ops.layers import prelu, softplus
from harness.backends.mlx_ops._arguments import lacking


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"there is no approximation {approximate!r}")
    return nn.gelu_approx(x) if approximate == "tanh" else nn.gelu(x)


def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    require(alpha, "alpha is 0")
    return nn.celu(x, alpha)


def hardtanh(x: Tensor, *, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    require(min_val <= max_val, "min_val is above max_val")
    return nn.hard_tanh(x, min_val, max_val)


def softshrink(x: Tensor, *, lambd: float = 0.5) -> Tensor:
    require(lambd >= 0, "lambd is negative")
    return nn.softshrink(x, lambd)


def dropout(x: Tensor, *, p: float = 0.5, training: bool = True) -> Tensor:
    lacking(p == 1, "dropout of everything")
    return nn.Dropout(p).train(training)(x)


OPS: Bindings = {
    "celu": celu,
    "dropout": dropout,
    "elu": lambda x, *, alpha=1.0: nn.elu(x, alpha),
    "geglu": lambda gate, up, **options: gelu(gate, **options) * up,
    "gelu": gelu,
    "glu": lambda x, *, dim=-1: nn.glu(x, dim),
    "hardshrink": lambda x, *, lambd=0.5: nn.hard_shrink(x, lambd),
    "hardsigmoid": in_float32(lambda x: nn.relu6(x + 3) / 6),
    "hardswish": nn.hardswish,
    "hardtanh": hardtanh,
    "leaky_relu": lambda x, *, negative_slope=0.01: nn.leaky_relu(x, negative_slope),
    "log_softmax": lambda x, *, dim: nn.log_softmax(x, dim),
    "logsigmoid": nn.log_sigmoid,
    "mish": nn.mish,
    "prelu": partial(prelu, nn.prelu),
    "relu": nn.relu,
    "relu6": lambda x: nn.relu6(x).astype(x.dtype),
    "selu": nn.selu,
    "sigmoid": mx.sigmoid,
    "silu": nn.silu,
    # By default, half precision is also summed in half precision.
    "softmax": lambda x, *, dim: mx.softmax(x, dim, precise=True),
    "softmin": lambda x, *, dim: mx.softmax(-x, dim, precise=True),
    "softplus": partial(softplus, mx, nn.softplus),
    "softshrink": softshrink,
    "softsign": nn.softsign,
    "swiglu": lambda gate, up: nn.silu(gate) * up,
    "tanh": mx.tanh,
    "tanhshrink": in_float32(lambda x: x - mx.tanh(x)),
    "threshold": lambda x, *, threshold, value: mx.where(x <= threshold, value, x),
}
