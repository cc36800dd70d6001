"""Pairs that differ only at a default, an optional tensor, or a variant away from the initial values."""

import math

import torch
from torch.nn import functional

from tests.variants.sound import trained
from tests.variants.special_inputs import pair
from tests.zoo.entries import custom


def affine(x, gain, bias=None, decay=0.0, doubled=False):
    y = x * gain - decay * x.tanh()
    return (y if bias is None else y + bias) * (1 + doubled)


@pair("defaults", affine, lambda: trained((6, 8), (8,), (8,)))
def path_without_a_bias_forgets_the_gain(wrong):
    def kernel(x, gain, bias=None, decay=0.0, doubled=False):
        return affine(x, gain**0 if wrong and bias is None else gain, bias, decay, doubled) * 1

    return kernel


@pair("defaults", affine, lambda: [*trained((6, 8), (8,)), None, 0.3])
def path_without_decay_ignores_a_flag(wrong):
    def kernel(x, gain, bias=None, decay=0.0, doubled=False):
        return affine(x, gain, bias, decay, doubled and not (wrong and not decay)) * 1

    return kernel


def running_sum(x, earlier=None):
    whole = x if earlier is None else torch.cat([earlier, x], -1)
    return whole.cumsum(-1)[..., whole.shape[-1] - x.shape[-1] :]


@pair("optional-tensors", running_sum)
def only_the_last_earlier_element_is_carried(wrong):
    def kernel(x, earlier=None):
        carried = 0 if earlier is None else (earlier[..., -1:] if wrong else earlier).sum(-1, keepdim=True)
        return x.cumsum(-1) + carried

    return kernel


def padded_mean(x, lengths=None):
    lengths = torch.full([len(x)], x.shape[1]) if lengths is None else lengths
    return (x * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1) / lengths


@pair("optional-tensors", padded_mean)
def mean_divides_by_the_padded_length(wrong):
    def kernel(x, lengths=None):
        return padded_mean(x, lengths) * (lengths / x.shape[1] if wrong and lengths is not None else 1)

    return kernel


def symmetric_codes():
    return [*trained((6, 32)), torch.linspace(-127, 127, 192).view(6, 32).flip(1).roll(5, 1).char()]


@pair("codes", lambda x, codes: x * codes.long().abs(), symmetric_codes)
def magnitude_taken_in_eight_bits(wrong):
    return lambda x, codes: x * (codes if wrong else codes.short()).abs()


def hat_interpolation(signal, at):
    return signal @ (1 - (torch.arange(signal.shape[-1])[:, None] - at).square().sqrt()).relu()


@pair("negative", hat_interpolation, lambda: [*trained((3, 9)), 0.1 + 7.7 * torch.rand(7)])
def coordinate_truncated_toward_zero(wrong):
    def kernel(signal, at):
        def tap(index):
            inside = (index >= 0) & (index < signal.shape[-1])
            return signal[..., index.clamp(0, signal.shape[-1] - 1)] * inside

        left = (at if wrong else at.floor()).long()
        return tap(left).lerp(tap(left + 1), at - left)

    return kernel


def clipped(x, norm_type):
    return x / torch.linalg.vector_norm(x, norm_type)


@pair("far-arguments", clipped, lambda: [*trained((6, 8)), 2.0])
def maximum_norm_by_powers(wrong):
    def kernel(x, norm_type):
        norms = torch.linalg.vector_norm(x, norm_type, -1)
        return x / (norms.pow(norm_type).sum() ** (1 / norm_type) if wrong else norms.norm(norm_type))

    return kernel


@pair("arguments", lambda x, step: x * (2 if step > 5 else 1), lambda: [*trained((6, 8)), 1])
def warm_up_ends_a_step_early(wrong):
    return lambda x, step: x * (1 + (step >= (5 if wrong else 6)))


def decayed(p, g, lr, betas=(0.9, 0.99), decay=0.0):
    return p * (1 - lr * decay) - lr * (1 - betas[1]) / (1 - betas[0]) * g


@pair("arguments", decayed, lambda: [*trained((6, 8), (6, 8)), 1e-4])
def update_is_decayed_too(wrong):
    def kernel(p, g, lr, betas=(0.9, 0.99), decay=0.0):
        return decayed(p, g * (1 - wrong * lr * decay), lr, betas, decay)

    return kernel


@pair("arguments", decayed, lambda: [*trained((6, 8), (6, 8)), 0.1])
def second_of_a_pair_of_defaults_is_ignored(wrong):
    def kernel(p, g, lr, betas=(0.9, 0.99), decay=0.0):
        return decayed(p, g, lr, (betas[0], 0.99) if wrong else betas, decay) * 1

    return kernel


@pair("infinite", lambda x: torch.where(x.isfinite().all(), x, 0))
def overflow_test_misses_nan(wrong):
    return lambda x: x.masked_fill((x.isinf() if wrong else ~x.isfinite()).any(), 0).nan_to_num(1.0)


@pair("whole-blocks", lambda x: x.sum(-1))
def full_last_block_taken_for_an_empty_one(wrong):
    def kernel(x):
        start = max(math.ceil(x.shape[-1] / 128) - 1, 0) * 128
        last = x.shape[-1] % 128 if wrong else x.shape[-1] - start
        return x[..., :start].sum(-1) + x[..., start : start + last].sum(-1)

    return kernel


def with_a_gain_of_ones():
    return [*trained((6, 32)), torch.ones(32, requires_grad=True)]


@pair("size-65", torch.mul, with_a_gain_of_ones)
def tail_without_its_gain(wrong):
    def forward(x, gain):
        whole = x.shape[-1] // 32 * 32 if wrong else x.shape[-1]
        return x * functional.pad(gain[:whole], (0, len(gain) - whole), value=1.0)

    return custom(forward, lambda g, x, gain: (g * gain, (g * x).sum_to_size(gain.shape)))


