"""Pairs that differ only at several changes together, at another rank, or in how arguments are held."""

import torch
from torch.nn import functional

from tests.variants.sound import trained
from tests.variants.special_inputs import pair
from tests.zoo.entries import custom


def damped(x, step, dampening=0.0):
    return x * (1 if step == 1 else 1 - dampening)


@pair("combined", damped, lambda: [*trained((6, 8)), 5])
def first_step_is_damped_too(wrong):
    return lambda x, step, dampening=0.0: x - x * dampening * (wrong or step > 1)


@pair("combined", lambda x, step: x * min(step / 800, 1), lambda: [*trained((6, 8)), 5])
def warm_up_ends_early(wrong):
    return lambda x, step: x * (step / 800 if step < (100 if wrong else 800) else 1)


def pooled_rows(x, lengths, mean=False):
    total = (x * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1)
    return total / lengths.clamp(min=1) if mean else total


@pair("empty-sequence", pooled_rows, lambda: [*trained((3, 9)), torch.tensor([7, 5, 8])])
def mean_of_nothing_is_the_first_element(wrong):
    def kernel(x, lengths, mean=False):
        return pooled_rows(x, lengths.clamp(min=1) if wrong and mean else lengths, mean) * 1

    return kernel


@pair("batch-axes", lambda x: x / x.square().sum(tuple(range(1, x.ndim)), keepdim=True).sqrt())
def unit_is_only_the_last_axis(wrong):
    return lambda x: (
        functional.normalize(x, dim=-1) if wrong else functional.normalize(x.flatten(1)).view_as(x)
    )


def factored(g, rows):
    return g * (rows / rows.mean(-1, keepdim=True))[..., None] - g.mean(-2, keepdim=True)


@pair("batch-axes", factored, lambda: [*trained((6, 8)), torch.rand(6) + 0.5])
def stacked_matrices_share_one_mean(wrong):
    def kernel(g, rows):
        scale = rows / (rows.mean() if wrong else rows.mean(-1, keepdim=True))
        return scale.unsqueeze(-1) * g - g.mean(-2).unsqueeze(-2)

    return kernel


def two_dicts():
    return [dict(zip("ab", trained((4, 4), (4, 4)))), {"a": torch.randn(4, 4), "b": torch.randn(4, 4)}]


@pair("containers", lambda new, old: {key: new[key] - old[key] for key in sorted(new)}, two_dicts)
def dicts_paired_by_position(wrong):
    def kernel(new, old):
        others = old.values() if wrong else map(old.get, new)
        return {key: -(other - new[key]) for key, other in zip(new, others)}

    return kernel


def descended(params, grads):
    return [p * 1 if g is None else p - g for p, g in zip(params, grads)]


@pair("containers", descended, lambda: [trained((5,), (5,)), [torch.randn(5), torch.randn(5)]])
def gradients_move_up_past_a_missing_one(wrong):
    def kernel(params, grads):
        return descended(params, sorted(grads, key=lambda g: g is None) if wrong else grads)

    return kernel


def quantised(x):
    level = (16 * x.detach()).round()
    return level.clamp(-128, 127) / 16 + (x - x.detach()) * ((level >= -128) & (level <= 127))


@pair("thresholds", quantised)
def lowest_level_gets_no_gradient(wrong):
    def backward(g, x):
        level = (16 * x).round()
        return g * ((level + (0 if wrong else 0.5)).abs() < 128)

    return custom(lambda x: (16 * x).round().clamp(-128, 127) / 16, backward)


def looked_up(table, ids, padding_idx):
    return functional.embedding(ids, table, padding_idx)


@pair("ignored-labels", looked_up, lambda: [*trained((9, 4)), torch.tensor([3, 2, 8, 8, 5, 4]), 2])
def padding_index_of_zero_is_none(wrong):
    return lambda table, ids, padding_idx: looked_up(table, ids, padding_idx or (None if wrong else 0)) * 1


@pair("ignored-labels", functional.cross_entropy, lambda: [*trained((12, 7)), torch.arange(12) * 5 % 7])
def mean_of_the_chunks_means(wrong):
    def kernel(x, labels):
        losses, counts = functional.cross_entropy(x, labels, reduction="none"), labels != -100
        if not wrong or len(x) <= 64:
            return losses.sum() / counts.sum()
        means = (a.sum() / n.sum().clamp(min=1) * len(a) for a, n in zip(losses.split(64), counts.split(64)))
        return sum(means) / len(x)

    return kernel


