"""Attention, caches and expert routing."""

import torch

from .common import INF, fused, leaf, pair, positions, row_sum


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


@pair(
    "A key block wholly outside the window makes the running maximum -inf and the output NaN.",
    "Online softmax over key blocks, with a finite initial maximum.",
)
def window_attention(bug, n=16, d=8):
    def masked(q, k, window):
        gap = positions(q, -2)[:, None] - positions(k, -2)
        if window < 1 or q.shape[-2] != k.shape[-2]:
            raise ValueError("needs self-attention and a positive window")
        return scores(q, k).masked_fill((gap < 0) | (gap >= window), -INF)

    def ref(q, k, v, window=8):
        return masked(q, k, window).softmax(-1) @ v

    def fn(q, k, v, window=8):
        top = torch.full_like(q[..., :1], -INF if bug else torch.finfo(q.dtype).min)
        total = acc = 0
        for s, values in zip(masked(q, k, window).split(32, -1), v.split(32, -2)):
            new = torch.maximum(top, s.detach().amax(-1, keepdim=True))
            p, shrink = (s - new).exp(), (top - new).exp()
            total, acc, top = total * shrink + row_sum(p), acc * shrink + p @ values, new
        return acc / total

    return fn, ref, (leaf(2, n, d), leaf(2, n, d), leaf(2, n, d)), {}


