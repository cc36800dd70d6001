"""Transformers, adapters and language-model losses."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from .common import faulty, mlp, sound, update, zero_init


class LoRA(Function):
    @staticmethod
    def forward(ctx, x, a, b, scale):
        ctx.save_for_backward(x, a, b)
        ctx.scale = scale
        return scale * (x @ a.T @ b.T)

    @staticmethod
    def backward(ctx, grad):
        x, a, b = ctx.saved_tensors
        grad = grad * ctx.scale
        low = grad @ b
        return low @ a, low.T @ x, grad.T @ (x @ a.T), None


class LoRAUnscaledA(LoRA):
    @staticmethod
    def backward(ctx, grad):
        x, a, b = ctx.saved_tensors
        low = grad @ b
        return ctx.scale * low @ a, low.T @ x, ctx.scale * grad.T @ (x @ a.T), None


def lora_finetune(op):
    model = nn.ModuleDict({"base": nn.Linear(12, 12).requires_grad_(False), "head": nn.Linear(12, 4)})
    model.a = nn.Parameter(torch.randn(2, 12) / 12**0.5)
    model.b = nn.Parameter(torch.zeros(12, 2))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    x, y = torch.randn(8, 12), torch.randint(4, (8,))

    def step():
        hidden = model.base(x) + op.apply(x, model.a, model.b, 4.0)
        return update(F.cross_entropy(model.head(F.gelu(hidden)), y), model, optimizer)

    return model, step


class RMSNorm(Function):
    @staticmethod
    def forward(ctx, x, weight):
        rstd = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x, weight, rstd)
        return x * rstd * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight, rstd = ctx.saved_tensors
        unit, scaled = x * rstd, grad * weight
        dx = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
        return dx, (grad * unit).flatten(0, -2).sum(0)


class RMSNormLateWeight(RMSNorm):
    @staticmethod
    def backward(ctx, grad):
        x, weight, rstd = ctx.saved_tensors
        unit = x * rstd
        dx = weight * rstd * (grad - unit * (grad * unit).mean(-1, keepdim=True))
        return dx, (grad * unit).flatten(0, -2).sum(0)


def prenorm_lm(op):
    model = nn.ModuleDict({"embed": nn.Embedding(20, 8), "ffn": mlp(8, 16, 8, nn.SiLU)})
    model.gain = nn.Parameter(torch.ones(8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95))
    tokens = torch.randint(20, (3, 7))

    def step():
        hidden = model.embed(tokens[:, :-1])
        hidden = hidden + model.ffn(op.apply(hidden, model.gain))
        logits = F.linear(hidden, model.embed.weight)
        return update(F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()), model, optimizer)

    return model, step


class Attention(Function):
    """Returns the output and each row's log-sum-exp, as flash attention does."""

    @staticmethod
    def forward(ctx, q, k, v):
        scores = q @ k.mT * q.shape[-1] ** -0.5
        probs = scores.softmax(-1)
        ctx.save_for_backward(q, k, v, probs)
        return probs @ v, scores.logsumexp(-1)

    @staticmethod
    def backward(ctx, grad, grad_lse):
        q, k, v, probs = ctx.saved_tensors
        dprobs = grad @ v.mT
        delta = (dprobs * probs).sum(-1) - grad_lse
        dscores = probs * (dprobs - delta[..., None]) * q.shape[-1] ** -0.5
        return dscores @ k, dscores.mT @ q, probs.mT @ grad


class AttentionLseSign(Attention):
    @staticmethod
    def backward(ctx, grad, grad_lse):
        q, k, v, probs = ctx.saved_tensors
        dprobs = grad @ v.mT
        delta = (dprobs * probs).sum(-1) + grad_lse
        dscores = probs * (dprobs - delta[..., None]) * q.shape[-1] ** -0.5
        return dscores @ k, dscores.mT @ q, probs.mT @ grad


