"""Faults that show only at certain values, or in a narrow dtype."""

from functools import partial

import torch
from torch.nn import functional

from tests.zoo.entries import XW, XY, add, custom, rms_norm, softmax, softmax_backward, vjp_of

values, precision = partial(add, "values"), partial(add, "precision")


def row_product(x):
    return x.prod(-1)


def row_norm(x):
    return x.norm(dim=-1)


def row_max(x):
    return x.amax(-1)


def layer_norm(x):
    return functional.layer_norm(x, x.shape[-1:])


def one_pass_layer_norm(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5)


def blocked_softmax(x, start=-torch.inf):
    peak, total = x.new_full((*x.shape[:-1], 1), start), 0
    for block in x.split(64, -1):
        new_peak = torch.maximum(peak, block.amax(-1, keepdim=True))
        total = total * (peak - new_peak).exp() + (block - new_peak).exp().sum(-1, keepdim=True)
        peak = new_peak
    return (x - peak).exp() / total


def masked_log(x, mask):
    return torch.where(mask, torch.where(mask, x, 1).log(), 0)


values(
    "prod_divides_by_input",
    custom(row_product, lambda g, x: (g * x.prod(-1))[..., None] / x),
    row_product,
    causes="values",
)
values(
    "norm_of_a_zero_row",
    custom(row_norm, lambda g, x: (g / row_norm(x))[..., None] * x),
    row_norm,
    causes="values",
    alone=False,
)
values(
    "abs_divides_by_itself",
    custom(torch.abs, lambda g, x: g * x / x.abs()),
    torch.abs,
    causes="values",
    alone=False,
)
values(
    "softmax_without_max", lambda x: x.exp() / x.exp().sum(-1, keepdim=True), softmax, causes="values forward"
)
values("softplus_overflows", lambda x: x.exp().log1p(), functional.softplus, causes="values forward")
values(
    "sigmoid_gradient_overflows",
    custom(torch.sigmoid, lambda g, x: g * (-x).exp() / (1 + (-x).exp()) ** 2),
    torch.sigmoid,
    causes="values",
)
values(
    "peak_starts_at_zero",
    custom(partial(blocked_softmax, start=0.0), softmax_backward),
    softmax,
    causes="values forward",
)
values(
    "block_of_masked_values",
    custom(blocked_softmax, softmax_backward),
    softmax,
    causes="values forward",
    alone=False,
)
values("wrong_epsilon", partial(rms_norm, eps=1e-8), rms_norm, XW, "values forward factor", alone=False)
values(
    "wrong_epsilon_in_backward",
    custom(rms_norm, vjp_of(partial(rms_norm, eps=1e-5))),
    rms_norm,
    XW,
    "values factor",
)
values(
    "upper_clamp_forgotten",
    custom(functional.relu6, lambda g, x: g * (x > 0)),
    functional.relu6,
    causes="values",
)
values(
    "wrong_past_the_threshold",
    custom(functional.softplus, lambda g, x: g * x.sigmoid() * (x < 20)),
    functional.softplus,
    causes="values zeros",
)
values("variance_cancels", one_pass_layer_norm, layer_norm, causes="values forward dtype")
values(
    "nan_behind_a_mask",
    lambda x, mask: torch.where(mask, x.log(), 0),
    masked_log,
    lambda: [torch.rand(6, 32) + 0.5, torch.rand(6, 32) < 0.5],
    "values",
)
values(
    "every_tie_gets_it_all",
    custom(row_max, lambda g, x: g[..., None] * (x == row_max(x)[..., None])),
    row_max,
    causes="values",
)
values(
    "no_tie_gets_anything",
    custom(torch.maximum, lambda g, a, b: (g * (a > b), g * (b > a))),
    torch.maximum,
    XY,
    "values zeros",
)
values(
    "relu_slope_of_two_at_zero",
    custom(torch.relu, lambda g, x: g * ((x > 0) + 2.0 * (x == 0))),
    torch.relu,
    causes="values",
)


def summed_in_place(x):
    total = x.new_zeros(x.shape[:-1])
    for block in x.split(4, -1):
        total = total + block.sum(-1)
    return total


def counted_in_half(x):
    count = x.new_zeros(())
    for _ in range(x.shape[-1]):
        count += 1
    return x.sum(-1) / count


def row_sum(x):
    return x.sum(-1)


precision(
    "sum_kept_in_half",
    custom(summed_in_place, vjp_of(row_sum)),
    row_sum,
    dtype=torch.bfloat16,
    causes="dtype forward block factor",
)
precision(
    "count_kept_in_half",
    counted_in_half,
    lambda x: x.mean(-1),
    dtype=torch.bfloat16,
    causes="dtype forward factor block",
)
precision(
    "float32_through_half", lambda x: x.half().to(x.dtype).sin(), torch.sin, causes="dtype forward tf32"
)
precision(
    "saved_in_bfloat16",
    custom(torch.sin, lambda g, x: g * x.bfloat16().to(x.dtype).cos()),
    torch.sin,
    causes="dtype",
)
precision(
    "float64_in_float32",
    lambda x: x.float().sin().to(x.dtype),
    torch.sin,
    dtype=torch.float64,
    causes="dtype forward",
)
precision(
    "output_left_in_float32",
    lambda x: x.float().sin(),
    torch.sin,
    dtype=torch.float16,
    alone=False,
    causes="dtype",
)
precision(
    "square_overflows_half",
    lambda x, w: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * w,
    rms_norm,
    XW,
    "values dtype forward zeros",
    dtype=torch.float16,
)
