import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import BF16, F32, faulty, leaf, randn, sound, tiles, up


def doubling(a, b):
    step = 1
    while step < a.shape[1]:
        b = torch.cat([b[:, :step], b[:, step:] + a[:, step:] * b[:, :-step]], 1)
        a = torch.cat([a[:, :step], a[:, step:] * a[:, :-step]], 1)
        step *= 2
    return a, b


def recurrence(fault=None, dtype=F32, n=19, d=6):
    class Scan(Function):
        @staticmethod
        def forward(ctx, gate, x, h0):
            a = up(gate).sigmoid()
            prod, h = doubling(a, up(x))
            h = h + prod * up(h0)[:, None]
            ctx.save_for_backward(a, torch.cat([up(h0)[:, None], h[:, :-1]], 1))
            return h.to(x.dtype), h[:, -1].to(x.dtype).clone()

        @staticmethod
        @once_differentiable
        def backward(ctx, g, g_last):
            a, prev = ctx.saved_tensors
            g = up(g).clone()
            if fault != "final":
                g[:, -1] += g_last
            if fault == "initial":
                prev = F.pad(prev[:, 1:], (0, 0, 1, 0))
            dh = doubling(F.pad(a[:, 1:], (0, 0, 0, 1)).flip(1), g.flip(1))[1].flip(1)
            return dh * prev * a * (1 - a), dh, dh[:, 0] * a[:, 0]

    def fn(gate, x, h0):
        return Scan.apply(gate, x, h0)

    def reference(gate, x, h0):
        h, out = up(h0), []
        for t in range(x.shape[1]):
            h = up(gate[:, t]).sigmoid() * h + up(x[:, t])
            out.append(h)
        return torch.stack(out, 1).to(x.dtype), h.to(x.dtype)

    args = leaf(2, n, d, dtype=dtype), leaf(2, n, d, dtype=dtype), torch.zeros(2, d, dtype=dtype)
    return fn, reference, args, {}


def gated_linear(fault=None, dtype=F32, n=40, d=8):
    def fn(q, k, v, gate):
        dt = q.dtype
        q, k, v, g = up(q), up(k), up(v), F.logsigmoid(up(gate))
        state, out = q.new_zeros(q.shape[0], q.shape[2], v.shape[2]), []
        for t in tiles(q.shape[1], 32):
            c, size = g[:, t].cumsum(1), t.stop - t.start
            if fault == "factor":
                decay = (c.exp()[:, :, None] * (-c).exp()[:, None]).tril()
            else:
                # Segment sums avoid subtracting two large prefix sums.
                decay = g[:, t, None].expand(-1, -1, size).tril(-1).cumsum(1).exp().tril()
            out.append((q[:, t] @ k[:, t].mT * decay) @ v[:, t] + c.exp()[..., None] * q[:, t] @ state)
            state = state * c[:, -1, None, None].exp() + (k[:, t] * decay[:, -1, :, None]).mT @ v[:, t]
        return torch.cat(out, 1).to(dt)

    def reference(q, k, v, gate):
        state, out = 0, []
        for t in range(q.shape[1]):
            state = up(gate[:, t, None, None]).sigmoid() * state + up(k[:, t, :, None]) * up(v[:, t, None])
            out.append(up(q[:, t, None]) @ state)
        return torch.cat(out, 1).to(q.dtype)

    qkv = [leaf(2, n, d, dtype=dtype) for _ in range(3)]
    return fn, reference, (*qkv, leaf(2, n, dtype=dtype, mean=1.0)), {}


def delta_rule(fault=None, n=24, d=8):
    def fn(q, k, v, beta):
        k, beta = F.normalize(k, dim=-1), beta.sigmoid()[..., None]
        state, out = q.new_zeros(q.shape[0], q.shape[2], v.shape[2]), []
        for t in tiles(q.shape[1], 8):
            kt, bt = k[:, t], beta[:, t]
            system = (bt * kt @ kt.mT).tril(-1) + torch.eye(kt.shape[1], dtype=q.dtype)
            u = torch.linalg.solve_triangular(system, bt * (v[:, t] - kt @ state), upper=False)
            out.append(q[:, t] @ state + (q[:, t] @ kt.mT).tril() @ u)
            state = (state.detach() if fault == "carry" else state) + kt.mT @ u
        return torch.cat(out, 1)

    def reference(q, k, v, beta):
        k = F.normalize(k, dim=-1)
        state, out = q.new_zeros(q.shape[0], q.shape[2], v.shape[2]), []
        for t in range(q.shape[1]):
            kt = k[:, t, None]
            state = state + beta[:, t, None, None].sigmoid() * kt.mT @ (v[:, t, None] - kt @ state)
            out.append(q[:, t, None] @ state)
        return torch.cat(out, 1)

    return fn, reference, (leaf(2, n, d), leaf(2, n, d), leaf(2, n, d), leaf(2, n)), {}


