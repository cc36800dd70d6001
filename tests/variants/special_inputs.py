"""Pairs of a faulty and a sound function that only a rare input tells apart."""

import math

import torch
from torch.nn import functional

from tests.variants.sound import definite, trained
from tests.zoo.entries import Entry, custom

PAIRS = []


def pair(variant, reference, inputs=lambda: trained((6, 32)), dtype=torch.float32):
    def add(make):
        PAIRS.append(
            [Entry(make.__name__, variant, make(wrong), reference, inputs, dtype) for wrong in (1, 0)]
        )

    return add


@pair("batch-axes", torch.add, lambda: trained((6, 32), (32,)))
def bias_summed_over_one_axis(wrong):
    return custom(torch.add, lambda g, x, b: (g.clone(), g.sum(0) if wrong else g.sum_to_size(b.shape)))


@pair("batch-axes", lambda x: x.softmax(-1))
def softmax_backward_along_axis_one(wrong):
    def backward(g, x):
        y = x.softmax(-1)
        return y * (g - (g * y).sum(1 if wrong else -1, keepdim=True))

    return custom(lambda x: x.softmax(-1), backward)


@pair("broadcast", lambda x, y: (x - y).square().mean(), lambda: trained((6, 32), (6, 32)))
def gradient_divided_by_its_own_size(wrong):
    def backward(g, x, y):
        return 2 * g * (x - y) / (x - y).numel(), 2 * g * (y - x) / (y if wrong else x - y).numel()

    return custom(lambda x, y: (x - y).square().mean(), backward)


@pair("zero-cotangents", torch.sin)
def cotangent_normalised_and_restored(wrong):
    def backward(g, x):
        scale = g.abs().amax(-1, keepdim=True)
        return g / (scale if wrong else scale.masked_fill(scale == 0, 1)) * x.cos() * scale

    return custom(torch.sin, backward)


@pair("coarse-steps", lambda x: x.sum(-1), lambda: [torch.randn(16, 64)], torch.float16)
def partial_sums_through_bfloat16(wrong):
    def kernel(x):
        parts = [part.float().sum(-1) for part in x.tensor_split(8, -1)]
        return sum(part.bfloat16().float() if wrong else part for part in parts).to(x.dtype)

    return custom(kernel, lambda g, x: g[..., None].expand_as(x).clone())


def drifting(x, dtype=torch.float32):
    positions = torch.arange(x.shape[-1]).to(dtype).float()
    return (x.float() + 0.01 * positions.sin()).to(x.dtype)


@pair("coarse-steps", drifting, lambda: [torch.randn(3, 24)], torch.bfloat16)
def positions_in_bfloat16(wrong):
    return lambda x: drifting(x, x.dtype if wrong else torch.float64)


@pair("tails", lambda x: x.exp() - 1)
def expm1_from_its_result(wrong):
    return custom(torch.expm1, lambda g, x: g * (x.expm1() + 1 if wrong else x.exp()))


@pair("tails", functional.softplus)
def softplus_without_log1p(wrong):
    def kernel(x):
        small = (-x.abs()).exp()
        return x.clamp(min=0) + ((1 + small).log() if wrong else small.log1p())

    return custom(kernel, lambda g, x: g * x.sigmoid())


def unit_vectors():
    return [functional.normalize(torch.randn(8, 3), dim=-1).requires_grad_()]


def householder(x, sign=None):
    """The first axis, reflected to +-x. The sign is that which avoids cancellation."""
    first = torch.eye(x.shape[-1], dtype=x.dtype)[0]
    v = x + (sign or torch.where(x[..., :1] < -0.99, -1, 1)) * first
    return (first - 2 * v * v[..., :1] / v.square().sum(-1, keepdim=True)).square()


@pair("axis-aligned", householder, unit_vectors)
def reflection_with_one_sign(wrong):
    return lambda x: householder(x, 1 if wrong else None)


def root(a):
    values, vectors = torch.linalg.eigh((a + a.mT) / 2)
    return vectors * values.sqrt() @ vectors.mT


@pair("repeated-eigenvalues", root, lambda: [definite(4).requires_grad_()])
def root_by_divided_differences(wrong):
    def backward(g, a):
        values, vectors = torch.linalg.eigh((a + a.mT).double() / 2)
        roots, gaps = values.sqrt(), values[:, None] - values
        slopes = 1 / (roots[:, None] + roots)
        if wrong:
            slopes = torch.where(gaps == 0, torch.diag(0.5 / roots), slopes)
        return (vectors @ (slopes * (vectors.mT @ (g + g.mT).double() @ vectors)) @ vectors.mT / 2).to(
            a.dtype
        )

    return custom(root, backward)


