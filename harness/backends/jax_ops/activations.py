"""Activations, gated units, softmaxes and dropout."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import nn

from harness.backends.array_ops.arguments import Bindings, Tensor, in_float32, require
from harness.backends.array_ops.layers import prelu, softplus
from harness.backends.jax_ops._conventions import floating, scalar_as_row


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"there is no approximation {approximate!r}")
    return nn.gelu(x, approximate=approximate == "tanh")


def hardtanh(x: Tensor, *, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    require(min_val <= max_val, "min_val is above max_val")
    return nn.hard_tanh(x) if (min_val, max_val) == (-1, 1) else jnp.clip(x, min_val, max_val)


def softshrink(x: Tensor, *, lambd: float = 0.5) -> Tensor:
    require(lambd >= 0, "lambd is negative")
    return jnp.where(abs(x) <= lambd, 0, x - jnp.sign(x) * lambd)


def dropout(x: Tensor, *, p: float = 0.5, training: bool = True) -> Tensor:
    require(0 <= p <= 1, f"p is {p}, not a probability")
    if not training:
        return x
    kept = jax.random.bernoulli(jax.random.key(0), 1 - p, x.shape)
    return jnp.where(kept, x / (1 - p if p < 1 else 1), 0)


OPS: Bindings = {
    "celu": nn.celu,
    "dropout": in_float32(dropout),
    "elu": nn.elu,
    "geglu": lambda gate, up, **options: gelu(gate, **options) * up,
    "gelu": gelu,
    "glu": lambda x, *, dim=-1: nn.glu(x, dim),
    "hardshrink": lambda x, *, lambd=0.5: jnp.where(abs(x) <= lambd, 0, x),
    "hardsigmoid": nn.hard_sigmoid,
    "hardswish": nn.hard_swish,
    "hardtanh": hardtanh,
    "leaky_relu": nn.leaky_relu,
    "log_softmax": scalar_as_row(lambda x, *, dim: nn.log_softmax(x, dim)),
    "logsigmoid": nn.log_sigmoid,
    "mish": nn.mish,
    "prelu": partial(prelu, nn.leaky_relu),
    "relu": nn.relu,
    "relu6": lambda x: nn.relu6(x).astype(x.dtype),
    "selu": nn.selu,
    "sigmoid": floating(nn.sigmoid),
    "silu": nn.silu,
    "softmax": scalar_as_row(lambda x, *, dim: nn.softmax(x, dim)),
    "softmin": scalar_as_row(lambda x, *, dim: nn.softmax(-x, dim)),
    "softplus": partial(softplus, jnp, nn.softplus),
    "softshrink": softshrink,
    "softsign": nn.soft_sign,
    "swiglu": lambda gate, up: nn.silu(gate) * up,
    "tanh": floating(jnp.tanh),
    "tanhshrink": in_float32(lambda x: x - jnp.tanh(x)),
    "threshold": lambda x, *, threshold, value: jnp.where(x <= threshold, value, x),
}
