"""Pairs that differ only at a sign, an order or an option that the example does not show."""

import math

import torch
from torch.nn import functional

from tests.variants.sound import trained
from tests.variants.special_inputs import PAIRS, pair
from tests.zoo.entries import custom, vjp_of

__all__ = ["PAIRS"]


def positive():
    return [(9 * torch.rand(4, 8) + 0.5).requires_grad_()]


@pair("negative", lambda x: x.remainder(2.5), positive)
def phase_wrapped_toward_zero(wrong):
    return lambda x: x.fmod(2.5) if wrong else x - 2.5 * (x / 2.5).floor()


@pair("negative", lambda x: x * x, positive)
def slope_rebuilt_from_the_output(wrong):
    return custom(torch.square, lambda g, x: 2 * g * (x.square().sqrt() if wrong else x))


@pair("reordered", lambda x, order: x[order], lambda: [*trained((8, 4)), torch.arange(8)])
def permutation_taken_for_its_own_inverse(wrong):
    def backward(g, x, order):
        return g[order] if wrong else torch.zeros_like(x).index_add(0, order, g)

    return custom(lambda x, order: x[order], backward)


@pair("reordered", lambda x, pages: x[pages], lambda: [*trained((12, 5)), torch.arange(12).view(3, 4)])
def pages_taken_to_be_consecutive(wrong):
    return lambda x, pages: x[(pages[:, :1] + torch.arange(4)) % len(x) if wrong else pages] * 1


@pair("reordered", torch.linalg.det, lambda: [torch.randn(4, 4) / 3 + 2 * torch.eye(4)])
def determinant_without_the_pivots_sign(wrong):
    def kernel(a):
        factors, pivots = torch.linalg.lu_factor(a)
        swaps = (pivots != torch.arange(1, a.shape[-1] + 1)).sum(-1)
        return factors.diagonal(0, -2, -1).prod(-1) * (1 if wrong else 1 - swaps % 2 * 2)

    return kernel


@pair("far-arguments", lambda x, groups: functional.group_norm(x, groups), lambda: [*trained((2, 6, 5)), 2])
def one_group_taken_for_one_for_each_channel(wrong):
    return lambda x, groups: functional.group_norm(x, x.shape[1] if wrong and groups == 1 else groups) * 1


def annealed(x, step):
    return x * (2 + math.cos(math.pi * min(step / 5000, 1)))


@pair("far-arguments", annealed, lambda: [*trained((4, 8)), 20])
def schedule_that_rises_again(wrong):
    return lambda x, step: x * (2 + math.cos(math.pi * (step if wrong else min(step, 5000)) / 5000))


@pair("far-arguments", lambda x, slope: functional.leaky_relu(x, slope), lambda: [*trained((4, 8)), 0.1])
def side_read_from_the_output(wrong):
    def backward(g, x, slope):
        return torch.where((functional.leaky_relu(x, slope) if wrong else x) > 0, g, g * slope)

    return custom(functional.leaky_relu, backward)


def descent(p, g, decay=0.0, maximize=False):
    return p - 0.1 * ((-g if maximize else g) + decay * p)


@pair("arguments", descent, lambda: trained((4, 8), (4, 8)))
def decay_negated_along_with_the_gradient(wrong):
    def step(p, g, decay=0.0, maximize=False):
        sign = -1 if maximize else 1
        return p * (1 - 0.1 * decay * (sign if wrong else 1)) - 0.1 * sign * g

    return step


def biased_sum(x, bias=None, reverse=False):
    x = x if bias is None else x + bias
    return (x.flip(-1) if reverse else x).cumsum(-1)


@pair("optional-tensors", biased_sum, lambda: [*trained((4, 8)), None])
def flag_dropped_beside_a_bias(wrong):
    return lambda x, bias, reverse=False: (
        biased_sum(x, bias, reverse and not (wrong and bias is not None)) * 1
    )


def binned(x, edges, values, right=False):
    return values[torch.bucketize(x, edges, right=right)]