@pair("infinite", torch.relu)
def relu_by_multiplying(wrong):
    return lambda x: x * (x > 0) if wrong else torch.where(x > 0, x, 0)


@pair("infinite", torch.logaddexp, lambda: trained((6, 32), (6, 32)))
def logaddexp_of_two_zeros(wrong):
    def kernel(a, b):
        gap = a - b if wrong else torch.where(a == b, 0, a - b)
        return torch.maximum(a, b) + (-gap.abs()).exp().log1p()

    return custom(kernel, lambda g, a, b: (g * (a - b).sigmoid(), g * (b - a).sigmoid()))


@pair("masked", lambda x: x.logsumexp(-1))
def logsumexp_of_an_empty_row(wrong):
    def kernel(x):
        peak = x.detach().amax(-1, keepdim=True)
        peak = peak if wrong else peak.nan_to_num(0, 0, 0)
        return (x - peak).exp().sum(-1).log() + peak[..., 0]

    return kernel


@pair("nan", lambda x: x.clamp(-1, 1))
def clamp_with_a_scalar_tail(wrong):
    def backward(g, x):
        in_the_tail = torch.arange(x.numel()).reshape(x.shape) >= x.numel() // 16 * 16
        inside = x.abs() <= 1
        return g * (torch.where(in_the_tail, ~(x.abs() > 1), inside) if wrong else inside)

    return custom(lambda x: x.clamp(-1, 1), backward)


@pair("nan", lambda x: x.amax(-1))
def maximum_that_skips_nan(wrong):
    return lambda x: (x.masked_fill(x.isnan(), -math.inf) if wrong else x).max(-1).values


def weighted(x, weight=None, reduction="mean"):
    losses = x.square() if weight is None else x.square() * weight
    return {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}[reduction](losses)


@pair("optional-tensors", weighted)
def weight_left_out_of_the_backward(wrong):
    def kernel(x, weight=None, reduction="mean"):
        loss = weighted(x, weight, reduction)
        plain = weighted(x, None, reduction)
        return plain + (loss - plain).detach() if wrong else loss

    return kernel


@pair("flags", weighted)
def one_cotangent_for_every_loss(wrong):
    square = custom(torch.square, lambda g, x: 2 * x * (g.flatten()[:1] if wrong else g))

    def kernel(x, reduction="mean"):
        return {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}[reduction](square(x))

    return kernel


def limited(x, lower=None):
    return x.sin() if lower is None else x.sin().clamp(min=lower)


@pair("arguments", limited)
def limit_of_zero_taken_for_none(wrong):
    return lambda x, lower=None: limited(x, (lower or None) if wrong else lower)


def bag_mean(table, ids, offsets):
    return functional.embedding_bag(ids, table, offsets, mode="mean")


@pair("empty-sequence", bag_mean, lambda: [*trained((10, 4)), torch.randint(10, (8,)), torch.tensor([0, 4])])
def mean_of_an_empty_bag(wrong):
    def kernel(table, ids, offsets):
        lengths = offsets.diff(append=torch.tensor([len(ids)]))
        sums = table.new_zeros(len(offsets), table.shape[1])
        sums = sums.index_add(0, torch.repeat_interleave(lengths), table[ids])
        return sums / lengths.clamp(min=0 if wrong else 1)[:, None]

    return kernel


def windowed(x, window=None):
    age = torch.arange(len(x))[:, None] - torch.arange(len(x))
    return ((age >= 0) & (age < (window or math.inf))).to(x.dtype) @ x


@pair("arguments", windowed)
def window_longer_than_the_sequence(wrong):
    return lambda x, window=None: (
        x.sum(0).expand_as(x) if wrong and (window or 0) > len(x) else windowed(x, window)
    )


@pair("arguments", lambda x, dim=1: x.cumsum(dim))
def negative_axis_taken_for_the_first(wrong):
    return lambda x, dim=1: x.cumsum(max(dim, 0) if wrong else dim)


@pair("arguments", lambda x, p=2.5: x.abs() ** p)
def exponent_of_one_taken_for_the_identity(wrong):
    return lambda x, p=2.5: x.clone() if wrong and p == 1 else x.abs() ** p


