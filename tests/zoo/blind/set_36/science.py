"""Linear algebra, quadrature, particles and fields."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import (
    leaf,
    param,
    positive,
    tiles,
    uniform,
)


class PeriodicBondEnergy(Function):
    """Harmonic energy of each bond along a chain of atoms in a periodic cubic box."""

    @staticmethod
    def forward(ctx, position, box, rest):
        d = position.diff(dim=0)
        d = torch.where(d.abs() > box / 2, d - box * d.sign(), d)
        r = d.norm(dim=1)
        ctx.save_for_backward(d * torch.where(r > 0, (r - rest) / r, 0)[:, None])
        return (r - rest) ** 2 / 2

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (force,) = ctx.saved_tensors
        return -F.pad(grad[:, None] * force, (0, 0, 1, 1)).diff(dim=0), None, None


def periodic_bond_energy(position, box=4.0, rest=1.0):
    return PeriodicBondEnergy.apply(position, box, rest)


def periodic_bond_energy_reference(position, box=4.0, rest=1.0):
    d = position[1:] - position[:-1]
    return ((d - box * (d / box).round()).norm(dim=1) - rest) ** 2 / 2


def build_periodic_bond_energy():
    return periodic_bond_energy, periodic_bond_energy_reference, (leaf(torch.rand(8, 3) * 4),), {"box": 4.0}


def thomas(lower, diagonal, upper, rhs):
    pivot, x = diagonal.clone(), rhs.clone()
    for i in range(1, len(x)):
        ratio = lower[i - 1] / pivot[i - 1]
        pivot[i] -= ratio * upper[i - 1]
        x[i] -= ratio * x[i - 1]
    x[-1] /= pivot[-1]
    for i in reversed(range(len(x) - 1)):
        x[i] = (x[i] - upper[i] * x[i + 1]) / pivot[i]
    return x


class TridiagonalSolve(Function):
    """Solve a diagonally dominant tridiagonal system for [n, columns] right-hand sides."""

    @staticmethod
    def forward(ctx, lower, diagonal, upper, rhs):
        if (diagonal.abs() <= F.pad(lower.abs(), (1, 0)) + F.pad(upper.abs(), (0, 1))).any():
            raise ValueError("the system must be diagonally dominant")
        x = thomas(lower, diagonal, upper, rhs)
        ctx.save_for_backward(lower, diagonal, upper, x)
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        lower, diagonal, upper, x = ctx.saved_tensors
        g = thomas(upper, diagonal, lower, grad)
        return -(g[1:] * x[:-1]).sum(1), -(g * x).sum(1), -(g[:-1] * x[1:]).sum(1), g


def tridiagonal_solve(lower, diagonal, upper, rhs):
    return TridiagonalSolve.apply(lower, diagonal, upper, rhs)


def tridiagonal_solve_reference(lower, diagonal, upper, rhs):
    return torch.linalg.solve(lower.diag(-1) + diagonal.diag() + upper.diag(1), rhs)


def build_tridiagonal_solve():
    args = (uniform(5), leaf(torch.rand(6) + 3), uniform(5), param(6, 2))
    return tridiagonal_solve, tridiagonal_solve_reference, args, {}


class LogDeterminant(Function):
    """The log of the absolute determinant, reusing one LU factorisation."""

    @staticmethod
    def forward(ctx, a):
        lu, pivots = torch.linalg.lu_factor(a)
        ctx.save_for_backward(lu, pivots)
        return lu.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        lu, pivots = ctx.saved_tensors
        identity = torch.eye(lu.shape[-1]).to(lu).expand_as(lu)
        return grad[..., None, None] * torch.linalg.lu_solve(lu, pivots, identity)


def log_determinant(a):
    return LogDeterminant.apply(a)


def log_determinant_reference(a):
    return torch.linalg.slogdet(a).logabsdet


def build_log_determinant():
    return log_determinant, log_determinant_reference, (leaf(torch.randn(4, 12).cov() + torch.eye(4)),), {}


class ChebyshevSeries(Function):
    """The sum over k of coefficients[k] * T_k(x)."""

    @staticmethod
    def forward(ctx, x, coefficients):
        ctx.save_for_backward(x, coefficients)
        b1 = b2 = torch.zeros_like(x)
        for c in coefficients[1:].flip(0):
            b1, b2 = c + 2 * x * b1 - b2, b1
        return coefficients[0] + x * b1 - b2

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, coefficients = ctx.saved_tensors
        t, t_next, u, u_next = torch.ones_like(x), x, torch.zeros_like(x), torch.ones_like(x)
        slope, dc = 0, []
        for k, c in enumerate(coefficients):
            slope = slope + k * c * u
            dc.append((grad * t).sum())
            t, t_next, u, u_next = t_next, 2 * x * t_next - t, u_next, 2 * x * u_next - u
        return grad * slope, torch.stack(dc)


def chebyshev_series(x, coefficients):
    return ChebyshevSeries.apply(x, coefficients)


def chebyshev_series_reference(x, coefficients):
    basis = [x**0, x]
    while len(basis) < len(coefficients):
        basis.append(2 * x * basis[-1] - basis[-2])
    return sum(c * t for c, t in zip(coefficients, basis))


def build_chebyshev_series():
    return chebyshev_series, chebyshev_series_reference, (leaf(torch.rand(3, 5) * 2 - 1), param(5)), {}


class TrapezoidRule(Function):
    """Integrate the last dimension over a fixed, monotonic grid."""

    @staticmethod
    def forward(ctx, y, grid):
        width = grid.diff().abs()
        weight = (F.pad(width, (1, 0)) + F.pad(width, (0, 1))) / 2
        ctx.save_for_backward(weight)
        return y @ weight

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (weight,) = ctx.saved_tensors
        return grad[..., None] * weight, None


def trapezoid_rule(y, grid):
    return TrapezoidRule.apply(y, grid)


def trapezoid_rule_reference(y, grid):
    return torch.trapezoid(y, grid.detach())


def build_trapezoid_rule():
    return trapezoid_rule, trapezoid_rule_reference, (param(3, 9), torch.linspace(0, 1, 9) ** 2), {}


class SpectralDiffusion(Function):
    """Explicit steps of the heat equation on a periodic line."""

    @staticmethod
    def forward(ctx, u, rate, steps):
        if not 0 <= rate <= 0.5 or steps < 0:
            raise ValueError("expected a rate in [0, 0.5] and a step count of at least zero")
        frequency = torch.fft.rfftfreq(u.shape[-1], dtype=torch.float64)
        ctx.gain = ((1 - 4 * rate * (math.pi * frequency).sin() ** 2) ** steps).to(u)
        return torch.fft.irfft(torch.fft.rfft(u) * ctx.gain, u.shape[-1])

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return torch.fft.irfft(torch.fft.rfft(grad) * ctx.gain, grad.shape[-1]), None, None


def spectral_diffusion(u, rate=0.2, steps=5):
    return SpectralDiffusion.apply(u, rate, steps)


def spectral_diffusion_reference(u, rate=0.2, steps=5):
    for _ in range(steps):
        u = u + rate * (u.roll(1, -1) - 2 * u + u.roll(-1, -1))
    return u


def build_spectral_diffusion():
    return spectral_diffusion, spectral_diffusion_reference, (param(2, 16),), {}


class RbfKernel(Function):
    """The Gaussian kernel matrix between two sets of points."""

    @staticmethod
    def forward(ctx, a, b, lengthscale):
        distance = torch.addmm(a.square().sum(1)[:, None] + b.square().sum(1), a, b.T, alpha=-2)
        k = (distance.clamp_min(0) / (-2 * lengthscale**2)).exp()
        ctx.save_for_backward(a, b, k)
        ctx.lengthscale = lengthscale
        return k

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        a, b, k = ctx.saved_tensors
        w = grad * k / ctx.lengthscale**2
        return w @ b - w.sum(1)[:, None] * a, w.T @ a - w.sum(0)[:, None] * b, None


def rbf_kernel(a, b, lengthscale=1.0):
    return RbfKernel.apply(a, b, lengthscale)


def rbf_kernel_reference(a, b, lengthscale=1.0):
    return (-(a[:, None] - b).square().sum(-1) / (2 * lengthscale**2)).exp()


def build_rbf_kernel():
    return rbf_kernel, rbf_kernel_reference, (param(6, 2), param(5, 2)), {}


def leave_one_out_product(x):
    """For each entry, the product of the other entries in the last dimension."""
    before = F.pad(x[..., :-1], (1, 0), value=1.0).double().cumprod(-1)
    after = F.pad(x[..., 1:], (0, 1), value=1.0).double().flip(-1).cumprod(-1).flip(-1)
    return (before * after).to(x.dtype)


def leave_one_out_product_reference(x):
    return torch.where(torch.eye(x.shape[-1], dtype=torch.bool), 1, x[..., None, :]).prod(-1)


def build_leave_one_out_product():
    return leave_one_out_product, leave_one_out_product_reference, (param(3, 6),), {}


class QuaternionRotate(Function):
    """Rotate [n, 3] vectors by [n, 4] quaternions (w, x, y, z), which are normalised first."""

    @staticmethod
    def forward(ctx, q, v):
        q = q / q.norm(dim=1, keepdim=True)
        ctx.save_for_backward(q, v)
        t = 2 * q[:, 1:].cross(v, dim=1)
        return v + q[:, :1] * t + q[:, 1:].cross(t, dim=1)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        q, v = ctx.saved_tensors
        w, u = q[:, :1], q[:, 1:]
        t, dt = 2 * u.cross(v, dim=1), w * grad + grad.cross(u, dim=1)
        dq = torch.cat([(grad * t).sum(1, keepdim=True), t.cross(grad, dim=1) + 2 * v.cross(dt, dim=1)], 1)
        return dq - q * (dq * q).sum(1, keepdim=True), grad + 2 * dt.cross(u, dim=1)


def quaternion_rotate(q, v):
    return QuaternionRotate.apply(q, v)


def quaternion_rotate_reference(q, v):
    w, u = (q / q.norm(dim=1, keepdim=True)).split([1, 3], 1)
    return v + 2 * w * u.cross(v, dim=1) + 2 * u.cross(u.cross(v, dim=1), dim=1)


def build_quaternion_rotate():
    args = (leaf(F.normalize(torch.randn(5, 4), dim=1)), param(5, 3))
    return quaternion_rotate, quaternion_rotate_reference, args, {}


class SoftenedPotential(Function):
    """The Plummer potential of point masses at each probe."""

    @staticmethod
    def forward(ctx, probe, source, mass, softening):
        ctx.save_for_backward(probe, source, mass)
        ctx.square = softening**2
        out = probe.new_zeros(len(probe))
        for part in tiles(len(source), 32):
            out -= ((probe[:, None] - source[part]).square().sum(-1) + ctx.square).rsqrt() @ mass[part]
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        probe, source, mass = ctx.saved_tensors
        dprobe, dsource, dmass = (torch.zeros_like(t) for t in (probe, source, mass))
        for part in tiles(len(source), 32):
            d = probe[:, None] - source[part]
            inverse = (d.square().sum(-1) + ctx.square).rsqrt()
            pull = (grad[:, None] * mass[part] * inverse**3)[..., None] * d
            dprobe += pull.sum(1)
            dsource[part], dmass[part] = -pull.sum(0), -grad @ inverse
        return dprobe, dsource, dmass, None


def softened_potential(probe, source, mass, softening=0.3):
    return SoftenedPotential.apply(probe, source, mass, softening)


def softened_potential_reference(probe, source, mass, softening=0.3):
    return -(mass / ((probe[:, None] - source).square().sum(-1) + softening**2).sqrt()).sum(1)


def build_softened_potential():
    return softened_potential, softened_potential_reference, (param(5, 3), param(8, 3), positive(8)), {}
