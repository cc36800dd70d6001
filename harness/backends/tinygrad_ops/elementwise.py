"""Unary and binary functions, activations and predicates."""

import operator
from typing import Any

from tinygrad import Context, Tensor

from harness.backends.array_ops.algebra import scaled
from harness.backends.array_ops.arguments import Bindings
from harness.backends.tinygrad_ops._arguments import lacking, method, methods


def softplus(x: Any, *, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return (beta * x > threshold).where(x, x.softplus(beta))


def dropout(x: Any, *, p: float = 0.5, training: bool = True) -> Any:
    with Context(TRAINING=training):
        return x.dropout(p)


def round_(x: Any, *, decimals: int = 0) -> Any:
    lacking(decimals, "rounding to decimals")
    return x.round()


OPS: Bindings = {
    **methods(
        "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 floor log log10 log2 neg reciprocal "
        "rsqrt sign sin sinh sqrt square tan trunc "
        "celu elu hardsigmoid hardswish hardtanh logsigmoid mish relu relu6 selu sigmoid silu softsign tanh "
        "div fmod lerp logaddexp maximum minimum mul where "
        "bitwise_and bitwise_not bitwise_or bitwise_xor eq isinf isnan logical_not ne"
    ),
    **{name: getattr(operator, name) for name in ("ge", "gt", "le", "lt", "pow")},
    "add": lambda x, other, *, alpha=1: x + scaled(other, alpha),
    "clamp": method("clamp", min="min_", max="max_"),
    # These two differ from PyTorch's only in how they promote dtypes.
    "copysign": lambda x, other: (x if x.is_floating_point() else x.float()).copysign(other),
    "masked_fill": lambda x, mask, *, value: x.masked_fill(mask, value).cast(x.dtype),
    "dropout": dropout,
    # Its default is the approximation.
    "gelu": lambda x, *, approximate="none": Tensor.gelu(x, approximate),
    "leaky_relu": method("leaky_relu", negative_slope="neg_slope"),
    "remainder": operator.mod,
    "round": round_,
    "softplus": softplus,
    "sub": lambda x, other, *, alpha=1: x - scaled(other, alpha),
}