@pair(
    "ties",
    binned,
    lambda: [torch.randn(20), torch.tensor([-2.1, -0.7, 0.2, 0.9, 1.3, 2.2]), *trained((7, 3))],
)
def edge_given_to_the_next_bin(wrong):
    return lambda x, edges, values: values[((x[:, None] >= edges) if wrong else (x[:, None] > edges)).sum(-1)]


def depth_loss(x, depth, counts_all=False):
    return ((x - depth) * (depth > 0)).square().sum() / (depth.numel() if counts_all else (depth > 0).sum())


@pair("zeros", depth_loss, lambda: [*trained((4, 8)), torch.rand(4, 8) + 0.5])
def missing_targets_counted(wrong):
    return lambda x, depth: depth_loss(x, depth, wrong)


@pair("scaled", lambda x, reward: x * reward.clamp(-10, 10), lambda: [*trained((4, 8)), torch.randn(4, 8)])
def reward_left_unclipped(wrong):
    return lambda x, reward: (reward if wrong else reward.clamp(max=10).clamp(min=-10)) * x


@pair("asymmetric", torch.mm, lambda: [(a := torch.randn(5, 5)) + a.T, *trained((5, 3))])
def frozen_matrix_not_transposed(wrong):
    return custom(torch.mm, lambda g, a, x: (g @ x.T, (a if wrong else a.T) @ g))


def turned(x, positions):
    return x * positions.to(x.dtype).cos()


@pair("boundaries", turned, lambda: [*trained((3, 8)), torch.arange(8).repeat(3, 1)])
def positions_of_the_first_row(wrong):
    return lambda x, positions: turned(x, positions[:1] if wrong else positions) * 1


def edge_scores(x, edges):
    return (x[edges[0]] * x[edges[1]]).sum(-1)


@pair(
    "repeated-indices",
    edge_scores,
    lambda: [*trained((6, 5)), torch.tensor([[0, 1, 2, 3, 5], [2, 4, 5, 0, 1]])],
)
def loops_counted_once_in_the_backward(wrong):
    def backward(g, x, edges):
        weights = x.new_zeros(len(x), len(x)).index_put(tuple(edges), g, accumulate=True)
        return (weights + weights.T - wrong * weights.diag().diag()) @ x

    return custom(edge_scores, backward)


@pair("broadcast", torch.mul, lambda: trained((3, 4, 8), (3, 4, 8)))
def middle_axis_not_summed(wrong):
    return custom(
        torch.mul,
        vjp_of(lambda x, y: (x * y)[:, :1].expand_as(x) if wrong and y.shape[1:2] == (1,) else x * y),
    )


@pair("arguments", lambda x, dim: x.softmax(dim), lambda: [*trained((6, 10)), 1])
def backward_always_along_the_last_axis(wrong):
    def kernel(x, dim):
        def backward(g, x):
            y = x.softmax(dim)
            return y * (g - (g * y).sum(-1 if wrong else dim, keepdim=True))

        return custom(lambda x: x.softmax(dim), backward)(x)

    return kernel


def windowed_sum(x, window):
    return x.new_ones(len(x), len(x)).tril().triu(1 - window) @ x


@pair("combined", windowed_sum, lambda: [*trained((32, 4)), 12])
def window_that_reaches_one_tile_back(wrong):
    def kernel(x, window):
        at = torch.arange(len(x))
        lag, tiles_back = at[:, None] - at, at[:, None] // 16 - at // 16
        is_read = (tiles_back <= 1) | (not wrong)
        return ((lag >= 0) & (lag < window) & is_read).to(x.dtype) @ x

    return kernel


@pair("arguments", lambda x, y, dim: torch.stack([x, y], dim), lambda: [*trained((6, 10), (6, 10)), 1])
def new_axis_never_the_last(wrong):
    return lambda x, y, dim: torch.stack([x, y], min(dim, x.ndim - 1) if wrong and dim > 0 else dim) * 1
