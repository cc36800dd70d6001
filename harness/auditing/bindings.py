"""A call of an ATen op as a call of the catalogue's."""

from collections.abc import Callable
from typing import Any

from harness import torch_private
from harness.auditing.schemas import Given, Schema
from harness.model.op import Op
from harness.reference import catalogue_ops

Binding = tuple[Op, Given]

_OPS = {
    "mm": "matmul",
    "mv": "matmul",
    "norm": "vector_norm",
    "index_put_impl": "index_put",
    "max_pool2d_with_indices": "max_pool2d",
    "max_pool3d_with_indices": "max_pool3d",
    "nll_loss_forward": "nll_loss",
    "nll_loss2d_forward": "nll_loss",
    "log_sigmoid_forward": "logsigmoid",
    "native_layer_norm": "layer_norm",
    "native_batch_norm": "batch_norm",
    "safe_softmax": "softmax",
    "fused_rms_norm": "rms_norm",
    "clamp_min": "clamp",
    "clamp_max": "clamp",
    "constant_pad_nd": "pad",
}
# An argument goes to the first of these parameters that the catalogue's op has.
_PARAMETERS = {
    "self": ("x", "A"),
    "input": ("x",),
    "indices": ("indices", "x"),
    "mat2": ("mat2", "other"),
    "vec": ("other",),
    "scalar": ("other", "value"),
    "scalars": ("other", "value"),
    "tensors1": ("end",),
    "attn_bias": ("attn_mask",),
}
_REDUCTIONS = ("none", "mean", "sum")
# The catalogue's op of this name means something else.
_FALSE_FRIENDS = frozenset({"repeat_interleave", "unfold", "unfold_copy", "embedding_bag", "ctc_loss"})


def bound(schema: Schema, arguments: Given) -> Binding | None:
    """The catalogue's op that gives this call's first result, and its arguments by name."""
    name = schema.base.removeprefix("linalg_").removeprefix("special_")
    if schema.op.namespace != "aten" or name in _FALSE_FRIENDS:
        return None
    if name in ("convolution", "convolution_overrideable"):
        return convolution(arguments)
    if name.startswith("scaled_dot_product") and not name.endswith("backward"):
        return attention(arguments)
    op = catalogue_ops().get(_renamed(schema, name, arguments))
    if op is None:
        return None
    parameters, kwargs = op.signature.parameters, {}
    for key, value in arguments.items():
        target = next((name for name in _PARAMETERS.get(key, (key,)) if name in parameters), None)
        if target is None:
            if value is not None and not _is_default(value, schema.defaults.get(key)):
                return None
        elif (value := _TRANSLATIONS.get(key, lambda same: same)(value)) is not None:
            kwargs[target] = value
        elif parameters[target].default is parameters[target].empty:
            kwargs[target] = None
    if "return_indices" in parameters:
        kwargs["return_indices"] = len(torch_private.schema_of(schema.op).returns) == 2
    try:
        op.signature.bind(**kwargs)
    except TypeError:
        return None
    return op, kwargs


def _renamed(schema: Schema, name: str, arguments: Given) -> str:
    if schema.listwise and name in ("clamp_min", "clamp_max"):
        return "maximum" if name == "clamp_min" else "minimum"
    if name in ("max", "min") and "dim" not in arguments:
        return f"a{name}"
    return _OPS.get(name, name)


def _is_default(value: Any, default: Any) -> bool:
    return isinstance(value, int | float | str) and value == default


def _none_if_empty(value: Any) -> Any:
    return None if isinstance(value, list | tuple) and not value else value


def _sizes(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else _none_if_empty(value)


_TRANSLATIONS: dict[str, Callable[[Any], Any]] = {
    "dim": _none_if_empty,
    "dims": _none_if_empty,
    **dict.fromkeys(("kernel_size", "stride", "padding", "dilation"), _sizes),
    "reduction": lambda value: _REDUCTIONS[value] if isinstance(value, int) else value,
    "padding_idx": lambda value: None if value == -1 else value,
}


def convolution(arguments: Given) -> Binding:
    weight, transposed = arguments["weight"], arguments["transposed"]
    keys = ["stride", "padding", "dilation", "groups", *(["output_padding"] if transposed else [])]
    kwargs = {"x": arguments["input"], "weight": weight, "bias": arguments.get("bias")}
    op = catalogue_ops()[f"conv{'_transpose' if transposed else ''}{weight.ndim - 2}d"]
    return op, kwargs | {key: _sizes(arguments[key]) for key in keys}


def attention(arguments: Given) -> Binding:
    kwargs = {key: arguments[key] for key in ("query", "key", "value", "is_causal", "scale")}
    kwargs["attn_mask"] = arguments.get("attn_mask", arguments.get("attn_bias"))
    kwargs["enable_gqa"] = kwargs["query"].shape[-3] != kwargs["key"].shape[-3]
    return catalogue_ops()["scaled_dot_product_attention"], kwargs
