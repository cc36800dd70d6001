"""Wrong formulas, and faults that only a large example has."""

from functools import partial

import torch
from torch.nn import functional

from tests.zoo.entries import XW, XY, add, custom, randn, rms_norm, softmax, softmax_backward, vjp_of

formula, size = partial(add, "formula"), partial(add, "size")

formula("softmax_missing_term", custom(softmax, lambda g, x: g * softmax(x)), softmax)
formula("square_missing_two", custom(torch.square, lambda g, x: g * x), torch.square, causes="factor")
formula("cos_wrong_sign", custom(torch.cos, lambda g, x: g * x.sin()), torch.cos, causes="factor sign")
formula(
    "sin_off_by_a_thousandth", custom(torch.sin, lambda g, x: 1.001 * g * x.cos()), torch.sin, causes="factor"
)
formula("zero_gradient", custom(torch.sin, lambda g, x: torch.zeros_like(x)), torch.sin, causes="zeros")
formula("cotangent_ignored", custom(torch.sin, lambda g, x: x.cos()), torch.sin, causes="cotangent")
formula(
    "cotangent_made_positive",
    custom(torch.sin, lambda g, x: g.abs() * x.cos()),
    torch.sin,
    causes="cotangent",
)
formula(
    "matmul_missing_transpose",
    custom(torch.matmul, lambda g, a, b: (g @ b, a.T @ g)),
    torch.matmul,
    randn((6, 32), (32, 32)),
)
formula(
    "transpose_not_undone",
    custom(lambda x: 2 * x.T, lambda g, x: 2 * g),
    lambda x: 2 * x.T,
    randn((8, 8)),
    "transposed",
)
formula(
    "flip_not_undone",
    custom(lambda x: x.flip(-1), lambda g, x: g.clone()),
    lambda x: x.flip(-1),
    causes="reversed",
)
formula(
    "cumsum_not_reversed", custom(lambda x: x.cumsum(-1), lambda g, x: g.cumsum(-1)), lambda x: x.cumsum(-1)
)
formula(
    "missing_conjugate",
    custom(torch.mul, lambda g, a, b: (g * b, g * a)),
    torch.mul,
    lambda: [torch.randn(6, 32, dtype=torch.complex64) for _ in range(2)],
)
formula(
    "bias_takes_one_row", custom(torch.add, lambda g, x, b: (g, g[-1:].sum(0))), torch.add, XW, "accumulation"
)
formula(
    "repeated_index_overwrites",
    custom(lambda x, i: x[i], lambda g, x, i: torch.zeros_like(x).index_put((i,), g)),
    lambda x, i: x[i],
    lambda: [torch.randn(6, 32), torch.tensor([0, 2, 2, 5])],
    "accumulation",
)
formula(
    "second_cotangent_ignored",
    custom(lambda x: (x.sin(), x.exp()), lambda g, h, x: g * x.cos()),
    lambda x: (x.sin(), x.exp()),
    causes="cotangent",
)
formula(
    "detached_statistic",
    lambda x: x - x.mean(-1, keepdim=True).detach(),
    lambda x: x - x.mean(-1, keepdim=True),
)
formula("weight_gets_no_gradient", custom(torch.mul, lambda g, x, w: (g * w, None)), torch.mul, XW, "zeros")


def scan(x, reverse):
    return x.flip(-1).cumsum(-1).flip(-1) if reverse else x.cumsum(-1)


formula(
    "flag_ignored_in_backward",
    custom(scan, lambda g, x, reverse: scan(g, True)),
    scan,
    lambda: [torch.randn(6, 32), False],
)
formula(
    "scale_ignored_in_backward",
    custom(lambda x, scale: softmax(x * scale), lambda g, x, scale: softmax_backward(g, x * scale)),
    lambda x, scale: softmax(x * scale),
    lambda: [torch.randn(6, 32), 0.5],
    "factor",
)
formula(
    "tanh_gelu_for_exact",
    partial(functional.gelu, approximate="tanh"),
    functional.gelu,
    alone=False,
    causes="forward",
)
formula(
    "biased_variance",
    lambda x: x.var(-1, correction=0),
    lambda x: x.var(-1),
    alone=False,
    causes="factor forward",
)
formula("wrong_jvp", custom(torch.sin, lambda g, x: g * x.cos(), lambda t, x: t * x.sin()), torch.sin)
formula(
    "second_derivative_is_zero",
    custom(torch.sin, lambda g, x: g * x.detach().cos()),
    torch.sin,
    options={"order": 2},
    causes="zeros",
)
formula(
    "backward_leaves_no_graph",
    custom(torch.sin, lambda g, x: (g * x.cos()).detach()),
    torch.sin,
    options={"order": 2},
    causes="zeros",
)
formula("gradients_swapped", custom(torch.mul, lambda g, a, b: (g * a, g * b)), torch.mul, XY)
formula(
    "weight_left_out_of_dx",
    custom(rms_norm, lambda g, x, w: vjp_of(rms_norm)(g, x, torch.ones_like(w))),
    rms_norm,
    XW,
)


def one_element_off(g, x):
    gradient = (g * x.cos()).contiguous()
    gradient.view(-1)[654_321:654_322] *= 1.001
    return gradient


def index_wraps(g, x):
    return g * x.reshape(-1)[torch.arange(x.numel()) % 65536].view(x.shape).cos()


def error_beside_a_mask(x):
    return x.log_softmax(-1) + 0.5 * (x > -1e8)


size("one_element_in_a_million", custom(torch.sin, one_element_off), torch.sin, randn((1000, 1000)), "tail")
size("index_wraps_at_16_bits", custom(torch.sin, index_wraps), torch.sin, randn((300, 256)), "tail block")
size(
    "tiny_gradient_is_zero",
    custom(torch.mean, lambda g, x: torch.zeros_like(x)),
    torch.mean,
    randn((200_000,)),
    "zeros",
    dtype=torch.bfloat16,
)
size(
    "error_beside_a_mask",
    error_beside_a_mask,
    lambda x: x.log_softmax(-1),
    lambda: [torch.randn(6, 32).masked_fill(torch.arange(32) < 8, -1e9)],
    "forward",
    alone=False,
)
size(
    "small_gradients_dropped",
    custom(lambda x: (3 * x).exp(), lambda g, x: 3 * g * (3 * x).exp() * (x > 0)),
    lambda x: (3 * x).exp(),
    causes="zeros",
    dtype=torch.bfloat16,
)