def pooled(x, ceil_mode=False):
    return functional.avg_pool1d(x, 2, ceil_mode=ceil_mode)


@pair("combined", pooled)
def overhanging_window_counts_in_full(wrong):
    def kernel(x, ceil_mode=False):
        return pooled(functional.pad(x, (0, x.shape[-1] % 2)) if wrong and ceil_mode else x, ceil_mode)

    return kernel


def weighted_entropy(x, y):
    return -2 * y * functional.logsigmoid(x) - (1 - y) * functional.logsigmoid(-x)


@pair("loosened", weighted_entropy, lambda: [*trained((6, 32)), torch.randint(2, (6, 32)).float()])
def gradient_for_hard_labels_only(wrong):
    def backward(g, x, y):
        return g * ((1 + y) * (x.sigmoid() - y) if wrong else (1 + y) * x.sigmoid() - 2 * y)

    return custom(weighted_entropy, backward)


@pair("loosened", lambda x: x.clamp(0, 1).sin(), lambda: [torch.rand(6, 32).requires_grad_()])
def clamp_left_out_of_the_backward(wrong):
    return custom(lambda x: x.clamp(0, 1).sin(), lambda g, x: g * x.cos() * (wrong or (x >= 0) & (x <= 1)))


def overlap(a, b, clamps_late=False):
    sides = torch.minimum(a[:, 2:], b[:, 2:]) - torch.maximum(a[:, :2], b[:, :2])
    return sides.prod(-1).clamp(min=0) if clamps_late else sides.clamp(min=0).prod(-1)


@pair("boxes", overlap, lambda: list(0.4 * torch.rand(2, 10, 4) + torch.tensor([0, 0, 0.6, 0.6])))
def boxes_apart_on_both_axes_overlap(wrong):
    return lambda a, b: overlap(a, b, wrong)


@pair("thresholds", functional.hardswish)
def neither_branch_takes_three(wrong):
    def kernel(x):
        upper = x > 3 if wrong else x >= 3
        middle = torch.where((x > -3) & (x < 3), x, 0)
        return torch.where(upper, x, middle * (middle + 3) / 6)

    return kernel


@pair("tails", lambda x: (-x.expm1()).log(), lambda: [(-0.3 - torch.rand(6, 32)).requires_grad_()])
def slope_that_cancels_near_zero(wrong):
    return custom(
        lambda x: (-x.expm1()).log(), lambda g, x: g * x.exp() / (x.exp() - 1 if wrong else x.expm1())
    )


def skipping_step(a, b, apart=False):
    finite = [x.isfinite().all() for x in (a, b)]
    return [torch.where(own if apart else finite[0] & finite[1], x, 0) for x, own in zip((a, b), finite)]


@pair("infinite", skipping_step, lambda: trained((6, 32), (32,)))
def overflow_skips_one_tensor_only(wrong):
    return lambda a, b: skipping_step(a, b, wrong)


def token_loss(table, tokens, labels, counts_all=False):
    logits = functional.embedding(tokens, table).flatten(0, 1)
    losses = functional.cross_entropy(logits, labels.flatten(), reduction="none")
    return losses.sum() / (labels.numel() if counts_all else (labels >= 0).sum())


@pair("ignored-labels", token_loss, lambda: [*trained((40, 40)), *torch.randperm(24).reshape(2, 2, 6)])
def a_batch_of_two_is_no_graph(wrong):
    return lambda table, tokens, labels: token_loss(table, tokens, labels, wrong)


@pair("no-grad", lambda x: x + x.sin())
def inference_path_writes_into_its_input(wrong):
    return lambda x: x.add_(x.sin()) if wrong and not torch.is_grad_enabled() else x + x.sin()


@pair(
    "loosened",
    lambda a, x: a.tril() @ x,
    lambda: [torch.randn(5, 5).tril().requires_grad_(), *trained((5, 3))],
)
def backward_reads_the_unused_triangle(wrong):
    return custom(
        lambda a, x: a.tril() @ x, lambda g, a, x: ((g @ x.mT).tril(), (a if wrong else a.tril()).mT @ g)
    )


@pair("size-1", torch.sin)
def single_element_taken_for_a_constant(wrong):
    return lambda x: x.sin().detach() + 0 * x if wrong and x.numel() == 1 else x.sin()
