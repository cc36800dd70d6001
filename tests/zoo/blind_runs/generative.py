"""Pairs that train a variational autoencoder and a diffusion model."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Normal, kl_divergence

from .common import faulty, run, sgd, sound, stream, swapped

TIMESTEPS = 1000


class Sampler(nn.Module):
    def forward(self, mean, log_var, noise):
        return mean + (0.5 * log_var).exp() * noise


class VarianceSampler(nn.Module):
    def forward(self, mean, log_var, noise):
        return torch.addcmul(mean, log_var.exp(), noise)


class VAE(nn.Module):
    def __init__(self, sampler=Sampler):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(20, 24), nn.ELU(), nn.Linear(24, 16))
        self.sampler = sampler()
        self.decoder = nn.Sequential(nn.Linear(8, 24), nn.ELU(), nn.Linear(24, 20))

    def forward(self, x, noise):
        mean, log_var = self.encoder(x).chunk(2, 1)
        return self.decoder(self.sampler(mean, log_var, noise)), mean, log_var


def binary_batch(step):
    generator = stream(step)
    return torch.rand(10, 20, generator=generator).round(), torch.randn(10, 8, generator=generator)


def elbo(model, step):
    x, noise = binary_batch(step)
    logits, mean, log_var = model(x, noise)
    divergence = -0.5 * (1 + log_var - mean.square() - log_var.exp()).sum()
    return (F.binary_cross_entropy(logits.sigmoid(), x, reduction="sum") + divergence) / len(x)


def elbo_from_distributions(model, step):
    x, noise = binary_batch(step)
    logits, mean, log_var = model(x, noise)
    divergence = kl_divergence(Normal(mean, (log_var / 2).exp()), Normal(0.0, 1.0)).sum(1)
    return (divergence - Bernoulli(logits=logits).log_prob(x).sum(1)).mean()


class TimeFeatures(nn.Module):
    def forward(self, t):
        angles = t[:, None] * 10000.0 ** (-torch.arange(8) / 8)
        return torch.cat([angles.sin(), angles.cos()], 1)


class RoundedTimeFeatures(TimeFeatures):
    def forward(self, t):
        return super().forward(t.bfloat16())


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("alpha_bar", (1 - torch.linspace(1e-4, 0.02, TIMESTEPS)).cumprod(0))
        self.time_features = TimeFeatures()
        self.film = nn.Sequential(nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 32))
        self.inlet = nn.Conv1d(2, 16, 3, padding=1)
        self.norm = nn.GroupNorm(4, 16)
        self.outlet = nn.Conv1d(16, 2, 3, padding=1)

    def forward(self, x, t):
        scale, shift = self.film(self.time_features(t))[..., None].chunk(2, 1)
        return self.outlet(F.silu(self.norm(self.inlet(x)) * (1 + scale) + shift))


def diffusion_batch(model, step):
    generator = stream(step)
    clean, noise = torch.randn(2, 6, 2, 8, generator=generator)
    t = torch.randint(20, 700, (6,), generator=generator)
    alpha_bar = model.alpha_bar[t, None, None]
    return clean, noise, t, alpha_bar.sqrt(), (1 - alpha_bar).sqrt()


def velocity_loss(model, step, broadcast=False):
    """The error in the predicted velocity, with min-SNR weights."""
    clean, noise, t, alpha, sigma = diffusion_batch(model, step)
    error = model(alpha * clean + sigma * noise, t) - (alpha * noise - sigma * clean)
    snr = (alpha / sigma).square()
    weights = snr.clamp(max=5) / (snr + 1)
    return ((weights if broadcast else weights.flatten()) * error.square().mean((1, 2))).mean()


def clean_sample_loss(model, step):
    clean, noise, t, alpha, sigma = diffusion_batch(model, step)
    noisy = alpha * clean + sigma * noise
    estimate = alpha * noisy - sigma * model(noisy, t)
    return ((alpha / sigma).square().clamp(max=5) * (estimate - clean).square()).mean()


def autocast_velocity_loss(model, step):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return velocity_loss(model, step)


ENTRIES = [
    sound(
        "diffusion_autocast",
        "The denoiser runs in bfloat16 autocast, with its timestep features kept in float32.",
        run(Denoiser, autocast_velocity_loss, sgd),
        run(Denoiser, velocity_loss, sgd),
    ),
    sound(
        "vae_distributions",
        "The evidence lower bound is written with torch.distributions.",
        run(VAE, elbo_from_distributions),
        run(VAE, elbo),
    ),
    sound(
        "diffusion_loss_on_clean_sample",
        "The velocity loss is rewritten as the equal weighted loss on the clean sample.",
        run(Denoiser, clean_sample_loss),
        run(Denoiser, velocity_loss),
    ),
    faulty(
        "vae_variance_as_deviation",
        "The sampler scales its noise by the variance in place of the standard deviation.",
        run(partial(VAE, VarianceSampler), elbo),
        run(VAE, elbo),
        step=1,
        place="sampler",
    ),
    faulty(
        "diffusion_timesteps_in_bfloat16",
        "Timesteps are cast to bfloat16 before their sinusoids, so large ones land on their neighbours.",
        run(swapped(Denoiser, RoundedTimeFeatures, "time_features"), velocity_loss),
        run(Denoiser, velocity_loss),
        step=1,
        place="time_features",
    ),
    faulty(
        "diffusion_weights_broadcast",
        "The per-sample weights broadcast against the per-sample losses into a matrix.",
        run(Denoiser, partial(velocity_loss, broadcast=True)),
        run(Denoiser, velocity_loss),
        step=1,
        place=None,
    ),
]
