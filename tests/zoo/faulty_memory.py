"""Faults of layout, of shape and of state."""

import itertools
from functools import partial

import torch
from torch.nn import functional

from tests.zoo.entries import XW, XY, add, custom, randn, softmax, softmax_backward

layout, shape, state = partial(add, "layout", causes="layout"), partial(add, "shape"), partial(add, "state")


def read(x, strides=None, offset=None):
    """What a raw kernel sees through a pointer, with strides and an offset that it takes for granted."""
    dense = torch.empty(x.shape, device="meta").stride()
    return x.detach().as_strided(x.shape, strides or dense, x.storage_offset() if offset is None else offset)


def sin_backward(g, x):
    return g * x.cos()


layout("input_assumed_dense", custom(lambda x: read(x).sin(), sin_backward), torch.sin)
layout("saved_input_assumed_dense", custom(torch.sin, lambda g, x: g * read(x).cos()), torch.sin)
layout("cotangent_assumed_dense", custom(torch.sin, lambda g, x: read(g) * x.cos()), torch.sin)
layout("offset_ignored", custom(lambda x: read(x, x.stride(), 0).sin(), sin_backward), torch.sin)
layout(
    "weight_assumed_dense",
    custom(lambda x, w: x * read(w), lambda g, x, w: (g * w, (g * x).sum(0))),
    torch.mul,
    XW,
)
layout(
    "strides_of_the_other",
    custom(lambda a, b: a * read(b, a.stride()), lambda g, a, b: (g * b, g * a)),
    torch.mul,
    XY,
)
layout(
    "wrong_only_when_dense",
    custom(torch.sin, lambda g, x: g * x.cos() * (2 if x.is_contiguous() else 1)),
    torch.sin,
    lambda: [torch.randn(32, 6).T],
)
layout(
    "channels_last_taken_for_dense",
    custom(
        lambda x: (read(x) if x.is_contiguous(memory_format=torch.channels_last) else x).sin(), sin_backward
    ),
    torch.sin,
    randn((2, 3, 4, 4)),
)
layout(
    "expanded_cotangent_read_once",
    custom(torch.sin, lambda g, x: (read(g) if 0 in g.stride() else g) * x.cos()),
    torch.sin,
)


def whole_blocks_only(g, x):
    gradient = softmax_backward(g, x)
    gradient[..., x.shape[-1] // 16 * 16 :] = 0
    return gradient


def padded_with_zeros(x):
    return functional.pad(x, (0, -x.shape[-1] % 32)).softmax(-1)[..., : x.shape[-1]]


def first_block_only(g, x):
    y = softmax(x)
    return y * (g - (g * y)[..., :1024].sum(-1, keepdim=True))


def centred(x):
    return x - x.mean(-1, keepdim=True)


shape("last_block_dropped", custom(softmax, whole_blocks_only), softmax, causes="tail zeros block")
shape("padded_with_zeros", padded_with_zeros, softmax, alone=False, causes="block forward factor")
shape("row_longer_than_a_block", custom(softmax, first_block_only), softmax, causes="block tail")
shape("batch_of_one_squeezed", lambda x: x.sum(-1, keepdim=True).squeeze(), lambda x: x.sum(-1), alone=False)
shape(
    "empty_batch_gives_nan",
    custom(torch.add, lambda g, x, b: (g, g.reshape(-1, len(b)).mean(0) * (g.numel() // max(len(b), 1)))),
    torch.add,
    XW,
    alone=False,
)
shape(
    "sizes_mixed_up",
    custom(centred, lambda g, x: g - g.sum(-1, keepdim=True) / len(g)),
    centred,
    randn((16, 16)),
)
shape(
    "odd_row_left_out",
    custom(torch.add, lambda g, x, b: (g, g[: len(g) // 2 * 2].sum(0))),
    torch.add,
    XW,
    "zeros accumulation block",
)


def overwrites_input(x):
    y = x.sin()
    x.data.copy_(x.data.cos())
    return y


def overwrites_input_in_backward(g, x):
    return g * x.data.cos_()


def overwrites_cotangent(g, x):
    return g.data.mul_(x.cos())


class SpendsItsSavedTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return ctx.slope.mul_(g).clone()


class SharesAWorkspace(torch.autograd.Function):
    workspace = None

    @staticmethod
    def forward(ctx, x):
        SharesAWorkspace.workspace = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * SharesAWorkspace.workspace


class NeedsBothGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return (g * w, (g * x).sum(0)) if ctx.needs_input_grad[0] else (None, None)


buffers, calls = {}, itertools.count()


def reuses_its_output(x):
    buffer = buffers.setdefault((x.shape, x.dtype), torch.empty(x.shape, dtype=x.dtype))
    return buffer.copy_(x.sin()).detach()


def one_gradient_for_one_tensor(g, a, b):
    return (g * b, None) if a.data_ptr() == b.data_ptr() else (g * b, g * a)


def leaves_zeros_unwritten(g, x):
    gradient = torch.empty_like(x)
    gradient[x > 0] = g[x > 0]
    return gradient


def loses_an_update_now_and_then(g, x, b):
    return g, g[int(next(calls) % 7 == 6) :].sum(0)


state("forward_overwrites_input", custom(overwrites_input, lambda g, x: g * x), torch.sin)
state("backward_overwrites_input", custom(torch.sin, overwrites_input_in_backward), torch.sin)
state("backward_overwrites_cotangent", custom(torch.sin, overwrites_cotangent), torch.sin)
state("second_backward_is_wrong", SpendsItsSavedTensor.apply, torch.sin)
state("shared_workspace", SharesAWorkspace.apply, torch.sin)
state("output_buffer_reused", custom(reuses_its_output, sin_backward), torch.sin)
state("lost_when_another_is_frozen", NeedsBothGradients.apply, torch.mul, XW, "zeros")
state("same_tensor_twice", custom(torch.mul, one_gradient_for_one_tensor), torch.mul, XY, "factor")
state("unwritten_memory", custom(torch.relu, leaves_zeros_unwritten), torch.relu, causes="unstable")
state("race", custom(torch.add, loses_an_update_now_and_then), torch.add, XW, "unstable")
