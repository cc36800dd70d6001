"""References for fused attention, whose kernels differ in their layouts and in how they align a mask."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from harness.auditing.formulas import KEPT, formula
from harness.auditing.schemas import HEADS_LAST, Given
from harness.model.dtypes import Array
from harness.model.op import unbroadcast
from harness.reference import attention

# The `custom_mask_type` of efficient attention that aligns its causal mask to the lower right.
_LOWER_RIGHT = 2


def heads_first(base: str, x: Any) -> Any:
    """From a kernel's layout to [..., heads, length, width], or back. Packed sequences have no batch axis."""
    return x.swapaxes(-2, -3) if base.startswith(HEADS_LAST) or x.ndim == 3 else x


def _first(arguments: Given, *names: str) -> Any:
    return next((arguments[name] for name in names if arguments.get(name) is not None), None)


def starts(arguments: Given, side: str) -> Any:
    """Where each packed sequence of queries ("q") or keys ("k") starts, or None if they are not packed."""
    found = _first(arguments, f"cum_seq_{side}", f"cu_seqlens_{side}")
    return found if found is not None and found.ndim and len(found) else None


def visible(base: str, arguments: Given, queries: int, keys: int) -> Array:
    """Which keys each query attends to."""
    mask_type = arguments.get("custom_mask_type")
    lower_right = mask_type == _LOWER_RIGHT or ("flash" in base and "for_cpu" not in base)
    # How far a query sees to each side of the diagonal. None or a negative number sets no limit.
    left = arguments.get("window_size_left", (arguments.get("window_size") or 0) - 1)
    right = 0 if mask_type or arguments.get("is_causal") else arguments.get("window_size_right")
    left, right = (np.inf if reach is None or reach < 0 else reach for reach in (left, right))
    rows, columns = starts(arguments, "q"), starts(arguments, "k")
    rows, columns = ([0, queries], [0, keys]) if rows is None else (rows, columns)
    used = _first(arguments, "seqused_k", "seqlen_k")
    widths = np.diff(columns) if used is None else used
    mask = np.zeros((queries, keys), bool)
    for top, height, first, width in zip(rows, np.diff(rows), columns, widths):
        diagonal, key = np.arange(height)[:, None] + (width - height) * lower_right, np.arange(width)
        mask[top : top + height, first : first + width] = (key >= diagonal - left) & (key <= diagonal + right)
    return mask


def _attend(base: str, arguments: Given) -> tuple[Array, Callable[[Array], list[Array]]]:
    """The output and its pullback, both in the kernel's layout."""
    query, key, value = (heads_first(base, arguments[name]) for name in ("query", "key", "value"))
    bias, scale = _first(arguments, "attn_mask", "attn_bias", "bias"), arguments["scale"]
    grouped, p = query.shape[-3] != key.shape[-3], arguments["dropout_p"]
    keys, values = (attention._repeat_heads(x, query, grouped) for x in (key, value))
    scores = attention._scores(query, keys, scale, None)
    scores = np.where(visible(base, arguments, *scores.shape[-2:]), scores, -np.inf)
    probabilities = attention._probabilities(scores, bias, is_causal=False)

    def dropped(x: Array) -> Array:
        return x * (arguments[KEPT] * (1 / (1 - p) if p < 1 else 0.0)) if p else x

    weights = dropped(probabilities)
    output = weights @ values

    def pullback(g: Array) -> list[Array]:
        g = heads_first(base, g)
        to_scores = probabilities * (dropped(g @ values.mT) - (g * output).sum(-1, keepdims=True))
        to_product = to_scores * attention._scale(query, scale)
        to_key = attention._sum_heads(to_product.mT @ query, key, grouped)
        to_value = attention._sum_heads(weights.mT @ g, value, grouped)
        gradients = [heads_first(base, x) for x in (to_product @ keys, to_key, to_value)]
        return gradients if bias is None else [*gradients, unbroadcast(to_scores, bias.shape)]

    return heads_first(base, output), pullback


def _forward(base: str, **arguments: Any) -> Array:
    return _attend(base, arguments)[0]


def _backward(base: str, **arguments: Any) -> list[Array]:
    return _attend(base, arguments)[1](_first(arguments, "grad_out", "grad_out_"))


_KERNELS = ("flash_attention", "efficient_attention", "cudnn_attention")
for _name in (*_KERNELS, "flash_attention_for_cpu", "fused_attention_overrideable"):
    _base = f"scaled_dot_product_{_name}"
    formula(_base)(partial(_forward, _base))
    formula(f"{_base}_backward")(partial(_backward, _base))
for _name in _KERNELS:
    formula(f"{_name}_forward")(partial(_forward, _name))
    formula(f"{_name}_backward")(partial(_backward, _name))