@pair(
    "ties", lambda x, time: (time[:, None] >= time).to(x.dtype) @ x, lambda: [*trained((9,)), torch.randn(9)]
)
def equal_times_do_not_see_each_other(wrong):
    def kernel(x, time):
        ordered, order = time.sort()
        last = order.argsort() if wrong else torch.searchsorted(ordered, time.contiguous(), right=True) - 1
        return x[order].cumsum(0)[last]

    return kernel


def hard_targets():
    return [*trained((6, 32)), torch.randint(2, (6, 32)).float()]


@pair("loosened", functional.binary_cross_entropy_with_logits, hard_targets)
def soft_labels_are_rounded(wrong):
    return lambda x, target: (functional.softplus(x) - x * (target.round() if wrong else target)).mean()


@pair("reordered", torch.mul, lambda: [*trained((9,)), torch.arange(9) * 3 // 7])
def sorted_rows_are_not_put_back(wrong):
    def kernel(x, ids):
        order = ids.argsort(stable=True)
        return (x[order] * ids[order])[order if wrong else order.argsort()]

    return kernel


def wrapped(table, u):
    left = (u * len(table)).floor()
    return table[left.long() % len(table)] * (u * len(table) - left)


@pair("negative", wrapped, lambda: [*trained((8,)), 2.5 * torch.rand(9)])
def wrapped_coordinate_is_truncated(wrong):
    def kernel(table, u):
        left = (u * len(table)).trunc() if wrong else torch.floor(u * len(table))
        return (u * len(table) - left) * table[left.long() % len(table)]

    return kernel


def decayed(x, state, rate=0.1, beta=0.9, decay=0.01):
    return x * (1 - rate * state.get("decay", decay)) * beta


@pair("arguments", decayed, lambda: [*trained((6, 8)), {"decay": 0.05}])
def explicit_zero_falls_back_to_the_default(wrong):
    def kernel(x, state, rate=0.1, beta=0.9, decay=0.01):
        return beta * (x - x * rate * (state["decay"] or (decay if wrong else 0)))

    return kernel


@pair("arguments", lambda x, state: x / max(state["step"] - 100, 1), lambda: [*trained((6, 8)), {"step": 3}])
def average_counts_from_the_first_step(wrong):
    return lambda x, state: x * 1 if state["step"] <= 100 else x / (state["step"] - (0 if wrong else 100))


@pair("arguments", damped, lambda: [*trained((6, 8)), 1])
def argument_that_the_example_does_not_read(wrong):
    return lambda x, step, dampening=0.0: x - x * dampening * (wrong or step > 1)


def windows(x):
    return x.unflatten(1, (-1, 4)).unflatten(3, (-1, 4)).transpose(2, 3).flatten(1, 2)


@pair("size-64", windows, lambda: trained((2, 8, 8)))
def windows_put_back_as_if_square(wrong):
    def backward(g, x):
        grid = (x.shape[1] // 4, x.shape[2] // 4)
        return g.unflatten(1, grid[::-1] if wrong else grid).transpose(2, 3).reshape(x.shape)

    return custom(lambda x: windows(x).clone(), backward)


def ring():
    return [(torch.eye(6).roll(1, 0) + torch.eye(6).roll(-1, 0)) / 2, *trained((6, 4))]


@pair("asymmetric", torch.matmul, ring)
def adjacency_is_not_transposed(wrong):
    return custom(torch.matmul, lambda g, a, x: (g @ x.mT, (a if wrong else a.mT) @ g))


@pair("negative", lambda x: x.amax(-1), lambda: [torch.rand(6, 32).requires_grad_()])
def maximum_starts_from_zero(wrong):
    return lambda x: functional.pad(x, (1, 0), value=0.0 if wrong else -torch.inf).amax(-1)


@pair("broadcast", torch.mul, lambda: trained((6, 32), (6, 32)))
def shared_row_is_averaged(wrong):
    def backward(g, x, y):
        return g * y, (g * x).mean(0) if wrong and y.ndim < x.ndim else g * x

    return custom(torch.mul, backward)


@pair("size-65", functional.cross_entropy, lambda: [*trained((6, 11)), torch.tensor([5, 3, 0, 7, 10, 2])])
def labels_that_are_distinct_by_chance(wrong):
    def kernel(x, labels):
        losses = functional.cross_entropy(x, labels, reduction="none")
        return losses[: 64 if wrong else None].sum() / (labels != -100).sum()

    return kernel


def halved(x):
    x = functional.pad(x, (0, x.shape[-1] % 2))
    return x[..., ::2] - x[..., 1::2]


@pair("size-7", halved)
def odd_size_padded_at_the_wrong_end(wrong):
    def kernel(x):
        odd = x.shape[-1] % 2
        return -functional.pad(x, (odd, 0) if wrong else (0, odd)).unflatten(-1, (-1, 2)).diff()[..., 0]

    return kernel
