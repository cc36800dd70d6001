import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import BF16, F16, F32, faulty, leaf, randn, sound, tiles, up


def dispatch(fault=None, dtype=F32, n=32, d=8):
    def fn(x, ids, weights, w1, w2):
        flat = ids.reshape(-1)
        order = flat.argsort(stable=True)
        if fault == "idle":
            counts = flat[order].unique_consecutive(return_counts=True)[1]
        else:
            counts = torch.bincount(flat, minlength=w1.shape[0])
        token = order // ids.shape[1]
        parts = up(x)[token].split(counts.tolist())
        y = torch.cat([F.silu(p @ up(w1[e])) @ up(w2[e]) for e, p in enumerate(parts)])
        y = y * up(weights).reshape(-1)[order, None]
        out = y.new_zeros(x.shape[0], y.shape[1])
        if fault == "collide":
            out[token] += y
            return out.to(x.dtype)
        return out.index_add(0, token, y).to(x.dtype)

    def reference(x, ids, weights, w1, w2):
        h = F.silu(torch.einsum("td,tkdf->tkf", up(x), up(w1)[ids]))
        return (torch.einsum("tkf,tkfd->tkd", h, up(w2)[ids]) * up(weights)[..., None]).sum(1).to(x.dtype)

    top, ids = randn(n, 4).softmax(-1).topk(1 if fault == "collide" else 2)
    w = leaf(4, d, 12, dtype=dtype, std=0.3), leaf(4, 12, d, dtype=dtype, std=0.3)
    return fn, reference, (leaf(n, d, dtype=dtype), ids, top.to(dtype).requires_grad_(), *w), {}


def router(fault=None, n=12, d=8):
    class Gates(Function):
        @staticmethod
        def forward(ctx, logits, ids):
            picked = logits.gather(-1, ids)
            w = F.logsigmoid(picked).softmax(-1)
            ctx.save_for_backward(picked, w, ids)
            ctx.shape = logits.shape
            return w

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            picked, w, ids = ctx.saved_tensors
            inner = g * w if fault == "diagonal" else (g * w).sum(-1, keepdim=True)
            return g.new_zeros(ctx.shape).scatter_add(-1, ids, w * (g - inner) * (-picked).sigmoid()), None

    def fn(logits, k=2):
        ids = logits.topk(k).indices
        return Gates.apply(logits, ids), ids

    def reference(logits, k=2):
        top, ids = logits.topk(k)
        return top.sigmoid() / top.sigmoid().sum(-1, keepdim=True), ids

    return fn, reference, (leaf(n, d),), {"k": 2}


