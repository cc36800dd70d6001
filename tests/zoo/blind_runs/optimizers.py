"""Pairs that change the optimizer."""

from functools import partial

import torch
from torch.optim import SGD, AdamW, Optimizer, RMSprop

from . import convnets, encoder, generative
from .common import faulty, run, sound


class Elementwise(Optimizer):
    """An optimizer that calls `update` on each parameter with a gradient."""

    def __init__(self, params, **defaults):
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.update(p, self.state[p], group)


class ManualAdamW(Elementwise):
    def denominator(self, variance):
        return variance.sqrt() + 1e-8

    def update(self, p, state, group):
        t = state["t"] = state.get("t", 0) + 1
        state["m"] = 0.9 * state.get("m", 0) + 0.1 * p.grad
        state["v"] = 0.999 * state.get("v", 0) + 0.001 * p.grad.square()
        direction = state["m"] / (1 - 0.9**t) / self.denominator(state["v"] / (1 - 0.999**t))
        p.sub_(direction + group["weight_decay"] * p, alpha=group["lr"])


class InnerEpsilonAdamW(ManualAdamW):
    def denominator(self, variance):
        return (variance + 1e-8).sqrt()


class ManualNesterov(Elementwise):
    def update(self, p, state, group):
        grad = p.grad + group["weight_decay"] * p
        state["velocity"] = group["momentum"] * state.get("velocity", 0) + grad
        p.sub_(group["lr"] * (grad + group["momentum"] * state["velocity"]))


class ScaledVelocitySGD(Elementwise):
    def update(self, p, state, group):
        state["velocity"] = group["momentum"] * state.get("velocity", 0) + group["lr"] * p.grad
        p.sub_(state["velocity"])


def using(cls, **options):
    return lambda model: cls(model.parameters(), **options)


def grouped_adamw(model, exempt):
    groups = [
        {"params": [p for name, p in model.named_parameters() if not exempt(name, p)]},
        {"params": [p for name, p in model.named_parameters() if exempt(name, p)], "weight_decay": 0.0},
    ]
    return AdamW(groups, lr=1e-3, weight_decay=0.05)


def is_vector(name, p):
    return p.ndim < 2


def named_as_vector(name, p):
    return "bias" in name or ".norm" in name


def warmed_up(cls):
    """Train with momentum and a learning rate that rises at every step."""

    def train():
        model = convnets.ResNet()
        optimizer = cls(model.parameters(), lr=0.05, momentum=0.9)
        for step in range(5):
            optimizer.param_groups[0]["lr"] = 0.05 * (step + 1) / 5
            optimizer.zero_grad()
            convnets.loss(model, step).backward()
            optimizer.step()

    return train


vit = partial(run, encoder.Encoder, encoder.loss)
vae = partial(run, generative.VAE, generative.elbo)
denoiser = partial(run, generative.Denoiser, generative.velocity_loss)
resnet = partial(run, convnets.ResNet, convnets.loss)
ADAM = {"lr": 1e-3, "weight_decay": 0.05}
NESTEROV = {"lr": 0.05, "momentum": 0.9, "weight_decay": 5e-4, "nesterov": True}
RMS = {"lr": 1e-3, "momentum": 0.5, "centered": True}

ENTRIES = [
    sound(
        "adamw_manual", "AdamW is hand-written.", vae(using(ManualAdamW, **ADAM)), vae(using(AdamW, **ADAM))
    ),
    sound(
        "adamw_fused",
        "AdamW uses its fused kernel.",
        vit(using(AdamW, fused=True, **ADAM)),
        vit(using(AdamW, foreach=False, **ADAM)),
    ),
    sound(
        "rmsprop_foreach",
        "Centred RMSprop uses its foreach implementation.",
        denoiser(using(RMSprop, foreach=True, **RMS)),
        denoiser(using(RMSprop, foreach=False, **RMS)),
    ),
    sound(
        "nesterov_manual",
        "SGD with Nesterov momentum and weight decay is hand-written.",
        resnet(using(ManualNesterov, **NESTEROV)),
        resnet(using(SGD, **NESTEROV)),
    ),
    faulty(
        "adamw_epsilon_under_root",
        "A hand-written AdamW adds epsilon under the square root.",
        denoiser(using(InnerEpsilonAdamW, **ADAM)),
        denoiser(using(AdamW, **ADAM)),
        step=1,
        place=None,
    ),
    faulty(
        "decay_filter_misses_final_norm",
        "The name filter that exempts norms from weight decay misses the top-level one.",
        vit(partial(grouped_adamw, exempt=named_as_vector)),
        vit(partial(grouped_adamw, exempt=is_vector)),
        step=1,
        place="norm.weight",
    ),
    faulty(
        "momentum_holds_old_rate",
        "A hand-written SGD folds the learning rate into its velocity, which matters during warm-up.",
        warmed_up(ScaledVelocitySGD),
        warmed_up(SGD),
        step=2,
        place=None,
    ),
]
