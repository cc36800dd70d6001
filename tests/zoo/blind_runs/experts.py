"""Pairs that train a mixture of experts with top-2 routing."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from .common import faulty, run, sgd, sound, stream

WIDTH, EXPERTS, TOP = 16, 4, 2


class Mixture(nn.Module):
    """Run every expert on every token, and weight the unchosen ones by zero."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH)) for _ in range(EXPERTS)
        )

    def route(self, logits):
        weights, chosen = logits.softmax(-1).topk(TOP)
        return weights / weights.sum(-1, keepdim=True), chosen

    def combine(self, x, weights, chosen):
        gates = x.new_zeros(len(x), EXPERTS).scatter(1, chosen, weights)
        return sum(gates[:, i, None] * expert(x) for i, expert in enumerate(self.experts))

    def balance(self, logits, chosen):
        load = chosen.flatten().bincount(minlength=EXPERTS) / chosen.numel()
        return EXPERTS * (load * logits.softmax(-1).mean(0)).sum()

    def forward(self, x):
        logits = self.router(x)
        weights, chosen = self.route(logits)
        return self.combine(x, weights, chosen), self.balance(logits, chosen)


class SparseMixture(Mixture):
    def combine(self, x, weights, chosen):
        out = torch.zeros_like(x)
        for i, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == i)
            out.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return out


class SortedMixture(Mixture):
    def route(self, logits):
        top, chosen = logits.topk(TOP)
        return top.softmax(-1), chosen

    def unsort(self, outputs, order):
        return outputs[order.argsort()]

    def combine(self, x, weights, chosen):
        order = chosen.flatten().argsort(stable=True)
        groups = x[order // TOP].split(chosen.flatten().bincount(minlength=EXPERTS).tolist())
        outputs = torch.cat([expert(group) for expert, group in zip(self.experts, groups)])
        return torch.einsum("tkd,tk->td", self.unsort(outputs, order).view(-1, TOP, WIDTH), weights)


class TwiceSortedMixture(SortedMixture):
    def unsort(self, outputs, order):
        return outputs[order]


class DetachedBalanceMixture(SparseMixture):
    @torch.no_grad()
    def balance(self, logits, chosen):
        return super().balance(logits, chosen)


class Regressor(nn.Module):
    def __init__(self, mixture):
        super().__init__()
        self.inlet = nn.Linear(8, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.moe = mixture()
        self.outlet = nn.Linear(WIDTH, 8)

    def forward(self, x):
        x = self.inlet(x)
        mixed, balance = self.moe(self.norm(x))
        return self.outlet(x + mixed), balance


def loss(model, step):
    x = torch.randn(24, 8, generator=stream(step))
    prediction, balance = model(x)
    return F.mse_loss(prediction, x.roll(1, 1).sin()) + 0.01 * balance


def training(mixture, **options):
    return run(partial(Regressor, mixture), loss, **options)


ENTRIES = [
    sound(
        "moe_sparse_dispatch",
        "Each expert sees only the tokens routed to it.",
        training(SparseMixture),
        training(Mixture),
    ),
    sound(
        "moe_sorted_dispatch",
        "Tokens are sorted by expert, and the softmax comes after the top-k.",
        training(SortedMixture, optimizer=sgd),
        training(Mixture, optimizer=sgd),
    ),
    faulty(
        "moe_wrong_inverse_permutation",
        "The sorted outputs are permuted again where the inverse permutation is needed.",
        training(TwiceSortedMixture, optimizer=sgd),
        training(Mixture, optimizer=sgd),
        step=1,
        place="moe",
    ),
    faulty(
        "moe_balance_has_no_gradient",
        "The load-balancing loss has the right value but is computed without a gradient.",
        training(DetachedBalanceMixture),
        training(Mixture),
        step=1,
        place="moe",
    ),
]
