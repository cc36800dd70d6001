import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import BF16, F32, faulty, leaf, sound, up


def fft_conv(fault=None, dtype=F32, n=20, d=4):
    def fn(x, kernel):
        length = x.shape[-1]
        need = length if fault == "wrap" else length + kernel.shape[-1] - 1
        size = 1 << max(need - 1, 1).bit_length()
        spectrum = torch.fft.rfft(up(x), size) * torch.fft.rfft(up(kernel), size)
        return torch.fft.irfft(spectrum, size)[..., :length].to(x.dtype)

    def reference(x, kernel):
        padded = F.pad(up(x), (kernel.shape[-1] - 1, 0))
        return F.conv1d(padded, up(kernel).flip(-1)[:, None], groups=x.shape[1]).to(x.dtype)

    return fn, reference, (leaf(2, d, n, dtype=dtype), leaf(d, 7, dtype=dtype, std=0.4)), {}


def pair_energy(fault=None, n=10, d=3):
    class Energy(Function):
        @staticmethod
        def forward(ctx, x, charge, box):
            gap = x[:, None] - x
            if fault == "image":
                gap = gap - box * (gap > box / 2) + box * (gap < -box / 2)
            else:
                gap = gap - box * (gap / box).round()
            inv = (gap.square().sum(-1) + 0.25).rsqrt().fill_diagonal_(0)
            ctx.save_for_backward(gap, inv, charge)
            return charge @ inv @ charge / 2

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            gap, inv, charge = ctx.saved_tensors
            dx = -((torch.outer(charge, charge) * inv**3)[..., None] * gap).sum(1)
            return g * (dx / 2 if fault == "half" else dx), g * (inv @ charge), None

    def fn(x, charge, box=4.0):
        return Energy.apply(x, charge, box)

    def reference(x, charge, box=4.0):
        i, j = torch.triu_indices(x.shape[0], x.shape[0], 1)
        gap = x[i] - x[j]
        gap = gap - box * (gap / box).round()
        return (charge[i] * charge[j] / (gap.pow(2).sum(-1) + 0.25).sqrt()).sum()

    return fn, reference, ((torch.rand(n, d) * 4).requires_grad_(), leaf(n)), {"box": 4.0}


def implicit_step(fault=None, n=12, d=3):
    def thomas(low, mid, high, rhs):
        c, y = [high[0] / mid[0]], [rhs[0] / mid[0]]
        for i in range(1, len(mid)):
            pivot = mid[i] - low[i] * c[-1]
            c.append(high[i] / pivot)
            y.append((rhs[i] - low[i] * y[-1]) / pivot)
        for i in reversed(range(len(mid) - 1)):
            y[i] = y[i] - c[i] * y[i + 1]
        return torch.stack(y)

    class Solve(Function):
        @staticmethod
        def forward(ctx, r, u):
            x = thomas(-r, 1 + 2 * r, -r, u)
            ctx.save_for_backward(r, x)
            return x

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            r, x = ctx.saved_tensors
            low, high = (r, r) if fault == "adjoint" else (r.roll(1), r.roll(-1))
            lam, padded = thomas(-low, 1 + 2 * r, -high, g), F.pad(x, (0, 0, 1, 1))
            return (lam * (padded[2:] + padded[:-2] - 2 * x)).sum(1), lam

    def fn(log_kappa, u, dt=0.5):
        return Solve.apply(dt * log_kappa.exp(), u)

    def reference(log_kappa, u, dt=0.5):
        r = dt * log_kappa.exp()
        return torch.linalg.solve(torch.diag(1 + 2 * r) - torch.diag(r[1:], -1) - torch.diag(r[:-1], 1), u)

    return fn, reference, (leaf(n, std=0.5), leaf(n, d)), {"dt": 0.5}