def attention_tagger(op):
    model = nn.ModuleDict({"qkv": nn.Linear(8, 24, bias=False), "head": nn.Linear(8, 5)})
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    x, tags = torch.randn(2, 6, 8), torch.randint(5, (2, 6))

    def step():
        mixed, _ = op.apply(*model.qkv(x).chunk(3, -1))
        return update(F.cross_entropy(model.head(x + mixed).mT, tags), model, optimizer)

    return model, step


class CrossEntropy(Function):
    @staticmethod
    def forward(ctx, logits, target):
        log_probs = logits.log_softmax(-1)
        ctx.save_for_backward(log_probs, target)
        return F.nll_loss(log_probs, target)

    @staticmethod
    def backward(ctx, grad):
        log_probs, target = ctx.saved_tensors
        return grad * (log_probs.exp() - F.one_hot(target, log_probs.shape[-1])) / len(target), None


class CrossEntropyScalesProbsOnly(CrossEntropy):
    @staticmethod
    def backward(ctx, grad):
        log_probs, target = ctx.saved_tensors
        return (grad * log_probs.exp() - F.one_hot(target, log_probs.shape[-1])) / len(target), None


def bigram_lm(op):
    model = nn.Sequential(nn.Embedding(15, 8), nn.LayerNorm(8), nn.Linear(8, 15))
    optimizer = torch.optim.Adafactor(model.parameters(), lr=1e-2)
    tokens = torch.randint(15, (13,))

    def step():
        return update(op.apply(model(tokens[:-1]), tokens[1:]), model, optimizer)

    return model, step


class MaskedMean(Function):
    @staticmethod
    def forward(ctx, x, mask):
        ctx.save_for_backward(mask)
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)

    @staticmethod
    def backward(ctx, grad):
        (mask,) = ctx.saved_tensors
        share = grad / mask.sum(1, keepdim=True).clamp(min=1)
        return share[:, None] * mask[..., None], None


class MaskedMeanFullLength(MaskedMean):
    @staticmethod
    def backward(ctx, grad):
        (mask,) = ctx.saved_tensors
        return grad[:, None] / mask.shape[1] * mask[..., None], None


def sentence_classifier(op):
    model = nn.ModuleDict({"embed": nn.Embedding(30, 8, padding_idx=0), "head": mlp(8, 8, 3, nn.Tanh)})
    optimizer = torch.optim.Adamax(model.parameters())
    tokens, y = torch.randint(1, 30, (4, 6)), torch.randint(3, (4,))

    def step():
        pooled = op.apply(model.embed(tokens), tokens != 0)
        return update(F.cross_entropy(model.head(pooled), y), model, optimizer)

    return model, step


def rezero_checkpoint(preserve_rng_state):
    branch = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.3), nn.Linear(16, 8))
    model = nn.ModuleDict({"embed": nn.Embedding(12, 8), "branch": branch, "head": nn.Linear(8, 12)})
    model.gate = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    tokens = torch.randint(12, (2, 7))

    def step():
        hidden = model.embed(tokens[:, :-1])
        delta = checkpoint(branch, hidden, use_reentrant=True, preserve_rng_state=preserve_rng_state)
        logits = model.head(hidden + model.gate * delta)
        return update(F.cross_entropy(logits.mT, tokens[:, 1:]), model, optimizer)

    return model, step


def gpt_autocast():
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.1, "gelu", batch_first=True, norm_first=True)
    model = nn.ModuleDict({"embed": nn.Embedding(24, 16), "layer": layer, "head": nn.Linear(16, 24)})
    model.position = nn.Parameter(0.02 * torch.randn(6, 16))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: min(1.0, count / 100))
    tokens, mask = torch.randint(24, (2, 7)), nn.Transformer.generate_square_subsequent_mask(6)

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            hidden = layer(model.embed(tokens[:, :-1]) + model.position, mask, is_causal=True)
            loss = F.cross_entropy(model.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())
        logged = update(loss, model, optimizer)
        scheduler.step()
        return logged

    return model, step


