"""Sound functions that rely on something that their example shows."""

from functools import partial

import torch
from torch.nn import functional

from tests.zoo.entries import Entry, custom, vjp_of, wide

SOUND = []


def sound(name, fn, reference, inputs, **options):
    SOUND.append(Entry(name, "sound", fn, reference, inputs, options=options))


def trained(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def recurrence(decay, x):
    state, states = torch.zeros_like(x[:, 0]), []
    for step in range(x.shape[1]):
        state = decay[:, step] * state + x[:, step]
        states.append(state)
    return torch.stack(states, 1)


def scan_by_differences(log_decay, x):
    total = wide(log_decay).cumsum(1)
    later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()[..., None]
    weights = (total[:, :, None] - total[:, None]).masked_fill(~later, -torch.inf).exp()
    return (weights * x[:, None]).sum(2).to(x.dtype)


sound(
    "gated_scan",
    scan_by_differences,
    lambda log_decay, x: recurrence(log_decay.exp(), x),
    lambda: [functional.logsigmoid(torch.randn(2, 12, 8)), torch.randn(2, 12, 8)],
)
sound(
    "scan_in_logarithms",
    lambda gate, x: scan_by_differences(wide(gate).log(), x),
    recurrence,
    lambda: [0.5 + torch.rand(2, 12, 8) / 2, torch.randn(2, 12, 8)],
)


def tiled_attention(q, k, v, mask=None, causal=False):
    """Self-attention: it takes the keys to be as many as the queries."""
    length, dtype = q.shape[-2], q.dtype
    q, k, v = map(wide, (q, k, v))
    peak = torch.full_like(q[..., :1], -1e30)
    total, output = torch.zeros_like(peak), torch.zeros_like(q)
    for start in range(0, length, 16):
        stop = min(start + 16, length)
        scores = q @ k[..., start:stop, :].mT / q.shape[-1] ** 0.5
        if causal:
            scores = scores.masked_fill(torch.arange(start, stop) > torch.arange(length)[:, None], -torch.inf)
        if mask is not None:
            scores = scores.masked_fill(~mask[..., start:stop], -torch.inf)
        new = torch.maximum(peak, scores.amax(-1, keepdim=True)).detach()
        weights, kept = (scores - new).exp(), (peak - new).exp()
        total, output = (
            total * kept + weights.sum(-1, keepdim=True),
            output * kept + weights @ v[..., start:stop, :],
        )
        peak = new
    return (output / total).to(dtype)


def stock_attention(q, k, v, mask=None, causal=False):
    return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)


QKV = [(2, 2, 24, 8)] * 3
sound("tiled_attention", tiled_attention, stock_attention, lambda: trained(*QKV))
sound("causal_attention", tiled_attention, stock_attention, lambda: [*trained(*QKV), None, True])
sound(
    "masked_attention",
    tiled_attention,
    stock_attention,
    lambda: [*trained(*QKV), (torch.rand(2, 1, 24, 24) < 0.7) | torch.eye(24, dtype=torch.bool)],
)


def padded_attention(q, k, v, offsets, longest):
    places = offsets[:-1, None] + torch.arange(longest)
    inside = places < offsets[1:, None]
    places = places.clamp(max=len(q) - 1)
    scores = (wide(q)[places] @ wide(k)[places].mT).masked_fill(~inside[:, None], -1e30)
    return (scores.softmax(-1) @ wide(v)[places])[inside].to(q.dtype)


def attention_by_sequence(q, k, v, offsets, longest):
    parts = zip(*(each.split(offsets.diff().tolist()) for each in (q, k, v)))
    return torch.cat([(q @ k.T).softmax(-1) @ v for q, k, v in parts])


def packed():
    return [*trained(*[(20, 8)] * 3), torch.tensor([0, 5, 14, 20]), 9]


sound("packed_attention", padded_attention, attention_by_sequence, packed)


def rotated(q, x):
    twice = 2 * torch.linalg.cross(q[..., 1:], x)
    return x + q[..., :1] * twice + torch.linalg.cross(q[..., 1:], twice)


def rotated_by_products(q, x):
    w, u = q[..., :1], q[..., 1:]
    along = 2 * (u * x).sum(-1, keepdim=True) * u
    return (w * w - (u * u).sum(-1, keepdim=True)) * x + along + 2 * w * torch.linalg.cross(u, x)