def edge_softmax(fault=None, dtype=F32, n=24, d=3):
    class Segments(Function):
        @staticmethod
        def forward(ctx, score, node):
            s = up(score)
            table = s.new_zeros(int(node.max()) + 1, s.shape[1])
            index = node[:, None].expand_as(s)
            peak = table.scatter_reduce(0, index, s, "amax", include_self=fault == "peak")
            e = (s - peak[node]).exp()
            p = e / (table.index_add(0, node, e)[node] + 1e-16)
            ctx.save_for_backward(p, node, table)
            return p.to(score.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            p, node, table = ctx.saved_tensors
            return p * (g - table.index_add(0, node, p * g)[node]), None

    def fn(score, node):
        return Segments.apply(score, node)

    def reference(score, node):
        out = torch.zeros_like(up(score))
        for i in node.unique():
            out[node == i] = up(score)[node == i].softmax(0)
        return out.to(score.dtype)

    return fn, reference, (leaf(n, d, dtype=dtype), torch.randint(6, (n,))), {}


def laplacian(fault=None, n=8, d=10):
    def stencil(u, hy, hx):
        h, w = u.shape
        flat = u.as_strided((h * w,), (1,)) if fault == "strides" else u.reshape(-1)
        i, j = torch.arange(h)[:, None], torch.arange(w)
        mid = flat[i * w + j]
        across = (flat[i * w + (j + 1) % w] - mid) + (flat[i * w + (j - 1) % w] - mid)
        down = (flat[(i + 1) % h * w + j] - mid) + (flat[(i - 1) % h * w + j] - mid)
        return across / hx**2 + down / hy**2

    class Laplacian(Function):
        @staticmethod
        def forward(ctx, u, hy, hx):
            ctx.spacing = (hx, hy) if fault == "spacing" else (hy, hx)
            return stencil(u, hy, hx)

        @staticmethod
        def backward(ctx, g):
            # The periodic Laplacian is its own adjoint.
            return stencil(g.contiguous(), *ctx.spacing), None, None

    def fn(u, hy=0.5, hx=0.5):
        return Laplacian.apply(u, hy, hx)

    def reference(u, hy=0.5, hx=0.5):
        return (u.roll(1, 0) + u.roll(-1, 0) - 2 * u) / hy**2 + (u.roll(1, 1) + u.roll(-1, 1) - 2 * u) / hx**2

    return fn, reference, (leaf(n, d),), {"hy": 0.5, "hx": 0.5}


def sinkhorn(fault=None, n=7, d=9):
    def fn(cost, epsilon=0.5, steps=5):
        z = -cost / epsilon
        f, g = torch.zeros_like(z[:, :1]), torch.zeros_like(z[:1])
        for i in range(steps):
            f = -(z + g).logsumexp(1, keepdim=True)
            if fault == "detach" and i < steps - 1:
                f = f.detach()
            g = -(z + f).logsumexp(0, keepdim=True)
        return (z + f + g).exp()

    def reference(cost, epsilon=0.5, steps=5):
        z = -cost / epsilon
        for _ in range(steps):
            z = z.log_softmax(1).log_softmax(0)
        return z.exp()

    return fn, reference, (torch.rand(n, d).requires_grad_(),), {"epsilon": 0.5, "steps": 5}


ENTRIES = [
    sound("fft_long_conv", fft_conv, "FFT error is spread evenly over outputs of any size."),
    sound("periodic_coulomb", pair_energy, "Full pair matrix with analytic forces under periodic images."),
    sound("thomas_adjoint", implicit_step, "Tridiagonal sweep with an adjoint solve for backward."),
    sound("edge_softmax", edge_softmax, "Scatter softmax over unsorted and empty segments."),
    sound("edge_softmax_bf16", edge_softmax, "Half scores with float32 segment sums.", dtype=BF16),
    sound("periodic_laplacian", laplacian, "Flat indexing, with the stencil reused as its own backward."),
    sound("sinkhorn_dual", sinkhorn, "Iterates on dual potentials instead of the whole plan."),
    faulty("hyena_conv", fft_conv, "wrap", "The FFT size ignores the kernel, so some lengths wrap round."),
    faulty("md_energy", pair_energy, "image", "Only one periodic image is undone for unwrapped positions."),
    faulty("md_forces", pair_energy, "half", "The energy's factor of a half is wrongly kept in the forces."),
    faulty("diffusion_solve", implicit_step, "adjoint", "Backward solves with the untransposed matrix."),
    faulty("gat_softmax", edge_softmax, "peak", "The maximum starts at zero, so low scores underflow."),
    faulty("stencil_flat", laplacian, "strides", "Forward reads the field as if it were contiguous."),
    faulty("stencil_aniso", laplacian, "spacing", "Backward swaps the two grid spacings."),
    faulty("sinkhorn_lean", sinkhorn, "detach", "Early iterations are detached, truncating the gradient."),
]
