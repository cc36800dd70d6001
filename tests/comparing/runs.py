"""A small language model and its training loop, with a switch for each way to change either."""

import copy
import math
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, LENGTH, BATCH = 24, 16, 8, 4
ADAMW = partial(torch.optim.AdamW, lr=1e-2)


class Attention(nn.Module):
    def __init__(self, fused=False, diagonal=0, dropout=0.0):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.register_buffer("mask", torch.ones(BATCH * LENGTH, BATCH * LENGTH).tril(diagonal).bool())
        self.fused, self.dropout = fused, nn.Dropout(dropout)

    def forward(self, x, documents=None):
        q, k, v = (f(x).unflatten(-1, (2, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        mask = self.mask[: x.shape[1], : x.shape[1]]
        mask = mask if documents is None else mask & (documents[:, None] == documents)
        if self.fused:
            y = functional.scaled_dot_product_attention(q, k, v, mask)
        else:
            y = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~mask, -math.inf).softmax(-1) @ v
        return self.dropout(self.out(y.transpose(1, 2).flatten(2)))


class Block(nn.Module):
    def __init__(self, activation=nn.GELU, detached=False, recomputed=None, **attention):
        super().__init__()
        self.norm1, self.attention, self.norm2 = (
            nn.LayerNorm(WIDTH),
            Attention(**attention),
            nn.LayerNorm(WIDTH),
        )
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), activation(), nn.Linear(2 * WIDTH, WIDTH))
        self.detached, self.recomputed, self.gain = detached, recomputed, 1.0

    def forward(self, x, documents):
        if self.recomputed is None:
            return self.compute(x, documents)
        return checkpoint(self.compute, x, documents, **{"use_reentrant": False} | self.recomputed)

    def compute(self, x, documents):
        x = x + self.attention(self.norm1(x), documents)
        return x + self.mlp(self.gain * self.norm2(x.detach() if self.detached else x))


class Model(nn.Module):
    """`blocks` has the options of every block, and `second` those of the second alone."""

    def __init__(self, tied=True, blocks=None, second=None):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList([Block(**blocks or {}), Block(**(blocks or {}) | (second or {}))])
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        nn.init.normal_(self.tokens.weight, std=0.2)
        self.head.weight = self.tokens.weight if tied else nn.Parameter(self.tokens.weight.detach().clone())

    def forward(self, tokens, documents=None):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]) % LENGTH)
        for block in self.blocks:
            x = block(x, documents)
        return self.head(self.norm(x))


def batches(seed=1):
    """Tokens and labels, without end. The later rows have fewer labels."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)
        kept = torch.arange(LENGTH) < LENGTH - 2 * torch.arange(BATCH)[:, None]
        yield tokens[:, :-1], tokens[:, 1:].where(kept, -100)


def loss_of(model, tokens, labels, reduction="mean", **options):
    logits = model(tokens, **options).float().flatten(0, 1)
    return functional.cross_entropy(logits, labels.flatten(), reduction=reduction)


def whole(model, tokens, labels):
    loss_of(model, tokens, labels).backward()


def in_two(weigh):
    """Two micro-batches, whose summed losses `weigh` divides: it gets their labels and the whole batch's."""

    def backward(model, tokens, labels):
        for some, theirs in zip(tokens.chunk(2), labels.chunk(2)):
            (loss_of(model, some, theirs, "sum") / weigh((theirs >= 0).sum(), (labels >= 0).sum())).backward()

    return backward


def packed(apart):
    def backward(model, tokens, labels):
        documents = torch.arange(BATCH).repeat_interleave(LENGTH) * apart
        loss_of(model, tokens.reshape(1, -1), labels, documents=documents).backward()

    return backward


def under_autocast(model, tokens, labels, dtype=torch.bfloat16):
    with torch.autocast("cpu", dtype):
        loss = loss_of(model, tokens, labels)
    loss.backward()


class HandAdam:
    """No torch optimizer: plain in-place updates."""

    def __init__(self, parameters, lr=1e-2, corrected=True):
        self.parameters, self.lr, self.corrected, self.count = list(parameters), lr, corrected, 0
        self.moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in self.parameters]

    @torch.no_grad()
    def step(self):
        self.count += 1
        first, second = (1 - beta**self.count if self.corrected else 1 for beta in (0.9, 0.999))
        for p, (m, v) in zip(self.parameters, self.moments):
            m.mul_(0.9).add_(0.1 * p.grad)
            v.mul_(0.999).add_(0.001 * p.grad**2)
            p -= self.lr * (m / first / ((v / second).sqrt() + 1e-8) + 0.01 * p)

    def zero_grad(self):
        for p in self.parameters:
            p.grad = None


class WithMasters:
    """AdamW on float32 copies of the parameters."""

    def __init__(self, parameters, lr=1e-4, copies_back=True):
        self.pairs = [(p, p.detach().float().clone().requires_grad_()) for p in parameters]
        self.inner, self.copies_back = (
            torch.optim.AdamW([master for _, master in self.pairs], lr),
            copies_back,
        )

    @torch.no_grad()
    def step(self):
        for p, master in self.pairs:
            master.grad, p.grad = p.grad.float(), None
        self.inner.step()
        for p, master in self.pairs if self.copies_back else ():
            p.copy_(master)

    def zero_grad(self):
        self.inner.zero_grad()


def train(
    backward=whole,
    optimizer=ADAMW,
    prepare=lambda model: model,
    clip=None,
    zeroes=True,
    average=None,
    data=batches,
    **options,
):
    model = prepare(Model(**options))
    stepper = optimizer(model.parameters())
    averaged = average and copy.deepcopy(model)
    for tokens, labels in data():
        backward(model, tokens, labels)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        stepper.step()
        if zeroes:
            stepper.zero_grad()
        with torch.no_grad() if average else nullcontext():
            for mean, p in zip(averaged.parameters(), model.parameters()) if average else ():
                mean.lerp_(p, 1 - average)


def run(**options):
    return partial(train, **options)
