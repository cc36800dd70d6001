"""Faults that a coincidence in the example hides, each made by one switch in a sound function."""

from functools import partial

import torch
from torch.nn import functional

from tests.variants.sound import trained
from tests.zoo.entries import Entry, custom, vjp_of, wide

HIDDEN, MENDED = [], []


def pair(variant, name, fn, reference, inputs, dtype=torch.float32):
    HIDDEN.append(Entry(name, variant, partial(fn, True), reference, inputs, dtype))
    MENDED.append(Entry(f"{name}_mended", "sound", partial(fn, False), reference, inputs, dtype))


def causal(wrong, q, k, v):
    rows, columns = q.shape[-2], k.shape[-2]
    seen = torch.arange(columns) <= torch.arange(rows)[:, None] + (0 if wrong else columns - rows)
    return functional.scaled_dot_product_attention(q, k, v, seen)


def plain_causal(q, k, v):
    seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(k.shape[-2] - q.shape[-2])
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~seen, -torch.inf).softmax(-1) @ v


pair("unequal-sizes", "causal_from_the_top_left", causal, plain_causal, lambda: trained(*[(12, 8)] * 3))


def shared_heads(wrong, q, k):
    heads = torch.arange(len(q))
    return q @ k[heads % len(k) if wrong else heads // (len(q) // len(k))].mT


def plain_shared_heads(q, k):
    return q @ k.repeat_interleave(len(q) // len(k), 0).mT


pair("unequal-sizes", "heads_by_modulo", shared_heads, plain_shared_heads, lambda: trained(*[(4, 6, 8)] * 2))
pair(
    "size-ratios",
    "one_shared_head_by_modulo",
    shared_heads,
    plain_shared_heads,
    lambda: trained((4, 6, 8), (1, 6, 8)),
)


def paged_sum(wrong, cache, lengths):
    pages = (lengths + 7) // 8
    last = lengths % 8 if wrong else lengths - 8 * (pages - 1)
    return (cache * (torch.arange(cache.shape[1]) < (8 * (pages - 1) + last)[:, None])).sum(1)


pair(
    "boundaries",
    "full_last_page",
    paged_sum,
    lambda cache, lengths: (cache * (torch.arange(cache.shape[1]) < lengths[:, None])).sum(1),
    lambda: [*trained((3, 32)), torch.tensor([13, 27, 5])],
)


def embedding(wrong, table, ids):
    def backward(g, table, ids):
        return torch.zeros_like(table).index_put((ids,), g, accumulate=not wrong)

    return custom(lambda table, ids: table[ids], backward)(table, ids)


pair(
    "repeated-indices",
    "embedding_stores",
    embedding,
    lambda table, ids: functional.embedding(ids, table),
    lambda: [*trained((100, 8)), torch.randperm(100)[:30].view(3, 10)],
)


def sampled(wrong, image, points):
    corner = points.detach().long() if wrong else points.detach().floor().long()
    total = 0
    for step in torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]):
        at, limit = corner + step, torch.tensor(image.shape[1:])
        weight = torch.where(step == 1, points - corner, 1 - points + corner).prod(-1)
        inside = ((at >= 0) & (at < limit)).all(-1)
        total = total + image[:, at[:, 0] * inside, at[:, 1] * inside] * weight * inside
    return total


pair(
    "outside",
    "coordinates_truncated",
    sampled,
    lambda image, points: sampled(False, image, points),
    lambda: [*trained((2, 7, 9)), 0.2 + 5.5 * torch.rand(12, 2)],
)
pair(
    "equal-sizes",
    "cross_along_the_first_three",
    lambda wrong, a, b: torch.linalg.cross(a, b, dim=a.shape.index(3) if wrong else -1),
    torch.linalg.cross,
    lambda: trained((10, 3), (10, 3)),
)


def quantised(wrong, x, step):
    levels = (x / step).clamp(-8, 7)
    return (levels + (((levels + 0.5).floor() if wrong else levels.round()) - levels).detach()) * step


