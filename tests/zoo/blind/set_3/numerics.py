"""Numerical code: solves with implicit gradients, matrix functions and ODE adjoints."""

import torch
from torch.autograd.function import once_differentiable

from .common import labels, leaf, randn, require

ENTRIES = []
sound, faulty = labels(ENTRIES)


def eye(a):
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)


def require_square(a):
    require(a.dim() == 2 and a.shape[0] == a.shape[1], "expected a square matrix")
    require(a.isfinite().all(), "expected a finite matrix")


class Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, transpose):
        require_square(a)
        lu, pivots = torch.linalg.lu_factor(a)
        x = torch.linalg.lu_solve(lu, pivots, b)
        ctx.save_for_backward(lu, pivots, x)
        ctx.transpose = transpose
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        lu, pivots, x = ctx.saved_tensors
        db = torch.linalg.lu_solve(lu, pivots, grad, adjoint=ctx.transpose)
        return -db @ x.T, db, None


@sound
def solve_implicit(n=10):
    """It factors once in float64 and reuses the factors for the adjoint system."""

    def solve(a, b):
        require_square(a)
        require(b.dim() == 2 and torch.linalg.cond(a.detach().double()) < 1e8, "expected a regular system")
        return Solve.apply(a.double(), b.double(), True).to(b.dtype)

    return solve, torch.linalg.solve, (leaf(torch.randn(n, n) + n * torch.eye(n)), randn(n, 3)), {}


@faulty
def solve_same_factors(n=10):
    """Its adjoint solve omits the transpose, which is right only for symmetric matrices."""
    root = torch.randn(n, n)
    args = leaf(root @ root.T / n + torch.eye(n)), randn(n, 3)
    return lambda a, b: Solve.apply(a, b, False), torch.linalg.solve, args, {}


@sound
def ridge_by_qr(n=30):
    """It solves the augmented least-squares problem by QR instead of the normal equations."""

    def ridge(x, y, penalty):
        require(penalty > 0 and x.dim() == y.dim() == 2, "expected matrices and a positive penalty")
        q, r = torch.linalg.qr(torch.cat([x.double(), penalty**0.5 * eye(x).double()]))
        return torch.linalg.solve_triangular(r, q[: len(x)].T @ y.double(), upper=True).to(x.dtype)

    def reference(x, y, penalty):
        return torch.linalg.solve(x.T @ x + penalty * eye(x), x.T @ y)

    return ridge, reference, (randn(n, 6), randn(n, 2)), {"penalty": 0.5}


def covariance_root(x):
    """The square root of I + x'x / rows, by the Denman-Beavers iteration."""
    a = eye(x) + x.T @ x / len(x)
    norm = a.detach().trace()
    y, z = a / norm, eye(a)
    for _ in range(30):
        y, z = (y + torch.linalg.inv(z)) / 2, (z + torch.linalg.inv(y)) / 2
    return y * norm.sqrt()


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, divided_differences):
        values, vectors = torch.linalg.eigh(a)
        require(values[0] > 1e-8 * values[-1], "the matrix is too ill-conditioned")
        ctx.save_for_backward(values, vectors)
        ctx.divided_differences = divided_differences
        return vectors * values.sqrt() @ vectors.T

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        values, vectors = ctx.saved_tensors
        roots = values.sqrt()
        if ctx.divided_differences:
            slopes = (roots[:, None] - roots) / (values[:, None] - values + 1e-12) + torch.diag(0.5 / roots)
        else:
            slopes = 1 / (roots[:, None] + roots)
        return vectors @ (slopes * (vectors.T @ grad @ vectors)) @ vectors.T, None


def eigen_root(x, divided_differences=False):
    x64 = x.double()
    return Root.apply(eye(x64) + x64.T @ x64 / len(x), divided_differences).to(x.dtype)


@sound
def sqrtm_sylvester(n=20):
    """Its backward solves a Sylvester equation in the eigenbasis, which allows repeated eigenvalues."""
    return lambda x: eigen_root(x), covariance_root, (randn(n, 6),), {}


@faulty
def sqrtm_differences(n=20):
    """Its divided differences give zero for repeated eigenvalues, as with orthogonal columns of one norm."""
    return lambda x: eigen_root(x, True), covariance_root, (randn(n, 6),), {}


def taylor(a, terms):
    out = eye(a)
    for k in range(terms, 0, -1):
        out = eye(a) + a @ out / k
    return out


