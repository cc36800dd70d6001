"""Linear algebra, geometry, signals and physics."""

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .entry import faulty, sound
from .helpers import randn, require, require_full_precision, tiles, uniform, widen


@faulty("A linear solve's backward does not transpose the matrix, so it is right only for symmetric ones.")
def implicit_solve():
    class Solve(Function):
        @staticmethod
        def forward(ctx, a, b):
            x = torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b)
            ctx.save_for_backward(a, x)
            return x

        @staticmethod
        def backward(ctx, grad):
            a, x = ctx.saved_tensors
            db = torch.linalg.solve(a, grad)
            return -db @ x.mT, db

    root = torch.randn(5, 5)
    a = (root @ root.T + 5 * torch.eye(5)).requires_grad_()
    return Solve.apply, lambda a, b: torch.linalg.solve(a, b), (a, randn(5, 2)), {}


@sound("A flow's log absolute determinant comes from the diagonal of an LU factorization.")
def lu_log_determinant():
    class LogDet(Function):
        @staticmethod
        def forward(ctx, a):
            require_full_precision(a)
            require(a.shape[-1] == a.shape[-2], "expected square matrices")
            ctx.save_for_backward(a)
            return torch.linalg.lu_factor(a)[0].diagonal(dim1=-2, dim2=-1).abs().log().sum(-1)

        @staticmethod
        def backward(ctx, grad):
            return grad[..., None, None] * torch.linalg.inv(ctx.saved_tensors[0]).mT

    a = (torch.randn(2, 5, 5) + 4 * torch.eye(5)).requires_grad_()
    return LogDet.apply, lambda a: torch.linalg.slogdet(a).logabsdet, (a,), {}


@faulty("Pairwise distances divide by zero in the backward when two points coincide.")
def pairwise_distance():
    class Distance(Function):
        @staticmethod
        def forward(ctx, a, b):
            distance = (a[:, None] - b).square().sum(-1).sqrt()
            ctx.save_for_backward(a, b, distance)
            return distance

        @staticmethod
        def backward(ctx, grad):
            a, b, distance = ctx.saved_tensors
            pull = (grad / distance)[..., None] * (a[:, None] - b)
            return pull.sum(1), -pull.sum(0)

    return Distance.apply, lambda a, b: (a[:, None] - b).norm(dim=-1), (randn(7, 3), randn(9, 3)), {}


@sound("A Gaussian kernel-vector product works on tiles of the source points.")
def rbf_matvec():
    def candidate(x, y, weight):
        require_full_precision(x, y, weight)
        require(x.dim() == y.dim() == 2 and weight.shape == y.shape[:1], "expected one weight per point")
        parts = zip(y.split(8), weight.split(8))
        return sum((-0.5 * (x[:, None] - points).square().sum(-1)).exp() @ w for points, w in parts)

    def reference(x, y, weight):
        return (torch.exp(-((x[:, None] - y) ** 2).sum(-1) / 2) * weight).sum(1)

    return candidate, reference, (randn(7, 3), randn(20, 3), randn(20)), {}


@faulty("A Fourier filter omits the length from irfft, so an odd signal comes back one sample short.")
def fourier_low_pass():
    def candidate(x, gain):
        spectrum = torch.fft.rfft(x)
        return torch.fft.irfft(spectrum * F.pad(gain, (0, spectrum.shape[-1] - len(gain))))

    def reference(x, gain):
        n = x.shape[-1]
        frequency = torch.minimum(torch.arange(n), n - torch.arange(n))
        return torch.fft.ifft(torch.fft.fft(x) * F.pad(gain, (0, n))[frequency]).real

    return candidate, reference, (randn(3, 32), randn(4)), {}


@sound("The quaternion product's backward multiplies by the conjugates.")
def quaternion_product():
    def multiply(a, b):
        scalar = a[..., :1] * b[..., :1] - (a[..., 1:] * b[..., 1:]).sum(-1, keepdim=True)
        vector = (
            a[..., :1] * b[..., 1:] + b[..., :1] * a[..., 1:] + torch.linalg.cross(a[..., 1:], b[..., 1:])
        )
        return torch.cat([scalar, vector], -1)

    class Product(Function):
        @staticmethod
        def forward(ctx, a, b):
            require_full_precision(a, b)
            require(a.shape == b.shape and a.shape[-1] == 4, "expected equal shapes that end in 4")
            ctx.save_for_backward(a, b)
            return multiply(a, b)

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            conjugate = a.new_tensor([1, -1, -1, -1])
            return multiply(grad, b * conjugate), multiply(a * conjugate, grad)

    def reference(a, b):
        w, x, y, z = a.unbind(-1)
        matrix = torch.stack([w, -x, -y, -z, x, w, -z, y, y, z, w, -x, z, -y, x, w], -1)
        return (matrix.unflatten(-1, (4, 4)) @ b[..., None])[..., 0]

    return Product.apply, reference, (randn(10, 4), randn(10, 4)), {}


