"""VAEs, GANs, diffusion models and flows."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from .common import faulty, mlp, sound, update, zero_init


class Reparameterize(Function):
    @staticmethod
    def forward(ctx, mean, log_var, noise):
        ctx.save_for_backward(log_var, noise)
        return mean + (0.5 * log_var).exp() * noise

    @staticmethod
    def backward(ctx, grad):
        log_var, noise = ctx.saved_tensors
        std = (0.5 * log_var).exp()
        return grad, 0.5 * grad * noise * std, grad * std


class ReparameterizeVariance(Reparameterize):
    @staticmethod
    def backward(ctx, grad):
        log_var, noise = ctx.saved_tensors
        return grad, 0.5 * grad * noise * log_var.exp(), grad * (0.5 * log_var).exp()


def vae(op):
    model = nn.ModuleDict(
        {"mean": mlp(10, 8, 3), "log_var": zero_init(nn.Linear(10, 3)), "decoder": mlp(3, 8, 10)}
    )
    optimizer = torch.optim.Adam(model.parameters())
    x = torch.rand(6, 10)

    def step():
        mean, log_var = model.mean(x), model.log_var(x)
        logits = model.decoder(op.apply(mean, log_var, torch.randn_like(mean)))
        kl = -0.5 * (1 + log_var - mean.square() - log_var.exp()).sum()
        loss = (F.binary_cross_entropy_with_logits(logits, x, reduction="sum") + kl) / len(x)
        return update(loss, model, optimizer)

    return model, step


class Quadratic(Function):
    """x + curvature * x^2, a learned activation that starts as the identity."""

    @staticmethod
    def forward(ctx, x, curvature):
        ctx.save_for_backward(x, curvature)
        return x + curvature * x.square()

    @staticmethod
    def backward(ctx, grad):
        x, curvature = ctx.saved_tensors
        return grad * (1 + 2 * curvature * x), (grad * x.square()).sum_to_size(curvature.shape)


class QuadraticDetached(Quadratic):
    @staticmethod
    def backward(ctx, grad):
        x, curvature = ctx.saved_tensors
        return grad * (1 + 2 * curvature * x.detach()), (grad * x.square()).sum_to_size(curvature.shape)


def wgan_critic(op):
    model = nn.ModuleDict({"first": nn.Linear(4, 8), "rest": mlp(8, 8, 1, nn.Tanh)})
    model.curvature = nn.Parameter(torch.zeros(8))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, betas=(0.0, 0.9))
    real, fake = torch.randn(6, 4) + 1, torch.randn(6, 4)

    def critic(x):
        return model.rest(op.apply(model.first(x), model.curvature))

    def step():
        mixed = torch.lerp(real, fake, torch.rand(6, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        return update(critic(fake).mean() - critic(real).mean() + 10 * penalty, model, optimizer)

    return model, step


class ActNorm(Function):
    @staticmethod
    def forward(ctx, x, shift, scale):
        ctx.save_for_backward(x, shift, scale)
        return (x + shift) * scale

    @staticmethod
    def backward(ctx, grad):
        x, shift, scale = ctx.saved_tensors
        return grad * scale, (grad * scale).sum(0), (grad * (x + shift)).sum(0)


class ActNormReusesInput(ActNorm):
    @staticmethod
    def backward(ctx, grad):
        x, shift, scale = ctx.saved_tensors
        return grad * scale, (grad * scale).sum(0), (grad * x.data.add_(shift)).sum(0)


def coupling_flow(op):
    model = nn.ModuleDict({"coupling": mlp(2, 8, 4, nn.Tanh)})
    model.shift, model.scale = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.ones(4))
    optimizer = torch.optim.Adamax(model.parameters())
    x = torch.randn(8, 4)

    def step():
        kept, moved = op.apply(x, model.shift, model.scale).chunk(2, 1)
        log_scale, offset = model.coupling(kept).chunk(2, 1)
        z = torch.cat([kept, moved * log_scale.exp() + offset], 1)
        log_det = log_scale.sum(1) + model.scale.abs().log().sum()
        return update((0.5 * z.square().sum(1) - log_det).mean(), model, optimizer)

    return model, step


def dcgan():
    generator = nn.Sequential(
        nn.ConvTranspose2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.ConvTranspose2d(4, 1, 2, 2), nn.Tanh()
    )
    critic = nn.Sequential(
        nn.utils.spectral_norm(nn.Conv2d(1, 4, 2, 2)), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(36, 1)
    )
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=2e-4, betas=(0.5, 0.999))
    real = 2 * torch.rand(4, 1, 6, 6) - 1

    def step():
        fake = generator(torch.randn(4, 4, 1, 1))
        loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        logged = update(loss, critic, critic_optimizer)
        return logged + update(F.softplus(-critic(fake)).mean(), generator, generator_optimizer)

    return nn.ModuleDict({"generator": generator, "critic": critic}), step


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.modulation = zero_init(nn.Linear(8, 18))
        self.ffn = mlp(6, 12, 6, nn.SiLU)
        self.out = nn.Linear(6, 6)
        self.register_buffer("frequencies", torch.logspace(0, -3, 4))

    def forward(self, x, t):
        angles = t[:, None] * self.frequencies
        shift, scale, gate = self.modulation(torch.cat([angles.sin(), angles.cos()], 1)).chunk(3, 1)
        return self.out(x + gate * self.ffn(F.layer_norm(x, (6,)) * (1 + scale) + shift))


def ddpm_ema():
    model = Denoiser()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    average.update_parameters(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0)
    x, signal = torch.randn(8, 6), (1 - torch.linspace(1e-4, 0.02, 100)).cumprod(0)

    def step():
        t, noise = torch.randint(100, (8,)), torch.randn_like(x)
        noisy = signal[t, None].sqrt() * x + (1 - signal[t, None]).sqrt() * noise
        logged = update(F.mse_loss(model(noisy, t), noise), model, optimizer)
        average.update_parameters(model)
        return logged

    return model, step


ENTRIES = [
    sound("vae_fused_sample", "The sampler's backward uses the standard deviation.", vae, Reparameterize),
    faulty(
        "vae_sample_uses_variance",
        "The backward uses the variance for the standard deviation, and both are 1 at initialisation.",
        vae,
        ReparameterizeVariance,
    ),
    sound("wgan_gp", "The activation's backward is itself differentiable.", wgan_critic, Quadratic),
    faulty(
        "wgan_gp_detached_slope",
        "The penalty's double backward loses a second derivative that is zero at the initial curvature.",
        wgan_critic,
        QuadraticDetached,
    ),
    sound("flow_actnorm", "The backward recomputes the shifted input out of place.", coupling_flow, ActNorm),
    faulty(
        "flow_actnorm_reuses_input",
        "The backward adds the shift, still zero, into the caller's data through .data.",
        coupling_flow,
        ActNormReusesInput,
    ),
    sound("dcgan", "Stock critic and generator updates with spectral normalisation.", dcgan),
    sound("ddpm_ema", "A stock adaLN-Zero denoiser with averaged weights.", ddpm_ema),
]