@sound
def expm_squaring(n=6):
    """It scales by the norm, sums a Taylor series in float64 and squares back."""

    def expm(a):
        require_square(a)
        norm = torch.linalg.matrix_norm(a.detach().double(), 1).item()
        require(norm < 80, "the exponential may overflow")
        squarings = int(2 * norm).bit_length()
        return torch.linalg.matrix_power(taylor(a.double() / 2**squarings, 14), 2**squarings).to(a.dtype)

    return expm, torch.linalg.matrix_exp, (randn(n, n, scale=0.5),), {}


@faulty
def expm_series(n=6):
    """It sums twelve Taylor terms without scaling, which fails for matrices of larger norm."""
    return lambda a: taylor(a, 12), torch.linalg.matrix_exp, (randn(n, n, scale=0.2),), {}


def velocity(y, weight, t):
    return torch.tanh(y @ weight) * (1 + 0.1 * t) - y


def midpoint_step(y, weight, t, dt):
    return y + dt * velocity(y + dt / 2 * velocity(y, weight, t), weight, t + dt / 2)


def integrate(y, weight, steps):
    for i in range(steps):
        y = midpoint_step(y, weight, i / steps, 1 / steps)
    return y


class Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, weight, steps, clock_offset):
        require(steps > 0, "expected at least one step")
        states = [y]
        for i in range(steps):
            states.append(midpoint_step(states[-1], weight, i / steps, 1 / steps))
        ctx.save_for_backward(weight, *states[:-1])
        ctx.clock_offset = clock_offset
        return states[-1]

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        weight, *states = (t.detach().requires_grad_() for t in ctx.saved_tensors)
        steps, dweight = len(states), 0
        for i in reversed(range(steps)):
            with torch.enable_grad():
                out = midpoint_step(states[i], weight, (i + ctx.clock_offset) / steps, 1 / steps)
            grad, part = torch.autograd.grad(out, (states[i], weight), grad)
            dweight = dweight + part
        return grad, dweight, None, None


@sound
def ode_discrete_adjoint(n=5):
    """It steps in float32 and replays each stored step for the discrete adjoint."""

    def solve(y, weight, steps):
        dtype = torch.promote_types(y.dtype, torch.float32)
        return Adjoint.apply(y.to(dtype), weight.to(dtype), steps, 0).to(y.dtype)

    return (
        solve,
        integrate,
        (randn(n, 8, dtype=torch.half), randn(8, 8, dtype=torch.half, scale=0.3)),
        {"steps": 8},
    )


@faulty
def ode_reverse_clock(n=5):
    """Its adjoint replays each step at the step's end time instead of its start time."""

    def solve(y, weight, steps):
        return Adjoint.apply(y, weight, steps, 1)

    return solve, integrate, (randn(n, 8), randn(8, 8, scale=0.3)), {"steps": 16}


def contraction(weight):
    return 0.8 * weight / (1 + weight.square().sum()).sqrt()


def iterate(x, weight, steps):
    z = torch.zeros_like(x)
    for _ in range(steps):
        z = torch.tanh(z @ weight + x)
    return z


def equilibrium(x, weight):
    """The fixed point of z = tanh(z w + x), where w is the weight scaled to a contraction."""
    return iterate(x, contraction(weight), 160)


class FixedPoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, series_terms):
        require_square(weight)
        z = iterate(x, weight, 100)
        ctx.save_for_backward(z, weight)
        ctx.series_terms = series_terms
        return z

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        z, weight = ctx.saved_tensors
        slope = 1 - z.square()
        if ctx.series_terms is None:
            dx = torch.linalg.solve(eye(weight) - slope[..., None] * weight, (slope * grad)[..., None])[
                ..., 0
            ]
        else:
            dx = torch.zeros_like(grad)
            for _ in range(ctx.series_terms):
                dx = slope * (grad + dx @ weight.T)
        return dx, z.T @ dx, None


def fixed_point(series_terms):
    def solve(x, weight):
        require(x.dim() == 2, "expected (batch, width)")
        return FixedPoint.apply(x.double(), contraction(weight.double()), series_terms).to(x.dtype)

    return solve


@sound
def equilibrium_implicit(n=4):
    """It differentiates the fixed point by a linear solve instead of unrolling."""
    return fixed_point(None), equilibrium, (randn(n, 6), randn(6, 6)), {}


@faulty
def equilibrium_neumann(n=4):
    """Its backward stops the Neumann series after four terms, before it has converged."""
    return fixed_point(4), equilibrium, (randn(n, 6), randn(6, 6)), {}