def masked_lm_checkpoint():
    layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2))
    model = nn.ModuleDict({"embed": nn.Embedding(20, 8, 0), "layers": layers, "head": nn.Linear(8, 20)})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=True)
    tokens = torch.randint(2, 20, (2, 6))
    tokens[1, 4:] = 0
    chosen = (torch.arange(6) % 3 == 1) & (tokens != 0)

    def step():
        hidden = model.embed(tokens.masked_fill(chosen, 1))
        for layer in layers:
            hidden = checkpoint(layer, hidden, src_key_padding_mask=tokens == 0, use_reentrant=False)
        loss = F.cross_entropy(model.head(hidden).mT, tokens.masked_fill(~chosen, -100))
        return update(loss, model, optimizer)

    return model, step


def top2_moe():
    experts = nn.ModuleList(mlp(8, 12, 8, nn.SiLU) for _ in range(4))
    model = nn.ModuleDict({"router": nn.Linear(8, 4), "experts": experts, "head": zero_init(nn.Linear(8, 5))})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    x, y = torch.randn(10, 8), torch.randint(5, (10,))

    def step():
        probs = model.router(x).softmax(-1)
        weights, choices = probs.topk(2)
        mixed = torch.zeros_like(x)
        for index, expert in enumerate(experts):
            rows, slots = torch.where(choices == index)
            mixed.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        balance = 4 * (F.one_hot(choices, 4).float().mean((0, 1)) * probs.mean(0)).sum()
        return update(F.cross_entropy(model.head(x + mixed), y) + 0.01 * balance, model, optimizer)

    return model, step


ENTRIES = [
    sound("lora_fused", "The fused adapter scales all three gradients.", lora_finetune, LoRA),
    faulty(
        "lora_unscaled_a",
        "A's gradient lacks the adapter's scale, but is zero while B is zero.",
        lora_finetune,
        LoRAUnscaledA,
    ),
    sound("rmsnorm_fused", "The norm's backward applies the gain before projecting.", prenorm_lm, RMSNorm),
    faulty(
        "rmsnorm_late_weight",
        "The backward applies the gain after the projection, which is right only for a uniform gain.",
        prenorm_lm,
        RMSNormLateWeight,
    ),
    sound("attention_with_lse", "Both outputs have exact gradients.", attention_tagger, Attention),
    faulty(
        "attention_lse_sign",
        "The gradient through the log-sum-exp output has the wrong sign, and the step discards that output.",
        attention_tagger,
        AttentionLseSign,
    ),
    sound("cross_entropy_fused", "The incoming gradient scales both terms.", bigram_lm, CrossEntropy),
    faulty(
        "cross_entropy_scales_probs_only",
        "The incoming gradient, exactly 1 here, multiplies the probabilities but not the one-hot term.",
        bigram_lm,
        CrossEntropyScalesProbsOnly,
    ),
    sound("masked_mean", "Both passes divide by the count of real tokens.", sentence_classifier, MaskedMean),
    faulty(
        "masked_mean_full_length",
        "The backward divides by the padded length, and this batch has no padding.",
        sentence_classifier,
        MaskedMeanFullLength,
    ),
    sound("rezero_checkpoint", "The recomputation replays the dropout mask.", rezero_checkpoint, True),
    faulty(
        "rezero_checkpoint_fresh_mask",
        "The recomputation draws a new dropout mask, while a zero gate sends the branch a zero gradient.",
        rezero_checkpoint,
        False,
    ),
    sound("gpt_autocast", "A stock causal block in bfloat16, at the start of its warm-up.", gpt_autocast),
    sound("masked_lm_checkpoint", "Stock checkpointed encoder layers with padding.", masked_lm_checkpoint),
    sound("top2_moe", "Top-2 routing and a balance loss from stock ops, with fused AdamW.", top2_moe),
]
