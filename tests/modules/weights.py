"""Modules whose initial values could hide a fault, and stock layers that must bear other values."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tests.modules.entries import found_by, rows, sound
from tests.zoo.entries import custom


class Gain(nn.Module):
    def __init__(self, initial, product=torch.mul):
        super().__init__()
        self.weight, self.product = nn.Parameter(initial), product

    def forward(self, x):
        return self.product(x, self.weight)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, slope):
        ctx.save_for_backward(x, slope(weight))
        return x * weight

    @staticmethod
    def backward(ctx, g):
        x, slope = ctx.saved_tensors
        return g * slope, (g * x).sum_to_size(slope.shape), None


def gains(initial, slope):
    return Gain(initial.clone(), lambda x, w: Product.apply(x, w, slope)), Gain(initial), rows()


@found_by("parameters")
def backward_omits_a_weight_of_ones():
    return gains(torch.ones(6), torch.ones_like)


@found_by("parameters")
def backward_takes_a_gain_to_be_one_half():
    return gains(torch.tensor(0.5), lambda weight: 1 - weight)


@found_by("far-parameters")
def backward_takes_a_gain_to_be_positive():
    return gains(torch.ones(6), torch.abs)


@sound
def layer_scale():
    return gains(torch.full([6], 1e-5), torch.clone)


@found_by("parameters")
def backward_omits_the_transpose_of_an_identity():
    def product(x, weight):
        return x.detach() @ weight + custom(lambda x: 0 * x, lambda g, x: g @ weight.detach())(x)

    return Gain(torch.eye(6), product), Gain(torch.eye(6), torch.matmul), rows()


@sound
def a_decay_stays_below_one():
    decay = torch.rand(6) * 0.09 + 0.9
    return (
        Gain(decay, lambda x, a: x * (torch.log1p(-a) / 2).exp()),
        Gain(decay, lambda x, a: x * (1 - a).sqrt()),
        rows(),
    )


@sound
def a_scale_of_ones_goes_through_its_logarithm():
    return Gain(torch.ones(6), lambda x, s: x * (-s.log()).exp()), Gain(torch.ones(6), torch.div), rows()


@sound
def a_row_for_padding_stays_zero():
    class Skips(nn.Embedding):
        def forward(self, ids):
            return self.weight[ids] * (ids != 0)[..., None]

    return Skips(9, 4, 0), nn.Embedding(9, 4, 0), torch.tensor([[1, 4, 0, 0], [3, 8, 2, 0]])


class Masked(nn.Linear):
    def __init__(self, apply):
        super().__init__(6, 4)
        self.masked = apply
        self.register_buffer("mask", torch.ones(4, 6))

    def forward(self, x):
        return functional.linear(x, self.masked(self.weight, self.mask), self.bias)


@sound
def a_mask_of_ones_stays_binary():
    return Masked(lambda weight, mask: weight.masked_fill(mask == 0, 0)), Masked(torch.mul), rows()


@found_by("parameters")
def pruned_weights_get_a_gradient():
    return Masked(lambda w, mask: w + (w * mask - w).detach()), Masked(torch.mul), rows()


class Quantised(nn.Module):
    def __init__(self, sign):
        super().__init__()
        self.sign = sign
        self.register_buffer("codes", torch.arange(24, dtype=torch.int8).view(6, 4))
        self.register_buffer("zero_point", torch.zeros(4, dtype=torch.int8))

    def forward(self, x):
        return x @ (self.codes + self.sign * self.zero_point).to(x.dtype)


@found_by("parameters", alone=False)
def zero_point_has_the_wrong_sign():
    return Quantised(1), Quantised(-1), rows()


class Norm(nn.BatchNorm1d):
    def __init__(self, deviation):
        super().__init__(6, eps=1e-9)
        self.deviation = deviation

    def forward(self, x):
        if self.training:
            return super().forward(x)
        return (x - self.running_mean) / self.deviation(self.running_var + self.eps) * self.weight + self.bias


@found_by("eval", alone=False)
def eval_mode_divides_by_the_variance():
    return Norm(torch.clone), nn.BatchNorm1d(6, 1e-9), rows()


@sound
def norm_in_eval_mode():
    return Norm(torch.sqrt).eval(), nn.BatchNorm1d(6, 1e-9).eval(), rows()


class Recomputed(nn.Sequential):
    def __init__(self, *layers, **options):
        super().__init__(*layers)
        self.options = {"use_reentrant": False} | options

    def forward(self, x):
        return checkpoint(super().forward, x, **self.options)


def dropping():
    return nn.Linear(6, 6), nn.Dropout(0.3), nn.Tanh()


@found_by("train")
def recomputation_draws_again_in_training():
    return Recomputed(*dropping(), preserve_rng_state=False).eval(), nn.Sequential(*dropping()).eval(), rows()


@found_by("train")
def recomputation_updates_statistics_in_training():
    return *(kind(nn.BatchNorm1d(6), nn.Tanh()).eval() for kind in (Recomputed, nn.Sequential)), rows()


@sound
def recomputation_keeps_its_mask():
    return Recomputed(*dropping()).eval(), nn.Sequential(*dropping()).eval(), rows()


@sound
def reentrant_recomputation_before_a_norm():
    first = Recomputed(*dropping(), use_reentrant=True), nn.Sequential(*dropping())
    return *(nn.Sequential(layer, nn.BatchNorm1d(6)) for layer in first), rows(7, 6)


@sound
def dropout_draws_otherwise_in_training():
    class Dropout(nn.Module):
        def forward(self, x):
            return x * (torch.rand_like(x) > 0.3) / 0.7 if self.training else x + 0

    return Dropout().eval(), nn.Dropout(0.3).eval(), rows(16, 6)


@sound
def a_norm_is_kept_in_eval_mode():
    class Frozen(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    return *(nn.Sequential(nn.Linear(6, 6), Frozen(6)).train() for _ in range(2)), rows()


@sound
def spectral_norm():
    return *(parametrizations.spectral_norm(nn.Linear(6, 4)).eval() for _ in range(2)), rows()


@sound
def pruned():
    return *(prune.identity(nn.Linear(6, 4), "weight") for _ in range(2)), rows()


@sound
def recurrent():
    return nn.GRU(3, 4), nn.GRU(3, 4), rows(3, 2, 3)


@sound
def a_graph_is_a_sparse_buffer():
    class Graph(nn.Linear):
        def __init__(self, product):
            super().__init__(6, 4)
            self.product = product
            self.register_buffer("edges", torch.ones(5, 5).tril().to_sparse())

        def forward(self, x):
            return self.product(self.edges, super().forward(x))

    return Graph(torch.sparse.mm).eval(), Graph(lambda edges, x: edges.to_dense() @ x).eval(), rows()


class NormedLinear(nn.Module):
    """It calls the norm's kernel itself, in the mode of the module that `owner` picks."""

    def __init__(self, owner=None):
        super().__init__()
        self.linear, self.norm, self.owner = nn.Linear(6, 4, bias=False), nn.BatchNorm1d(4), owner

    def forward(self, x):
        if self.owner is None:
            return self.norm(self.linear(x))
        norm, training = self.norm, self.owner(self).training
        norm.num_batches_tracked += training
        statistics = norm.running_mean, norm.running_var
        return nn.functional.batch_norm(self.linear(x), *statistics, norm.weight, norm.bias, training)


@found_by("frozen-norms", alone=False)
def norm_in_the_mode_of_its_block():
    return NormedLinear(lambda block: block), NormedLinear(), torch.randn(5, 6)


@sound(alone=False)
def norm_in_its_own_mode():
    return NormedLinear(lambda block: block.norm), NormedLinear(), torch.randn(5, 6)


class Gained(nn.Module):
    def __init__(self, input_of=lambda x, gain: x):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(6))
        self.kernel = custom(torch.mul, lambda g, x, gain: (g * gain, (g * input_of(x, gain)).sum_to_size(6)))

    def forward(self, x):
        return self.kernel(x, self.gain)


@found_by("far-parameters")
def input_recovered_by_dividing_by_the_gain():
    return Gained(lambda x, gain: x * gain / gain), lambda x, gain: x * gain, torch.randn(5, 6)


@sound
def input_saved_for_the_gain():
    return Gained(), lambda x, gain: x * gain, torch.randn(5, 6)
