"""Faults that an ordinary example hides. An entry's kind is the variant that must find it."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

from tests.variants.sound import definite, masked_softmax, right_padded, softmax_in_tiles, trained
from tests.zoo.entries import Entry, custom, vjp_of

FAULTY = []


def fault(variant, name, fn, reference, inputs=lambda: trained((6, 32)), **options):
    FAULTY.append(Entry(name, variant, fn, reference, inputs, options=options))


def scaled(x, scale):
    return (x * scale).sin()


def labelled():
    return [*trained((6, 32)), torch.randint(32, (6,))]


def loss(x, labels):
    return functional.cross_entropy(x, labels)


def twice(x, first, second):
    return x.sin() * (1 + first) * (1 + second)


def sine_backward(g, x):
    return g * x.cos()


fault(
    "arguments",
    "scale_left_out",
    custom(scaled, lambda g, x, scale: g * (x * scale).cos()),
    scaled,
    lambda: [*trained((6, 32)), 1.0],
)
fault(
    "arguments",
    "axis_taken_to_be_the_last",
    custom(torch.cumsum, lambda g, x, dim: g.flip(-1).cumsum(-1).flip(-1)),
    torch.cumsum,
    lambda: [*trained((6, 32)), -1],
)
fault(
    "flags",
    "two_flags_together",
    lambda x, first, second: x.sin() * (1 + (first or second)),
    twice,
    lambda: [*trained((6, 32)), False, False],
)
fault(
    "constants",
    "weight_of_ones_left_out",
    custom(torch.mul, lambda g, x, w: (g.clone(), (g * x).sum_to_size(w.shape))),
    torch.mul,
    lambda: [torch.randn(6, 32), torch.ones(32)],
)
fault(
    "ignored-labels",
    "mean_counts_ignored_labels",
    lambda x, labels: functional.cross_entropy(x, labels, reduction="none").mean(),
    loss,
    labelled,
)
fault(
    "repeated-indices",
    "gradient_stored_not_added",
    custom(lambda w, i: w[i], lambda g, w, i: torch.zeros_like(w).index_put((i,), g)),
    lambda w, i: w[i],
    lambda: [*trained((20, 8)), torch.randperm(20)[:6]],
)


def segment_mean(x, offsets, least):
    lengths = offsets.diff()
    sums = torch.stack([each.sum(0) for each in x.split(lengths.tolist())])
    return sums / lengths.clamp(min=least)[:, None]


fault(
    "empty-sequence",
    "mean_of_an_empty_segment",
    lambda x, offsets: segment_mean(x, offsets, 0),
    lambda x, offsets: segment_mean(x, offsets, 1),
    lambda: [*trained((20, 8)), torch.tensor([0, 5, 14, 20])],
)
fault(
    "masks",
    "whole_row_masked",
    lambda x, mask: (x * mask).sum(-1) / mask.sum(-1),
    lambda x, mask: (x * mask).sum(-1) / mask.sum(-1).clamp(min=1),
    lambda: [*trained((6, 32)), torch.rand(6, 32) < 0.7],
)
fault(
    "masks",
    "mask_left_out_of_the_backward",
    custom(torch.mul, lambda g, x, mask: g.clone()),
    torch.mul,
    lambda: [*trained((6, 32)), torch.ones(6, 32, dtype=torch.bool)],
)
fault(
    "masks",
    "stock_attention_on_a_masked_row",
    functional.scaled_dot_product_attention,
    lambda q, k, v, mask: (q @ k.mT / q.shape[-1] ** 0.5 + mask).softmax(-1) @ v,
    lambda: [*trained(*[(1, 2, 6, 8)] * 3), -1e9 * (torch.rand(6, 6) < 0.3).fill_diagonal_(False)],
)
fault("no-grad", "fast_path_without_grad", lambda x: x.sin() if torch.is_grad_enabled() else x + 0, torch.sin)
fault(
    "autocast",
    "other_path_under_autocast",
    lambda x: x.cos() if torch.is_autocast_enabled("cpu") else x.sin(),
    torch.sin,
)


class Sine(nn.Module):
    def __init__(self, in_eval):
        super().__init__()
        self.in_eval = in_eval

    def forward(self, x):
        return x.sin() if self.training else self.in_eval(x)


fault("eval", "fast_path_in_eval", Sine(torch.tanh), Sine(torch.sin))


class IgnoresWhereTheBatchIs(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.cumsum(-1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return g.flip(-1).cumsum(-1).flip(-1)

    @staticmethod
    def vmap(info, in_dims, x):
        return IgnoresWhereTheBatchIs.apply(x), in_dims[0]


fault("vmap", "batching_rule", IgnoresWhereTheBatchIs.apply, lambda x: x.cumsum(-1))


def packed_once(x, w):
    if not hasattr(w, "packed"):
        w.packed = w.detach().clone()
    return x * (w.packed + (w - w.detach()))


fault("updated", "stale_packed_weight", packed_once, torch.mul, lambda: trained((6, 32), (32,)))
fault(
    "unfrozen",
    "gradient_of_a_frozen_weight",
    custom(torch.mul, lambda g, x, w: (g * w, (g * x).mean(0))),
    torch.mul,
    lambda: [*trained((6, 32)), torch.randn(32)],
)


class NeedsBothCotangents(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return 2 * x, 3 * x

    @staticmethod
    def backward(ctx, first, second):
        return 2 * first + 3 * second


fault("unused-output", "missing_cotangent", NeedsBothCotangents.apply, lambda x: (2 * x, 3 * x))


def in_whole_blocks(x):
    """The flat tensor as a kernel without a bounds mask sees it, as far as there is memory to see."""
    room = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    return x.detach().as_strided([min(-(-x.numel() // 64) * 64, room)], [1])


def stores_past_the_end(x):
    output = torch.empty(x.shape, dtype=x.dtype)
    in_whole_blocks(output).zero_()
    return output.copy_(x.sin())


fault("guarded", "store_past_the_end", custom(stores_past_the_end, sine_backward), torch.sin)
fault(
    "guarded",
    "load_past_the_end",
    custom(lambda x: in_whole_blocks(x.contiguous()).sum(), vjp_of(torch.sum)),
    torch.sum,
)
fault(
    "very-long",
    "rows_past_the_grid",
    custom(torch.sin, lambda g, x: sine_backward(g, x).index_fill(0, torch.arange(len(x))[65535:], 0)),
    torch.sin,
)
fault(
    "size-65",
    "tile_off_both_edges",
    lambda x: x.sin() * ((torch.arange(len(x)) < 64)[:, None] | (torch.arange(x.shape[1]) < 64)),
    torch.sin,
)
fault(
    "stride-0",
    "backward_raises_after_a_sum",
    custom(torch.sin, lambda g, x: sine_backward(g if any(g.stride()) else g.view(-1, 1, 7), x)),
    torch.sin,
)


def registered(name, fake):
    op = torch.library.custom_op(
        f"tests::{name}", lambda x: x.sin(), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    if fake:
        op.register_fake(fake)
    return custom(op, sine_backward)


fault(
    "opcheck",
    "fake_kernel_of_another_shape",
    registered("wrong_fake", lambda x: x.new_empty(len(x))),
    torch.sin,
)


def scaled_by_default_in_backward(x, scale=None):
    return custom(lambda x: x * (scale or 0.5), lambda g, x: g * 0.5)(x)


fault("arguments", "optional_scale", scaled_by_default_in_backward, lambda x, scale=None: x * (scale or 0.5))
fault(
    "arguments",
    "padding_index_of_zero",
    lambda table, ids, index: functional.embedding(ids, table, index or None),
    lambda table, ids, index: functional.embedding(ids, table, index),
    lambda: [*trained((12, 8)), torch.arange(20) * 7 % 12, 5],
)
fault(
    "asymmetric",
    "solve_without_its_transpose",
    custom(torch.linalg.solve, lambda g, a, b: (-(u := a.inverse() @ g) @ (a.inverse() @ b).mT, u)),
    torch.linalg.solve,
    lambda: [definite(6).requires_grad_(), *trained((6, 3))],
)
fault(
    "left-padding", "first_tile_masked", partial(softmax_in_tiles, -torch.inf), masked_softmax, right_padded
)


def windowed(x, window):
    return x * (torch.arange(x.shape[-1]) < window)


fault(
    "arguments",
    "window_in_whole_tiles",
    lambda x, window: windowed(x, window // 8 * 8),
    windowed,
    lambda: trained((8, 32)),
    kwargs={"window": 8},
)
