"""A call of an ATen op. A large one is cut into blocks that are calls too, so that memory stays small."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from harness.auditing.attention_formulas import heads_first
from harness.auditing.recorded import Rerun, call_of
from harness.auditing.schemas import HEADS_LAST, Given, Schema, flat
from harness.model.call import Call
from harness.model.dtypes import Array, DType, dtype_of

# A call is cut if its output has this many elements, or its reference holds that many.
_LONG_OUTPUT, _MUCH = 1 << 19, 1 << 22
# A cut in two is made only if each half has at most this share of the elements.
_WORTH_CUTTING = 0.7
# From the first size on a call has a corner, of about the second size, with an output of at least the third.
_HAS_CORNER, _CORNER, _LEAST_OUTPUT = 1 << 17, 1 << 15, 256
_ELEMENTWISE = frozenset(
    "to_copy copy fill zero zeros_like ones_like full_like masked_fill lerp addcmul addcdiv".split()
)
_NOT_ELEMENTWISE = ("norm", "max", "powsum", "mm")
PRODUCTS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}

# The axis of the outputs that is cut, and the matching axis of each argument. All count from the end.
Cut = tuple[int, dict[str, int]]


@dataclass(frozen=True, eq=False)
class OpCall:
    schema: Schema
    given: Given
    # Which of its results are compared, and those results as the kernel gave them.
    positions: Sequence[int]
    outputs: list[Array]
    backend: Rerun
    precision: str | None = None
    # Where a block starts in the whole call's first output. It is empty for a whole call.
    start: tuple[int, ...] = ()
    # What its formula raised.
    errors: list[Exception] = field(default_factory=list, init=False)

    @cached_property
    def flattened(self) -> Call:
        return call_of(self.schema.label, *self.schema.arranged(self.given), self.schema.positional)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.outputs[0])

    @cached_property
    def size(self) -> int:
        """How many elements the reference holds, with its largest intermediate result."""
        given, base, inner = self.given, self.schema.base, 0
        if self.schema.attention:
            inner = math.prod(given["query"].shape[:-1]) * heads_first(base, given["key"]).shape[-2]
        elif base.startswith("convolution"):
            window = math.prod(given["weight"].shape[2:])
            inner = given["input"].size * window // math.prod(given["stride"]) // 4
        return inner + sum(x.size for x in flat([*given.values(), self.outputs]) if isinstance(x, np.ndarray))


def blocks(call: OpCall) -> Iterator[OpCall]:
    large = call.outputs[0].size >= _LONG_OUTPUT or call.size >= _MUCH
    if halves := large and _best_halves(call, _WORTH_CUTTING):
        for half in halves:
            yield from blocks(half)
    else:
        yield call


def corner(call: OpCall) -> OpCall:
    """A small block from the start of a call, or the call itself if that is small or cannot be cut."""
    size = _CORNER if call.size >= _HAS_CORNER else math.inf
    while call.size > size and call.outputs[0].size > _LEAST_OUTPUT and (halves := _best_halves(call, 1.0)):
        call = halves[0]
    return call


def _best_halves(call: OpCall, largest_share: float) -> tuple[OpCall, OpCall] | None:
    best, least = None, math.inf
    for halves in filter(None, (_halves(call, cut) for cut in _cuts(call))):
        # Of cuts that save as much, the first is along the outermost axis. None saves more than half.
        if (share := round(halves[1].size / call.size, 1)) < least:
            best, least = halves, share
        if least <= 0.5:
            break
    return best if best and best[1].size / call.size <= largest_share else None


def _cuts(call: OpCall) -> list[Cut]:
    schema, given, rank = call.schema, call.given, call.outputs[0].ndim
    base, axes = schema.base, range(-rank, 0)

    def along(axis: int, *names: str) -> Cut:
        return axis, dict.fromkeys(names or given, axis)

    if schema.listwise:
        return [] if base in _NOT_ELEMENTWISE or len(schema.elements(given)) > 1 else list(map(along, axes))
    if torch.Tag.pointwise in schema.op.tags or base in _ELEMENTWISE:
        return list(map(along, axes))
    if base in PRODUCTS:
        left, right = PRODUCTS[base]
        added = [] if left == "self" else ["self"]
        return [*map(along, axes[:-2]), along(-2, left, *added), along(-1, right, *added)]
    if "softmax" in base and "dim" in given:
        return [along(axis) for axis in axes if axis % rank != given["dim"] % rank]
    if base in ("sum", "mean") and given.get("dim") and (full := given["self"].ndim):
        kept = [axis for axis in range(-full, 0) if axis % full not in [dim % full for dim in given["dim"]]]
        return [(axis if rank == full else out, {"self": axis}) for out, axis in zip(axes, kept)]
    if base in ("embedding", "embedding_dense_backward"):
        return [along(-1, "weight", "grad_output")]
    if base in ("convolution", "convolution_overrideable"):
        return [along(-rank, "input")]
    if base == "native_layer_norm":
        return [along(axis, "input") for axis in axes[: rank - len(given["normalized_shape"])]]
    if base == "nll_loss_backward" and rank == 2:
        return [(-2, {"self": -2, "target": -1, "grad_output": -1})]
    if schema.attention and (rank == 4 or base.startswith(HEADS_LAST)):
        return list(_attention_cuts(base, given, rank))
    return []


def _attention_cuts(base: str, given: Given, rank: int) -> Iterator[Cut]:
    """Along the batch and the heads. A mask or a bias has its heads first, whatever the layout."""
    heads = -2 if base.startswith(HEADS_LAST) else -3
    for axis, in_mask in [(-4, -4), (heads, -3)][4 - rank :]:
        by_name = dict.fromkeys("query key value grad_out grad_out_ out".split(), axis)
        by_name |= dict.fromkeys("attn_mask attn_bias bias kept".split(), in_mask)
        if "logsumexp" in given:
            # The gradient to a shared key is a sum over its queries, and a bias's has the bias's axes.
            if given["key"].shape[axis] == 1 or (given.get("bias_requires_grad") and axis != in_mask):
                continue
            by_name["logsumexp"] = in_mask + (given["logsumexp"].ndim < 4)
        yield axis, by_name


def _halves(block: OpCall, cut: Cut) -> tuple[OpCall, OpCall] | None:
    axis, by_name = cut
    length = block.outputs[0].shape[axis]
    by_name = by_name | dict.fromkeys(block.schema.outs, axis)
    cuttable = [(x, at) for name, at in by_name.items() for x in flat(block.given.get(name)) if _has(x, at)]
    cuttable += [(x, axis) for x in block.outputs if _has(x, axis)]
    # With grouped heads, keys have fewer than queries: half of the one goes with half of the other.
    if length < 2 or any(x.shape[at] != length and x.shape[at] % 2 for x, at in cuttable):
        return None

    def half(second: bool) -> OpCall:
        def part(value: Any, at: int) -> Any:
            if isinstance(value, list | tuple):
                return [part(item, at) for item in value]
            if not _has(value, at):
                return value
            middle = value.shape[at] // 2
            return value[(..., slice(middle, None) if second else slice(middle), *[slice(None)] * (-at - 1))]

        start = list(block.start or [0] * block.outputs[0].ndim)
        start[axis] += length // 2 * second
        given = {k: part(v, by_name[k]) if k in by_name else v for k, v in block.given.items()}
        return replace(block, given=given, outputs=part(block.outputs, axis), start=tuple(start))

    return half(False), half(True)


def _has(value: Any, axis: int) -> bool:
    """Whether it is an array that is not broadcast along this axis."""
    return isinstance(value, np.ndarray) and value.ndim >= -axis and value.shape[axis] > 1
