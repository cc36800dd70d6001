"""Language models: normalisation, attention, positions, embeddings and experts."""

import math

import torch
import torch.nn.functional as F

from .core import custom, pair, require, wide


def rms_ref(x, w, eps=1e-5):
    return (wide(x) * torch.rsqrt(wide(x).square().mean(-1, keepdim=True) + eps) * w).to(x.dtype)


@pair(
    rms_ref,
    lambda r, n: (r.normal(3, 4 * n, dtype=torch.half), r.normal(4 * n, dtype=torch.half)),
    "RMSNorm that saves the inverse RMS and works in float32.",
    "Squares before upcasting, so a float16 activation above 256 zeroes its row.",
)
def rms_norm(faulty):
    def forward(x, w, eps=1e-5):
        squares = wide(x * x) if faulty else wide(x) * wide(x)
        rstd = torch.rsqrt(squares.sum(-1, keepdim=True) / x.shape[-1] + eps)
        return (x * rstd * w).to(x.dtype), x, w, rstd

    def backward(g, x, w, rstd):
        unit, gw = x * rstd, wide(g) * w
        return rstd * (gw - unit * (gw * unit).mean(-1, keepdim=True)), (g * unit).sum_to_size(w.shape)

    return custom(forward, backward)


def cross_entropy_ref(logits, target, ignore_index=-100):
    total = F.cross_entropy(logits, target, ignore_index=ignore_index, reduction="sum")
    return total / (target != ignore_index).sum().clamp_min(1)


@pair(
    cross_entropy_ref,
    lambda r, n: (r.normal(n, 19), r.index(19, n)),
    "Fused cross-entropy that computes its gradient in the forward pass.",
    "The gradient is averaged over all tokens, ignored ones included.",
)
def cross_entropy(faulty):
    def forward(logits, target, ignore_index=-100):
        require(logits.ndim == 2, "logits must be (tokens, classes)")
        keep = target != ignore_index
        label = torch.where(keep, target, 0)[:, None]
        z = wide(logits) - logits.amax(1, keepdim=True)
        logp = z - z.exp().sum(1, keepdim=True).log()
        count = keep.sum().clamp_min(1)
        loss = torch.where(keep[:, None], -logp.gather(1, label), 0).sum() / count
        grad = logp.exp().scatter_add(1, label, -torch.ones_like(label, dtype=z.dtype))
        return loss.to(logits.dtype), torch.where(keep[:, None], grad, 0) / (len(target) if faulty else count)

    return custom(forward, lambda g, grad: g * grad)


def attention_ref(q, k, v):
    """Causal attention in which the queries are the last positions of the keys."""
    m, n = q.shape[-2], k.shape[-2]
    require(m <= n, "more queries than keys")
    visible = torch.ones(m, n, dtype=torch.bool, device=q.device).tril(n - m)
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~visible, -math.inf).softmax(-1) @ v


@pair(
    attention_ref,
    lambda r, n: tuple(r.normal(2, n + 3, 8) for _ in range(3)),
    "Causal attention with an online softmax over key tiles.",
    "The causal mask is aligned top-left, which is wrong when decoding with a key cache.",
)
def flash_attention(faulty):
    def scores(q, k):
        m, n = q.shape[-2], k.shape[-2]
        require(m <= n, "more queries than keys")
        hidden = torch.ones(m, n, dtype=torch.bool, device=q.device).triu(1 if faulty else n - m + 1)
        return (wide(q) @ wide(k).mT * q.shape[-1] ** -0.5).masked_fill(hidden, -math.inf)

    def forward(q, k, v):
        s = scores(q, k)
        peak, total, acc = s[..., :1], 0, 0
        for tile, values in zip(s.split(8, -1), wide(v).split(8, -2)):
            new = torch.maximum(peak, tile.amax(-1, keepdim=True))
            p, decay = (tile - new).exp(), (peak - new).exp()
            peak, total, acc = new, total * decay + p.sum(-1, keepdim=True), acc * decay + p @ values
        return (acc / total).to(q.dtype), q, k, v, peak, total

    def backward(g, q, k, v, peak, total):
        g, q, k, v = map(wide, (g, q, k, v))
        p, dp = (scores(q, k) - peak).exp() / total, g @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        return ds @ k, ds.mT @ q, p.mT @ g

    return custom(forward, backward)


def rope_table(x, offset):
    half = x.shape[-1] // 2
    position = torch.arange(x.shape[-2], dtype=torch.float64, device=x.device) + offset
    angle = position[:, None] * 1e4 ** (-torch.arange(half, dtype=torch.float64, device=x.device) / half)
    return angle.cos().to(wide(x).dtype), angle.sin().to(wide(x).dtype)


