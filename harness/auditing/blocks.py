"""A large call, cut into blocks that are calls of the same op. So memory stays small, and all is judged."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from harness.auditing.attention_formulas import heads_first
from harness.auditing.schemas import HEADS_LAST, Given, Schema, flat
from harness.model.dtypes import Array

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
class Block:
    given: Given
    outputs: list[Array]
    # Where it starts in the whole call's first output. It is empty for a whole call.
    start: tuple[int, ...] = ()

    @property
    def where(self) -> str:
        ranges = (f"{first}:{first + size}" for first, size in zip(self.start, self.outputs[0].shape))
        return f"[{', '.join(ranges)}]"


def blocks(schema: Schema, block: Block) -> Iterator[Block]:
    large = block.outputs[0].size >= _LONG_OUTPUT or elements(schema, block) >= _MUCH
    if halves := large and _best_halves(schema, block, _WORTH_CUTTING):
        for half in halves:
            yield from blocks(schema, half)
    else:
        yield block


def corner(schema: Schema, block: Block) -> Block:
    """A small block from the start of a call, or the call itself if that is small or cannot be cut."""
    size = _CORNER if elements(schema, block) >= _HAS_CORNER else math.inf
    while elements(schema, block) > size and block.outputs[0].size > _LEAST_OUTPUT:
        if not (halves := _best_halves(schema, block, 1.0)):
            break
        block = halves[0]
    return block


def _best_halves(schema: Schema, block: Block, largest_share: float) -> tuple[Block, Block] | None:
    size, cuts = elements(schema, block), _cuts(schema, block.given, block.outputs[0].ndim)
    halves = (pair for cut in cuts if (pair := _halves(schema, block, cut)))
    shares = [(elements(schema, pair[1]) / size, pair) for pair in halves]
    # Of cuts that save as much, the first is along the outermost axis.
    share, best = min(shares, key=lambda option: round(option[0], 1), default=(math.inf, None))
    return best if share <= largest_share else None


def elements(schema: Schema, block: Block) -> int:
    """How many the reference holds, with its largest intermediate result."""
    given = block.given
    arrays = [x for x in flat([*given.values(), block.outputs]) if isinstance(x, np.ndarray)]
    inner = 0
    if schema.attention:
        inner = math.prod(given["query"].shape[:-1]) * heads_first(schema.base, given["key"]).shape[-2]
    elif schema.base.startswith("convolution"):
        inner = given["input"].size * math.prod(given["weight"].shape[2:]) // math.prod(given["stride"]) // 4
    return inner + sum(x.size for x in arrays)


def _cuts(schema: Schema, given: Given, rank: int) -> list[Cut]:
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


def _halves(schema: Schema, block: Block, cut: Cut) -> tuple[Block, Block] | None:
    axis, by_name = cut
    length = block.outputs[0].shape[axis]
    by_name = by_name | dict.fromkeys(schema.outs, axis)
    cuttable = [(x, at) for name, at in by_name.items() for x in flat(block.given.get(name)) if _has(x, at)]
    cuttable += [(x, axis) for x in block.outputs if _has(x, axis)]
    # With grouped heads, keys have fewer than queries: half of the one goes with half of the other.
    if length < 2 or any(x.shape[at] != length and x.shape[at] % 2 for x, at in cuttable):
        return None

    def half(second: bool) -> Block:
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
        return Block(given, part(block.outputs, axis), tuple(start))

    return half(False), half(True)


def _has(value: Any, axis: int) -> bool:
    """Whether it is an array that is not broadcast along this axis."""
    return isinstance(value, np.ndarray) and value.ndim >= -axis and value.shape[axis] > 1