@faulty("Rodrigues' formula guards the angle with a clamp that zeroes the gradient at the identity.")
def axis_angle_rotation():
    def candidate(rotation, point):
        angle = rotation.norm(dim=-1, keepdim=True)
        axis = rotation / angle.clamp_min(1e-12)
        along = axis * (axis * point).sum(-1, keepdim=True)
        return point * angle.cos() + torch.linalg.cross(axis, point) * angle.sin() + along * (1 - angle.cos())

    def reference(rotation, point):
        x, y, z = rotation.unbind(-1)
        zero = torch.zeros_like(x)
        skew = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
        return (torch.linalg.matrix_exp(skew) @ point[..., None])[..., 0]

    return candidate, reference, (randn(6, 3), randn(6, 3)), {}


@sound("The softened gravitational energy has an analytic force as its backward.")
def softened_gravity():
    def pairs(position):
        offset = position[:, None] - position
        return offset, (offset.square().sum(-1) + 0.1).rsqrt() * ~torch.eye(len(position), dtype=torch.bool)

    class Energy(Function):
        @staticmethod
        def forward(ctx, position, mass):
            require_full_precision(position, mass)
            require(position.dim() == 2 and mass.shape == position.shape[:1], "expected one mass per body")
            ctx.save_for_backward(position, mass)
            return -0.5 * mass @ pairs(position)[1] @ mass

        @staticmethod
        def backward(ctx, grad):
            position, mass = ctx.saved_tensors
            offset, inverse = pairs(position)
            strength = mass[:, None] * mass * inverse**3
            return grad * (strength[..., None] * offset).sum(1), -grad * (inverse @ mass)

    def reference(position, mass):
        i, j = torch.triu_indices(len(mass), len(mass), 1)
        return -(mass[i] * mass[j] / (((position[i] - position[j]) ** 2).sum(-1) + 0.1).sqrt()).sum()

    return Energy.apply, reference, (randn(8, 3), uniform(0.5, 2, 8)), {}


@faulty("A spectral convolution forgets to conjugate the weight in the input's gradient.")
def complex_mode_mixing():
    class Mix(Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad @ weight.mT, x.mH @ grad

    args = tuple(torch.randn(rows, 6, dtype=torch.complex64, requires_grad=True) for rows in (4, 6))
    return Mix.apply, lambda x, weight: torch.einsum("bi,io->bo", x, weight), args, {}


@sound("A LoRA layer has a fused backward for its input, base weight and both factors.")
def lora_linear():
    class Lora(Function):
        @staticmethod
        def forward(ctx, x, weight, down, up, scale):
            require_full_precision(x, weight, down, up)
            require(x.dim() == weight.dim() == down.dim() == up.dim() == 2, "expected matrices")
            require((len(up), down.shape[1]) == weight.shape, "the factors must match the weight")
            ctx.save_for_backward(x, weight, down, up)
            ctx.scale = scale
            return x @ weight.T + x @ down.T @ up.T * scale

        @staticmethod
        def backward(ctx, grad):
            x, weight, down, up = ctx.saved_tensors
            low = grad @ up * ctx.scale
            dweight = grad.T @ x if ctx.needs_input_grad[1] else None
            return grad @ weight + low @ down, dweight, low.T @ x, grad.T @ (x @ down.T) * ctx.scale, None

    def reference(x, weight, down, up, scale):
        return F.linear(x, weight + scale * up @ down)

    return Lora.apply, reference, (randn(5, 12), torch.randn(10, 12), randn(3, 12), randn(10, 3), 2.0), {}


@faulty("A split-K matrix product overwrites its accumulator, so only the last 64-wide tile counts.")
def split_k_matmul():
    class Matmul(Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            out = a.new_zeros(len(a), b.shape[1])
            for t in tiles(len(b), 64):
                torch.mm(a[:, t], b[t], out=out)
            return out

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return grad @ b.T, a.T @ grad

    return Matmul.apply, lambda a, b: a @ b, (randn(8, 32), randn(32, 12)), {}


@sound("A polynomial is evaluated by Horner's rule.")
def horner_polynomial():
    def candidate(x, coefficients):
        require_full_precision(x, coefficients)
        require(coefficients.dim() == 1 and len(coefficients) > 1, "expected degree one or higher")
        out = coefficients[-1]
        for coefficient in coefficients[:-1].flip(0):
            out = torch.addcmul(coefficient, out, x)
        return out

    def reference(x, coefficients):
        return sum(coefficient * x**power for power, coefficient in enumerate(coefficients))

    return candidate, reference, (uniform(-1, 1, 20), randn(5)), {}


@sound("A periodic Laplacian stencil is its own adjoint.")
def periodic_laplacian():
    class Laplacian(Function):
        @staticmethod
        def forward(ctx, u):
            return sum(widen(u).roll(step, dim) - u for step in (1, -1) for dim in (-1, -2)).to(u.dtype)

        @staticmethod
        def backward(ctx, grad):
            return Laplacian.apply(grad)

    def reference(u):
        rows = torch.cat([u[..., -1:, :], u, u[..., :1, :]], -2).diff(2, -2)
        return rows + torch.cat([u[..., -1:], u, u[..., :1]], -1).diff(2, -1)

    return Laplacian.apply, reference, (randn(2, 8, 10),), {}