def rope_ref(x, offset=0):
    cos, sin = rope_table(x, offset)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


@pair(
    rope_ref,
    lambda r, n: (r.normal(2, n, 8), 0),
    "Rotary embedding by complex multiplication, with a cached table.",
    "The table's cache key omits the offset, so later calls reuse the first call's positions.",
)
def rope(faulty):
    cache = {}

    def rotate(x, phase):
        require(x.shape[-1] % 2 == 0, "the head size must be even")
        z = torch.complex(*wide(x).chunk(2, -1)) * phase
        return torch.cat([z.real, z.imag], -1).to(x.dtype)

    def forward(x, offset=0):
        key = (x.shape[-2:], x.dtype, x.device, None if faulty else offset)
        if key not in cache:
            with torch.inference_mode(False):
                cache[key] = torch.complex(*rope_table(x, offset))
        return rotate(x, cache[key]), cache[key]

    return custom(forward, lambda g, phase: rotate(g, phase.conj()))


def embedding_ref(table, ids, padding_idx=None):
    return F.embedding(ids, table, padding_idx)


@pair(
    embedding_ref,
    lambda r, n: (r.normal(7, 5), r.index(7, 2, n), 3),
    "Embedding whose backward is a product with a one-hot matrix.",
    "Tests padding_idx for truth, so padding row 0 receives a gradient.",
)
def embedding(faulty):
    def forward(table, ids, padding_idx=None):
        require(padding_idx is None or -len(table) <= padding_idx < len(table), "bad padding_idx")
        rows = table.index_select(0, ids.flatten())
        return rows.reshape(*ids.shape, table.shape[1]), ids, len(table), padding_idx

    def backward(g, ids, rows, padding_idx):
        g = wide(g).reshape(ids.numel(), g.shape[-1])
        grad = F.one_hot(ids.flatten().long(), rows).to(g.dtype).T @ g
        if bool(padding_idx) if faulty else padding_idx is not None:
            grad[padding_idx] = 0
        return grad

    return custom(forward, backward)


@pair(
    lambda gate, up: F.silu(gate) * up,
    lambda r, n: tuple(r.normal(n, 12, dtype=torch.bfloat16) for _ in range(2)),
    "SwiGLU that recomputes the activation in float32.",
    "The backward writes into its saved buffer, so a second backward through the graph is wrong.",
)
def swiglu(faulty):
    def forward(gate, up):
        gate, up = torch.broadcast_tensors(gate, up)
        return (wide(gate) * wide(gate).sigmoid() * up).to(gate.dtype), gate, wide(up).clone()

    def backward(g, gate, up):
        gate = wide(gate)
        s = gate.sigmoid()
        buffer = up.data if faulty else up.clone()
        return buffer.mul_(g * s * (1 + gate * (-gate).sigmoid())), g * gate * s

    return custom(forward, backward)


def experts_ref(x, weights, route):
    return torch.einsum("td,tde->te", x, weights.index_select(0, route))


@pair(
    experts_ref,
    lambda r, n: (r.normal(2 * n, 6), r.normal(4, 6, 5), torch.arange(2 * n) % 4),
    "A dropless mixture of experts that groups tokens by expert.",
    "Each expert's buffer holds twice the mean load, and further tokens are dropped.",
)
def experts(faulty):
    def kernel(x, weights, route):
        require(((route >= 0) & (route < len(weights))).all(), "no such expert")
        capacity = 2 * math.ceil(len(x) / len(weights)) if faulty else len(x)
        out = x.new_zeros(len(x), weights.shape[2])
        for expert, w in enumerate(weights):
            rows = (route == expert).nonzero()[:capacity, 0]
            out = out.index_copy(0, rows, x[rows] @ w)
        return out

    return kernel


@pair(
    lambda kv, groups: kv.repeat_interleave(groups, 1),
    lambda r, n: (r.normal(2, 1, n, 4), 3),
    "Expands key heads for grouped-query attention, and sums the groups in float32.",
    "The backward sums heads in tiled order, which is right only for one key head.",
)
def repeat_kv(faulty):
    def forward(kv, groups):
        require(groups > 0, "groups must be positive")
        return kv[:, torch.arange(kv.shape[1] * groups, device=kv.device) // groups], groups

    def backward(g, groups):
        if faulty:
            return wide(g).unflatten(1, (groups, -1)).sum(1)
        return wide(g).unflatten(1, (-1, groups)).sum(2)

    return custom(forward, backward)