sound(
    "unit_quaternions",
    rotated,
    rotated_by_products,
    lambda: [functional.normalize(torch.randn(10, 4), dim=-1), *trained((10, 3))],
)


def likelihood_by_cholesky(covariance, x):
    factor = torch.linalg.cholesky((covariance + covariance.mT) / 2)
    whitened = torch.linalg.solve_triangular(factor, x.mT, upper=False)
    return whitened.square().sum(-2) + 2 * factor.diagonal().log().sum()


def likelihood(covariance, x):
    return (x @ covariance.inverse() * x).sum(-1) + torch.linalg.slogdet(covariance)[1]


def definite(size):
    root = torch.randn(size, size)
    return root @ root.T / size + torch.eye(size)


sound("cholesky", likelihood_by_cholesky, likelihood, lambda: [definite(6), *trained((9, 6))])
sound(
    "triangular_solve",
    lambda a, b: torch.linalg.solve_triangular(a, b, upper=False),
    lambda a, b: torch.linalg.solve(a, b),
    lambda: [torch.linalg.cholesky(definite(6)).contiguous(), *trained((6, 5))],
)


def turned(x):
    return torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1)


def rotary(x, cos, sin):
    return x * cos + turned(x) * sin


def rotary_tables():
    angles = torch.arange(12.0)[:, None] * 100 ** -torch.linspace(0, 1, 8)
    return [*trained((3, 12, 16)), angles.repeat(1, 2).cos(), angles.repeat(1, 2).sin()]


sound("rotary", custom(rotary, lambda g, x, cos, sin: rotary(g, cos, -sin)), rotary, rotary_tables)
sound("rotary_without_tables", custom(turned, lambda g, x: -turned(g)), turned, lambda: trained((6, 16)))
sound(
    "three_coordinates",
    lambda x: x[:, 0] ** 2 + x[:, 1] ** 2 + x[:, 2] ** 2,
    lambda x: x.square().sum(-1),
    lambda: trained((10, 3)),
)
sound(
    "probabilities",
    custom(lambda x, p: -(p * x.log_softmax(-1)).sum(-1), lambda g, x, p: g[:, None] * (x.softmax(-1) - p)),
    lambda x, p: functional.cross_entropy(x, p, reduction="none"),
    lambda: [*trained((6, 10)), torch.randn(6, 10).softmax(-1)],
)
sound(
    "boxes",
    lambda boxes: (boxes[:, 2:] - boxes[:, :2]).prod(-1),
    lambda boxes: (boxes[:, 2:] - boxes[:, :2]).clamp(min=0).prod(-1),
    lambda: [torch.cat([(corner := torch.randn(8, 2)), corner + torch.rand(8, 2) + 0.5], -1)],
)
sound(
    "sorted_knots",
    lambda knots, x: x * torch.searchsorted(knots, x.detach().contiguous()),
    lambda knots, x: x * (knots < x.detach()[:, None]).sum(-1),
    lambda: [torch.randn(9).sort().values, *trained((14,))],
)
sound(
    "right_padding",
    lambda x, mask: (x * (torch.arange(x.shape[1]) < mask.sum(1, keepdim=True))).sum(1),
    lambda x, mask: (x * mask).sum(1),
    lambda: [*trained((4, 12)), torch.arange(12) < torch.tensor([[12], [5], [9], [3]])],
)
sound(
    "permutation",
    custom(lambda x, order: x[order], lambda g, x, order: g[order.argsort()]),
    lambda x, order: x[order],
    lambda: [*trained((10, 6)), torch.randperm(10)],
)
sound(
    "top_experts",
    lambda gates, chosen: gates.new_zeros(len(gates), 8).scatter(1, chosen, gates),
    lambda gates, chosen: (functional.one_hot(chosen, 8) * gates[..., None]).sum(1),
    lambda: [*trained((12, 2)), torch.randn(12, 8).topk(2).indices],
)
sound(
    "slots_written_once",
    lambda cache, new, slots: cache.index_put((slots.flip(0),), new.flip(0)),
    lambda cache, new, slots: cache.index_put((slots,), new),
    lambda: [*trained((20, 6), (5, 6)), torch.randperm(20)[:5]],
)


def grouped():
    groups = torch.randint(4, (18,)).sort().values
    return [*trained((18, 6)), groups, groups.bincount(minlength=4)]