def short_conv(fault=None, dtype=BF16, n=18, d=6):
    def taps(x, w):
        windows = F.pad(up(x), (w.shape[1] - 1, 0)).unfold(-1, w.shape[1], 1)
        return windows, (windows * up(w)[:, None]).sum(-1)

    class Conv(Function):
        @staticmethod
        def forward(ctx, x, w, b):
            ctx.save_for_backward(x, w, b)
            return F.silu(taps(x, w)[1] + up(b)[:, None]).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            x, w, b = ctx.saved_tensors
            windows, z = taps(x, w)
            if fault != "bias":
                z = z + up(b)[:, None]
            s = z.sigmoid()
            dz = up(g) * s * (1 + z * (1 - s))
            return taps(dz.flip(-1), w)[1].flip(-1), (windows * dz[..., None]).sum((0, 2)), dz.sum((0, 2))

    def fn(x, w, b):
        return Conv.apply(x, w, b)

    def reference(x, w, b):
        z = F.conv1d(F.pad(up(x), (w.shape[1] - 1, 0)), up(w)[:, None], up(b), groups=w.shape[0])
        return F.silu(z).to(x.dtype)

    args = leaf(2, d, n, dtype=dtype), leaf(d, 4, dtype=dtype, std=0.5), leaf(d, dtype=dtype, std=0.5)
    return fn, reference, args, {}


def advantages(fault=None, n=24, d=4):
    def fn(reward, value, done, gamma=0.99, lam=0.95):
        live = (~done).to(reward.dtype)
        delta = reward + gamma * live * F.pad(value[:, 1:], (0, 1)) - value
        carry, out = torch.zeros_like(delta[:, :1]), []
        for t in reversed(tiles(reward.shape[1], 64)):
            prod, a = doubling(gamma * lam * live[:, t].flip(1), delta[:, t].flip(1))
            if fault == "reset":
                prod = (gamma * lam) ** torch.arange(1, a.shape[1] + 1)
            a = (a + prod * carry).flip(1)
            carry = a[:, :1]
            out.append(a)
        return torch.cat(out[::-1], 1)

    def reference(reward, value, done, gamma=0.99, lam=0.95):
        a, following, out = 0, 0, []
        for t in reversed(range(reward.shape[1])):
            live = (~done[:, t]).to(reward.dtype)
            a = reward[:, t] + gamma * live * (following + lam * a) - value[:, t]
            following = value[:, t]
            out.append(a)
        return torch.stack(out[::-1], 1)

    return fn, reference, (randn(d, n), randn(d, n), torch.rand(d, n) < 0.1), {"gamma": 0.99, "lam": 0.95}


def selective(fault=None, dtype=F32, n=16, d=6):
    def fn(x, dt, a_log, b, c):
        step = up(dt).exp().log1p() if fault == "softplus" else F.softplus(up(dt))
        decay = (-step[..., None] * up(a_log).exp()).exp()
        h = doubling(decay, (step * up(x))[..., None] * up(b)[:, :, None])[1]
        return torch.einsum("btdn,btn->btd", h, up(c)).to(x.dtype)

    def reference(x, dt, a_log, b, c):
        h, out = 0, []
        for t in range(x.shape[1]):
            step = F.softplus(up(dt[:, t, :, None]))
            h = (-step * up(a_log).exp()).exp() * h + step * up(x[:, t, :, None]) * up(b[:, t, None])
            out.append((h * up(c[:, t, None])).sum(-1))
        return torch.stack(out, 1).to(x.dtype)

    x, dt, b, c = (leaf(2, n, size, dtype=dtype) for size in (d, d, 4, 4))
    return fn, reference, (x, dt, leaf(d, 4, std=0.5), b, c), {}


ENTRIES = [
    sound("min_gru_scan", recurrence, "Log-depth scan whose backward is a shifted, reversed scan."),
    sound("ssd_chunked", gated_linear, "Chunked matrix form of a gated recurrence."),
    sound("ssd_chunked_bf16", gated_linear, "Chunked form with a float32 state.", dtype=BF16),
    sound("delta_wy", delta_rule, "A triangular solve per chunk replaces the sequential updates."),
    sound("causal_conv_silu", short_conv, "Recomputes the pre-activation and correlates in reverse."),
    sound("gae_blocked", advantages, "Blocked reverse scan that respects episode ends across blocks."),
    sound("selective_scan", selective, "Parallel scan with half inputs and float32 decay.", dtype=BF16),
    faulty("lru_scan", recurrence, "initial", "The first gate's gradient assumes a zero initial state."),
    faulty("hgrn_scan", recurrence, "final", "The final state's gradient is dropped.", dtype=BF16),
    faulty("gla_chunked", gated_linear, "factor", "exp(-cumsum) overflows when the gates forget strongly."),
    faulty("delta_chunked", delta_rule, "carry", "The gradient does not flow through the carried state."),
    faulty("mamba_conv", short_conv, "bias", "Backward recomputes the pre-activation without the bias."),
    faulty("gae_tiled", advantages, "reset", "The carry between blocks of 64 ignores episode ends."),
    faulty("mamba_scan", selective, "softplus", "Softplus has no threshold and overflows on large steps."),
]
