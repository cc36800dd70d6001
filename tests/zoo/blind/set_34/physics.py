"""Particle systems, stencils and option pricing."""

import math

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .common import param, positive


class PeriodicSpringEnergy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, positions, box):
        gap = positions[1:] - positions[:-1]
        gap = torch.where(gap > box / 2, gap - box, torch.where(gap < -box / 2, gap + box, gap))
        ctx.save_for_backward(gap)
        return gap.square().sum() / 2

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return -grad * F.pad(ctx.saved_tensors[0], (0, 0, 1, 1)).diff(dim=0), None


def periodic_spring_energy(positions, box):
    return PeriodicSpringEnergy.apply(positions, box)


def periodic_spring_energy_reference(positions, box):
    gap = positions[1:] - positions[:-1]
    return (gap - box * torch.round(gap / box)).square().sum() / 2


def build_periodic_spring_energy():
    return (
        periodic_spring_energy,
        periodic_spring_energy_reference,
        ((4 * torch.rand(7, 3)).requires_grad_(), 4.0),
        {},
    )


class GravityPotential(torch.autograd.Function):
    @staticmethod
    def tiles(positions, softening):
        for start in range(0, len(positions), 4):
            gap = positions[start : start + 4, None] - positions
            inverse = torch.rsqrt(gap.square().sum(-1) + softening**2)
            inverse.diagonal(start).zero_()
            yield gap, inverse

    @staticmethod
    def forward(ctx, positions, mass, softening):
        field = torch.cat([inverse @ mass for _, inverse in GravityPotential.tiles(positions, softening)])
        ctx.save_for_backward(positions, mass, field)
        ctx.softening = softening
        return -(mass * field).sum() / 2

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        positions, mass, field = ctx.saved_tensors
        pulls = [
            (gap * (inverse**3 * mass)[..., None]).sum(1)
            for gap, inverse in GravityPotential.tiles(positions, ctx.softening)
        ]
        return grad * mass[:, None] * torch.cat(pulls), -grad * field, None


def gravity_potential(positions, mass, softening=0.1):
    return GravityPotential.apply(positions, mass, softening)


def gravity_potential_reference(positions, mass, softening=0.1):
    i, j = torch.triu_indices(len(positions), len(positions), 1, device=positions.device)
    return -(mass[i] * mass[j] / ((positions[i] - positions[j]).square().sum(-1) + softening**2).sqrt()).sum()


def build_gravity_potential():
    return gravity_potential, gravity_potential_reference, (param(7, 3), positive(7)), {}


class HeatSteps(torch.autograd.Function):
    @staticmethod
    def diffuse(u, rate, steps):
        u = u.clone()
        for _ in range(steps):
            around = u.roll(1, -1) + u.roll(-1, -1) + u.roll(1, -2) + u.roll(-1, -2)
            u.mul_(1 - 4 * rate).add_(around, alpha=rate)
        return u

    @staticmethod
    def forward(ctx, u, rate, steps):
        ctx.settings = rate, steps
        return HeatSteps.diffuse(u, rate, steps)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return HeatSteps.diffuse(grad, *ctx.settings), None, None


def heat_steps(u, rate=0.1, steps=3):
    return HeatSteps.apply(u, rate, steps)


def heat_steps_reference(u, rate=0.1, steps=3):
    for _ in range(steps):
        p = F.pad(u, (1, 1, 1, 1), mode="circular")
        u = u + rate * (p[..., 2:, 1:-1] + p[..., :-2, 1:-1] + p[..., 1:-1, 2:] + p[..., 1:-1, :-2] - 4 * u)
    return u


def build_heat_steps():
    return heat_steps, heat_steps_reference, (param(2, 6, 5),), {}


class BlackScholesCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx, spot, vol, maturity, strike, rate):
        spread = vol * maturity.sqrt()
        d1 = ((spot / strike).log() + rate * maturity) / spread + spread / 2
        delta = torch.special.ndtr(d1)
        vega = spot * torch.exp(-d1.square() / 2) * (maturity / (2 * math.pi)).sqrt()
        ctx.save_for_backward(delta, vega, vega * vol / (2 * maturity))
        return spot * delta - strike * torch.exp(-rate * maturity) * torch.special.ndtr(d1 - spread)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        delta, vega, theta = ctx.saved_tensors
        return grad * delta, grad * vega, grad * theta, None, None


def black_scholes_call(spot, vol, maturity, strike=1.0, rate=0.0):
    return BlackScholesCall.apply(spot, vol, maturity, strike, rate)


def black_scholes_call_reference(spot, vol, maturity, strike=1.0, rate=0.0):
    d1 = (torch.log(spot / strike) + (rate + vol**2 / 2) * maturity) / (vol * maturity.sqrt())
    d2 = d1 - vol * maturity.sqrt()
    return spot * torch.special.ndtr(d1) - strike * torch.exp(-rate * maturity) * torch.special.ndtr(d2)


def build_black_scholes_call():
    return (
        black_scholes_call,
        black_scholes_call_reference,
        (positive(6), positive(6), positive(6)),
        {"strike": 1.0, "rate": 0.03},
    )


class KuramotoCoupling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, phase):
        sin, cos = phase.sin(), phase.cos()
        ctx.save_for_backward(sin, cos)
        return cos * sin.mean(-1, keepdim=True) - sin * cos.mean(-1, keepdim=True)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        first, second = (
            t * ((grad * t).mean(-1, keepdim=True) - grad * t.mean(-1, keepdim=True))
            for t in ctx.saved_tensors
        )
        return first + second


def kuramoto_coupling(phase):
    return KuramotoCoupling.apply(phase)


def kuramoto_coupling_reference(phase):
    return torch.sin(phase[..., None, :] - phase[..., None]).mean(-1)


def build_kuramoto_coupling():
    return kuramoto_coupling, kuramoto_coupling_reference, (param(3, 8),), {}