@pair(
    "Query heads map to key heads by modulo, which is right only for one key head or equal counts.",
    "Folds each group of query heads into the sequence axis.",
)
def grouped_attention(bug, n=8, d=8):
    def ref(q, k, v, temperature=1.0):
        k, v = (t.repeat_interleave(q.shape[0] // k.shape[0], 0) for t in (k, v))
        return (scores(q, k) / temperature).softmax(-1) @ v

    def fn(q, k, v, temperature=1.0):
        if bug:
            head = positions(q, 0) % k.shape[0]
            return (scores(q, k[head]) / temperature).softmax(-1) @ v[head]
        folded = q.unflatten(0, (k.shape[0], -1)).flatten(1, 2) / temperature
        return (scores(folded, k).softmax(-1) @ v).reshape(*q.shape[:-1], v.shape[-1])

    return fn, ref, (leaf(4, n, d), leaf(4, n, d), leaf(4, n, d)), {}


@pair(
    "Unused cache slots are multiplied by zero, so NaN in uninitialised slots reaches the output.",
    "Masks the whole cache at once; lengths must be positive and fit the cache.",
)
def decode_attention(bug, n=12, d=8):
    def ref(q, k, v, lengths, scale=0.3):
        return torch.stack([(k[i, :m] @ q[i] * scale).softmax(0) @ v[i, :m] for i, m in enumerate(lengths)])

    def fn(q, k, v, lengths, scale=0.3):
        if (lengths < 1).any() or (lengths > k.shape[1]).any():
            raise ValueError("lengths must be positive and fit the cache")
        unused = (positions(k, 1) >= lengths[:, None])[..., None]
        s = row_sum(k.masked_fill(unused, 0) * q[:, None]) * scale
        return (s.masked_fill(unused, -INF).softmax(1) * (v if bug else v.masked_fill(unused, 0))).sum(1)

    return fn, ref, (torch.randn(2, d), *torch.randn(2, 2, n, d), torch.tensor([n, n // 2 + 1])), {}


@pair("The backward omits the derivative of the optional soft cap.", "Recomputes probabilities in backward.")
def capped_softmax(bug, n=8, d=16):
    def ref(x, softcap=None):
        return (x if softcap is None else softcap * (x / softcap).tanh()).softmax(-1)

    def fn(x, softcap=None):
        def backward(g, _, x):
            p = ref(x, softcap)
            dx = p * (g - row_sum(g * p))
            return dx if bug or softcap is None else dx * (1 - (x / softcap).tanh() ** 2)

        return fused(lambda x: ref(x, softcap), backward, x)

    return fn, ref, (leaf(n, d),), {}


@pair(
    "The table cache is keyed without base, so a second base gets the first one's angles.",
    "Caches angles under every argument they depend on, and rotates by complex multiplication.",
)
def rotary(bug, n=8, d=4):
    cache = {}

    def angles(x, base):
        half = x.shape[-1] // 2
        return positions(x, -2)[:, None] * base ** (-torch.arange(half).double() / half)

    def ref(x, base=10000.0):
        (a, b), t = x.chunk(2, -1), angles(x, base)
        c, s = t.cos().to(x), t.sin().to(x)
        return torch.cat([a * c - b * s, a * s + b * c], -1)

    def fn(x, base=10000.0):
        key = (x.shape[-2:], x.device, None if bug else base)
        if key not in cache:
            cache[key] = angles(x, base)
        z = torch.complex(*x.chunk(2, -1)) * torch.complex(cache[key].cos().to(x), cache[key].sin().to(x))
        return torch.cat([z.real, z.imag], -1)

    return fn, ref, (leaf(2, n, 2 * d),), {}


@pair(
    "The causal mask is aligned top-left when there are fewer queries than keys.",
    "Processes query blocks and skips the keys that they cannot see.",
)
def chunked_prefill(bug, n=12, d=8):
    def ref(q, k, v, causal=True):
        seen = positions(k, -2) <= positions(q, -2)[:, None] + k.shape[-2] - q.shape[-2]
        return scores(q, k).masked_fill(~seen & causal, -INF).softmax(-1) @ v

    def fn(q, k, v, causal=True):
        if causal and q.shape[-2] > k.shape[-2]:
            raise ValueError("more queries than keys")
        out, end = [], 0 if bug else k.shape[-2] - q.shape[-2]
        for block in q.split(8, -2):
            end = end + block.shape[-2] if causal else k.shape[-2]
            out.append(ref(block, k[..., :end, :], v[..., :end, :], causal))
        return torch.cat(out, -2)

    return fn, ref, (leaf(2, n, d), leaf(2, n, d), leaf(2, n, d)), {}


@pair("Merging exponentiates raw log-sum-exps, which overflow.", "Merges two partial results by a sigmoid.")
def merge_states(bug, n=8, d=8):
    def ref(a, lse_a, b, lse_b, log_base=1.0):
        w = (torch.stack([lse_a, lse_b]) * log_base).softmax(0)[..., None]
        return a * w[0] + b * w[1]

    def fn(a, lse_a, b, lse_b, log_base=1.0):
        u, v = lse_a[..., None] * log_base, lse_b[..., None] * log_base
        if bug:
            return (a * u.exp() + b * v.exp()) / (u.exp() + v.exp())
        return a * (u - v).sigmoid() + b * (v - u).sigmoid()

    return fn, ref, (leaf(n, d), leaf(n), leaf(n, d), leaf(n)), {}


@pair("A dropless MoE silently drops tokens past 64 per expert.", "Groups tokens by expert, then scatters.")
def expert_matmul(bug, n=16, d=8):
    def ref(x, weight, expert, gain=1.0):
        return gain * torch.einsum("nd,nde->ne", x, weight[expert])

    def fn(x, weight, expert, gain=1.0):
        if ((expert < 0) | (expert >= len(weight))).any():
            raise IndexError("expert out of range")
        out = x.new_zeros(len(x), weight.shape[-1])
        for e, w in enumerate(weight):
            rows = (expert == e).nonzero()[: 64 if bug else None, 0]
            out = out.index_add(0, rows, x[rows] @ w)
        return out * gain

    return fn, ref, (leaf(n, d), leaf(4, d, 6), torch.randint(4, (n,))), {}


@pair(
    "Selects by threshold, so tied logits activate more than k experts.",
    "Takes the softmax of the selected logits only; ties go to the lowest index, as in the reference.",
)
def topk_router(bug, n=8, d=6):
    def ref(logits, k=2):
        rank = logits.argsort(dim=-1, descending=True, stable=True).argsort(-1)
        return logits.masked_fill(rank >= k, -INF).softmax(-1)

    def fn(logits, k=2):
        top, index = (t[..., :k] for t in logits.sort(dim=-1, descending=True, stable=True))
        if bug:
            return logits.masked_fill(logits < top[..., -1:], -INF).softmax(-1)
        return torch.zeros_like(logits).scatter(-1, index, top.softmax(-1))

    return fn, ref, (leaf(n, d),), {}