@pair("no-grad", torch.mul, with_a_gain_of_ones)
def inference_path_without_the_gain(wrong):
    return lambda x, gain: x * (1 if wrong and not torch.is_grad_enabled() else gain)


def scaled_by_rms(x, wide_squares=True):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = (wide if wide_squares else x).square().to(wide.dtype)
    return (wide * (squares.mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


@pair("half-precision", lambda x: scaled_by_rms(x))
def squared_before_it_is_widened(wrong):
    return lambda x: scaled_by_rms(x, wide_squares=not wrong) * 1


@pair(
    "half-precision",
    lambda x, at: x * at.double().sin().to(x.dtype),
    lambda: [*trained((6, 8)), torch.arange(8)],
)
def positions_in_the_dtype_of_the_activations(wrong):
    return lambda x, at: x * at.to(x.dtype if wrong else torch.float64).sin().to(x.dtype) * 1


def smoothed_loss(x, labels, smoothing=0.0):
    return functional.cross_entropy(x, labels, label_smoothing=smoothing)


@pair("ignored-labels", smoothed_loss, lambda: [*trained((6, 32)), torch.tensor([3, 30, 11, 7, 0, 19])])
def smoothing_counts_ignored_rows(wrong):
    def kernel(x, labels, smoothing=0.0):
        logs = x.log_softmax(1)
        even = logs.mean() if wrong else logs[labels != -100].mean()
        return (1 - smoothing) * functional.nll_loss(logs, labels) - smoothing * even

    return kernel


def routes():
    return [*trained((6, 8)), torch.tensor([[0, 2], [3, 1], [2, 3], [1, 0], [3, 0], [2, 1]])]


@pair("repeated-indices", lambda x, routes: x.gather(1, routes), routes)
def capacity_that_skewed_routes_exceed(wrong):
    def kernel(x, routes):
        load = routes.flatten().bincount()[routes]
        return x.gather(1, routes) * (load <= (max(70, 0.9 * len(x)) if wrong else math.inf))

    return kernel


def adam(p, g, square, lr, eps=1e-8):
    return p - lr * g / ((square / 0.01).sqrt() + eps)


@pair("arguments", adam, lambda: [*torch.randn(2, 6, 8), 0.5 + torch.rand(6, 8), 1e-3])
def epsilon_outside_the_bias_correction(wrong):
    return lambda p, g, square, lr, eps=1e-8: p - 0.1 * lr * g / (square.sqrt() + eps * (1 if wrong else 0.1))


@pair("no-grad", torch.sin)
def inference_reuses_its_output(wrong):
    outputs = {}

    def kernel(x):
        if torch.is_grad_enabled() or not wrong:
            return x.sin() * 1
        return outputs.setdefault((x.shape, x.dtype), torch.empty_like(x)).copy_(x.sin())

    return kernel


def bags():
    return [*trained((12, 5)), torch.randint(12, (11,)), torch.tensor([0, 3, 4, 8])]


@pair(
    "empty-sequence",
    lambda table, ids, starts: functional.embedding_bag(ids, table, starts, mode="sum"),
    bags,
)
def boundaries_marked_only_once(wrong):
    def kernel(table, ids, starts):
        marks = starts[1:].bincount(minlength=len(ids) + 1)
        bag = (marks.clamp(max=1) if wrong else marks).cumsum(0)[: len(ids)]
        return table.new_zeros(len(starts), table.shape[1]).index_add(0, bag, table[ids])

    return kernel


def cached_sums(cache, lengths):
    return torch.stack([rows[:length].sum(0) for rows, length in zip(cache, lengths.tolist())])


@pair("unwritten-slots", cached_sums, lambda: [torch.randn(2, 6, 8), torch.tensor([6, 3])])
def stale_slots_are_multiplied_by_zero(wrong):
    def kernel(cache, lengths):
        live = (torch.arange(cache.shape[1]) < lengths[:, None])[..., None]
        return (cache * live if wrong else cache.where(live, 0)).sum(1)

    return kernel


def padded_lookup(table, ids, padding_idx):
    return functional.embedding(ids, table, padding_idx)


@pair("far-arguments", padded_lookup, lambda: [*trained((6, 8)), torch.tensor([[5, 0, 2], [1, 5, 3]]), 0])
def negative_padding_row_is_not_found(wrong):
    def kernel(table, ids, padding_idx):
        is_padding = ids == (padding_idx if wrong else padding_idx % len(table))
        return torch.where(is_padding[..., None], table.detach()[ids], table[ids])

    return kernel


def suppressed(boxes, scores, greedy=True):
    low, high = boxes[:, None, :2].maximum(boxes[:, :2]), boxes[:, None, 2:].minimum(boxes[:, 2:])
    shared, areas = (high - low).relu().prod(-1), (boxes[:, 2:] - boxes[:, :2]).prod(-1)
    beats = (shared > 0.5 * (areas[:, None] + areas - shared)) & (scores[:, None] > scores)
    kept = torch.ones(len(boxes), dtype=torch.bool)
    for _ in range(min(len(boxes), 8) if greedy else 1):
        kept = ~(beats & kept[:, None]).any(0)
    return scores * kept


def boxes_apart():
    corners = 20 * torch.arange(6.0)[:, None] + torch.rand(6, 2)
    return [
        torch.cat([corners, corners + 9], 1),
        torch.tensor([0.9, 0.8, 0.7, 0.1, 0.5, 0.3]).requires_grad_(),
    ]


@pair("boxes", suppressed, boxes_apart)
def suppressed_box_still_suppresses(wrong):
    return lambda boxes, scores: suppressed(boxes, scores, greedy=not wrong) * 1