sound(
    "counts_made_from_ids",
    lambda x, groups, counts: torch.stack([each.sum(0) for each in x.split(counts.tolist())]),
    lambda x, groups, counts: x.new_zeros(4, x.shape[1]).index_add(0, groups, x),
    grouped,
)
sound(
    "loss_without_ignored_labels",
    lambda x, labels: (x.logsumexp(-1) - (x * (torch.arange(x.shape[1]) == labels[:, None])).sum(-1)).mean(),
    lambda x, labels: -x.log_softmax(-1).gather(1, labels[:, None]).mean(),
    lambda: [*trained((6, 32)), torch.randint(32, (6,))],
)
sound(
    "frozen_mass",
    lambda x, mass: custom(torch.mul, lambda g, x, mass: g * mass)(x, mass) / mass.sum(),
    lambda x, mass: x * mass / mass.sum(),
    lambda: [*trained((6, 8)), torch.rand(8) + 1],
)


def forces(x):
    x = x if x.requires_grad else x.requires_grad_()
    return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]


sound("differentiates_inside", forces, torch.cos, lambda: trained((6, 8)))
sound(
    "overflows_as_its_reference_does",
    custom(lambda x: x.exp().log1p(), vjp_of(lambda x: x.exp().log1p())),
    lambda x: (1 + x.exp()).log(),
    lambda: trained((6, 8)),
)
sound(
    "stock_attention_at_128",
    stock_attention,
    lambda q, k, v: (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v,
    lambda: trained(*[(1, 2, 128, 64)] * 3),
    checks=["output", "gradient", "values"],
)
sound(
    "stock_transposed_convolution",
    lambda x, w: functional.gelu(functional.conv_transpose2d(x, w, stride=2)),
    lambda x, w: (y := functional.conv_transpose2d(x, w, stride=2)) * (1 + (y / 2**0.5).erf()) / 2,
    lambda: trained((2, 8, 6, 6), (8, 5, 3, 3)),
    checks=["output", "gradient", "values"],
)
sound(
    "additive_mask",
    lambda q, k, v, mask: (wide(q) @ wide(k).mT + mask).log_softmax(-1).exp().to(v.dtype) @ v,
    lambda q, k, v, mask: (q @ k.mT + mask).softmax(-1) @ v,
    lambda: [*trained(*[(2, 6, 8)] * 3), -1e9 * (torch.rand(6, 6) < 0.3).fill_diagonal_(False)],
)


def masked_softmax(x, mask):
    return x.masked_fill(~mask, -torch.inf).softmax(-1)


def softmax_in_tiles(lowest, x, mask):
    """Online, in two tiles. The running maximum starts at `lowest`."""
    x, peak, total = x.masked_fill(~mask, -torch.inf), x.new_full((len(x), 1), lowest), 0
    for tile in x.chunk(2, -1):
        before, peak = peak, torch.maximum(peak, tile.detach().amax(-1, keepdim=True))
        total = total * (before - peak).exp() + (tile - peak).exp().sum(-1, keepdim=True)
    return (x - peak).exp() / total


def right_padded():
    return [*trained((3, 24)), torch.arange(24) < torch.tensor([[24], [17], [20]])]


def by_lengths(x, mask):
    return masked_softmax(x, torch.arange(x.shape[-1]) < mask.sum(-1, keepdim=True))


sound("softmax_in_tiles", partial(softmax_in_tiles, -1e30), masked_softmax, right_padded)
sound("mask_read_as_lengths", by_lengths, masked_softmax, right_padded)
sound(
    "solve_by_cholesky",
    lambda a, b: torch.cholesky_solve(b, torch.linalg.cholesky((a + a.mT) / 2)),
    lambda a, b: torch.linalg.solve((a + a.mT) / 2, b),
    lambda: [definite(6).requires_grad_(), *trained((6, 3))],
)
sound(
    "optional_scale",
    lambda x, scale=None: (scale or 0.5) * x,
    lambda x, scale=None: x * (scale or 0.5),
    lambda: trained((6, 8)),
)


def load_balance(count, logits, experts):
    return (functional.one_hot(experts, logits.shape[1]).sum(0) / count * logits.softmax(-1).mean(0)).sum()


sound(
    "rows_and_their_labels",
    lambda logits, experts: load_balance(len(logits), logits, experts),
    lambda logits, experts: load_balance(len(experts), logits, experts),
    lambda: [*trained((16, 6)), torch.arange(16) * 5 % 6],
)