pair(
    "halves",
    "rounds_half_up",
    quantised,
    lambda x, step: quantised(False, x, step),
    lambda: [*trained((6, 32)), torch.tensor(0.23, requires_grad=True)],
)


def grouped_linear(wrong, x, packed, scales):
    weight = torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(x.dtype) - 8
    group = 16 if wrong else weight.shape[1] // scales.shape[1]
    return x @ (weight * scales[:, (torch.arange(weight.shape[1]) // group) % scales.shape[1]]).T


def plain_grouped_linear(x, packed, scales):
    weight = torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(x.dtype) - 8
    return x @ (weight.view(*scales.shape, -1) * scales[..., None]).flatten(1).T


pair(
    "linked-sizes",
    "fixed_group_size",
    grouped_linear,
    plain_grouped_linear,
    lambda: [*trained((5, 64)), torch.randint(256, (6, 32), dtype=torch.uint8), torch.rand(6, 4)],
)


def distances(wrong, a, b):
    squares = (a[:, None] - b).square().sum(-1)
    return squares.sqrt() if wrong else torch.where(squares > 0, squares, 1).sqrt() * (squares > 0)


pair(
    "ties",
    "coincident_points",
    distances,
    lambda a, b: (a[:, None] - b).norm(dim=-1),
    lambda: trained((7, 5), (9, 5)),
)


def segment_mean(x, ids):
    sums = wide(x).new_zeros(4, x.shape[1]).index_add(0, ids, wide(x))
    return (sums / ids.bincount(minlength=4).clamp(min=1)[:, None]).to(x.dtype)


def running_segment_mean(wrong, x, ids):
    def forward(x, ids):
        sums = (x if wrong else wide(x)).new_zeros(4, x.shape[1])
        for row, at in zip(x, ids.tolist()):
            sums[at] += row
        return (wide(sums) / ids.bincount(minlength=4).clamp(min=1)[:, None]).to(x.dtype)

    return custom(forward, vjp_of(segment_mean))(x, ids)


pair(
    "repeated-indices",
    "half_accumulator",
    running_segment_mean,
    segment_mean,
    lambda: [*trained((8, 6)), torch.tensor([0, 2, 1, 3, 0, 1, 3, 2])],
    dtype=torch.bfloat16,
)


def trust_step(wrong, weight, step):
    sizes = weight.norm(), step.norm()
    usable = (sizes[1] > 0) & ((sizes[0] > 0) | wrong)
    return (weight - torch.where(usable, sizes[0] / sizes[1], 1) * step).detach()


pair(
    "zero-row", "weight_of_zeros", trust_step, partial(trust_step, False), lambda: list(torch.randn(2, 6, 8))
)


def dequantised(wrong, codes, scales):
    per_row = codes.shape[1] // 16 if wrong else scales.shape[1]
    places = torch.arange(len(codes))[:, None] * per_row + torch.arange(codes.shape[1]) // 16
    return codes * scales.flatten()[places]


pair(
    "linked-sizes",
    "ragged_last_block",
    dequantised,
    lambda codes, scales: codes * scales.repeat_interleave(16, 1)[:, : codes.shape[1]],
    lambda: [torch.randint(-9, 9, (5, 48), dtype=torch.int8), torch.rand(5, 3)],
)


def transmitted(opacity):
    return (1 - opacity).prod(-1)


def transmitted_by_division(wrong, opacity):
    def backward(g, opacity):
        return -(g * transmitted(opacity))[:, None] / (1 - opacity).clamp(min=1e-10)

    return custom(transmitted, backward if wrong else vjp_of(transmitted))(opacity)


pair("saturated", "opaque_sample", transmitted_by_division, transmitted, lambda: [0.9 * torch.rand(6, 5)])


def direction(x):
    return x / x.norm(dim=-1, keepdim=True)


def fused_direction(wrong, x):
    return custom(direction, lambda g, x: vjp_of(direction)(g, direction(x) if wrong else x))(x)


pair("unnormalised", "length_left_out", fused_direction, direction, lambda: [direction(torch.randn(10, 4))])