def swiglu(fault=None, dtype=BF16, n=10, d=24):
    class SwiGLU(Function):
        @staticmethod
        def forward(ctx, gate, value, limit):
            ctx.save_for_backward(gate, value)
            ctx.limit = limit
            a, b = up(gate).clamp(max=limit), up(value).clamp(-limit, limit)
            return (F.silu(a) * (b + 1)).to(gate.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            gate, value = ctx.saved_tensors
            a, b = up(gate).clamp(max=ctx.limit), up(value).clamp(-ctx.limit, ctx.limit)
            s = a.sigmoid()
            da, db = up(g) * (b + 1) * s * (1 + a * (1 - s)), up(g) * a * s
            if fault != "clamp":
                da, db = da * (up(gate) <= ctx.limit), db * (up(value).abs() <= ctx.limit)
            if fault == "reuse":
                # Reusing the activations saves two allocations.
                return gate.data.copy_(da), value.data.copy_(db), None
            return da, db, None

    def fn(gate, value, limit=7.0):
        return SwiGLU.apply(gate, value, limit)

    def reference(gate, value, limit=7.0):
        return (F.silu(up(gate).clamp(max=limit)) * (up(value).clamp(-limit, limit) + 1)).to(gate.dtype)

    return fn, reference, (leaf(n, d, dtype=dtype), leaf(n, d, dtype=dtype)), {}


def grouped_gemm(fault=None, dtype=F16, n=20, d=32):
    class Grouped(Function):
        @staticmethod
        def forward(ctx, x, w, ids):
            ctx.save_for_backward(x, w, ids)
            out = up(x).new_zeros(x.shape[0], w.shape[2])
            depth = x.shape[1] // 16 * 16 if fault == "depth" else x.shape[1]
            for e in range(w.shape[0]):
                for t in tiles(depth, 16):
                    out[ids == e] += up(x[ids == e][:, t]) @ up(w[e, t])
            return out.to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            x, w, ids = ctx.saved_tensors
            dx, dw = torch.zeros_like(x), torch.zeros_like(w)
            for e in range(w.shape[0]):
                rows = ids == e
                dx[rows], dw[e] = (up(g[rows]) @ up(w[e]).T).to(x.dtype), up(x[rows]).T @ up(g[rows])
            return dx, dw, None

    def fn(x, w, ids):
        return Grouped.apply(x, w, ids)

    def reference(x, w, ids):
        return torch.bmm(up(x)[:, None], up(w)[ids]).squeeze(1).to(x.dtype)

    args = leaf(n, d, dtype=dtype), leaf(3, d, 10, dtype=dtype, std=0.2), torch.randint(3, (n,))
    return fn, reference, args, {}


def lora(fault=None, n=7, d=12):
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(randn(10, d, std=0.3), requires_grad=False)
            self.a, self.b = nn.Parameter(randn(4, d, std=0.3)), nn.Parameter(randn(10, 4, std=0.3))
            self.scaling = 2.0

        def forward(self, x):
            return F.linear(x, self.weight) + self.scaling * F.linear(F.linear(x, self.a), self.b)

    class Merged(Function):
        @staticmethod
        def forward(ctx, x, w, a, b, scaling):
            merged = torch.addmm(w, b, a, alpha=scaling)
            ctx.save_for_backward(x, merged, a, b)
            ctx.scaling = scaling
            return x @ merged.T

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            x, merged, a, b = ctx.saved_tensors
            dw = g.reshape(-1, g.shape[-1]).T @ x.reshape(-1, x.shape[-1])
            da = b.T @ dw * (1 if fault == "scaling" else ctx.scaling)
            return g @ merged, dw, da, dw @ a.T * ctx.scaling, None

    class Fused(Plain):
        def forward(self, x):
            return Merged.apply(x, self.weight, self.a, self.b, self.scaling)

    fn, reference = Fused(), Plain()
    reference.load_state_dict(fn.state_dict())
    return fn, reference, (leaf(2, n, d),), {}


def balance(n=16, d=6):
    def fn(logits, ids):
        experts = logits.shape[1]
        share = torch.bincount(ids.reshape(-1), minlength=experts).to(logits.dtype) / ids.numel()
        total = sum((logits[t].softmax(-1) @ share).sum() for t in tiles(logits.shape[0], 8))
        return total * experts / logits.shape[0]

    def reference(logits, ids):
        share = F.one_hot(ids, logits.shape[1]).to(logits.dtype).mean((0, 1))
        return logits.shape[1] * (share * logits.softmax(-1).mean(0)).sum()

    logits = leaf(n, d)
    return fn, reference, (logits, logits.topk(2).indices), {}


ENTRIES = [
    sound("moe_sorted", dispatch, "Sorts tokens by expert and copes with experts that get none."),
    sound("moe_sorted_bf16", dispatch, "Sorted dispatch with a float32 combine.", dtype=BF16),
    sound("sigmoid_router", router, "Renormalises sigmoid scores as a softmax of their logarithms."),
    sound("clamped_swiglu", swiglu, "Recomputes the activation and masks gradients at the clamps."),
    sound("grouped_gemm", grouped_gemm, "Split-K products per expert with a partial last tile."),
    sound("lora_merged", lora, "Merges the adapter into the weight on every call."),
    sound("balance_loss", balance, "Histogram and tiled sum instead of one-hot means."),
    faulty("moe_permute", dispatch, "idle", "An expert without tokens shifts the later experts' weights."),
    faulty("moe_combine", dispatch, "collide", "Indexed += loses contributions when top-k exceeds one."),
    faulty("topk_gates", router, "diagonal", "Backward keeps only the renormalisation's diagonal."),
    faulty("oss_swiglu", swiglu, "clamp", "Gradients pass through the clamp for values beyond the limit."),
    faulty("lean_swiglu", swiglu, "reuse", "Backward overwrites its inputs with their gradients.", dtype=F32),
    faulty("expert_gemm", grouped_gemm, "depth", "The K loop drops the remainder after whole tiles."),
    faulty("lora_fused", lora, "scaling", "The A matrix's gradient lacks the adapter scaling."),
]
