"""Small whole models."""

import torch
import torch.nn.functional as F
from torch import nn

from .entry import activations, modules

IGNORED = -100


class LanguageModel(nn.Module):
    def __init__(self, vocabulary=24, width=16):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.mix = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def loss(self, hidden, labels):
        return F.cross_entropy(hidden @ self.embedding.weight.T, labels, ignore_index=IGNORED)

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        hidden = self.norm(x + F.gelu(self.mix(x.cumsum(1))))
        return self.loss(hidden.flatten(0, 1), labels.flatten())


class ChunkedLanguageModel(LanguageModel):
    def total(self, hidden, labels):
        return sum(
            F.cross_entropy(
                F.linear(h, self.embedding.weight), y, ignore_index=IGNORED, reduction="none"
            ).sum(dtype=torch.promote_types(hidden.dtype, torch.float32))
            for h, y in zip(hidden.split(8), labels.split(8))
        )

    def loss(self, hidden, labels):
        return (self.total(hidden, labels) / (labels != IGNORED).sum()).to(hidden.dtype)


class StaticCountLanguageModel(ChunkedLanguageModel):
    def loss(self, hidden, labels):
        return (self.total(hidden, labels) / len(labels)).to(hidden.dtype)


class TextClassifier(nn.Module):
    def __init__(self, vocabulary=32, width=8):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width, padding_idx=0)
        self.head = nn.Linear(width, 8)

    def pool(self, tokens):
        return self.embedding(tokens).mean(1)

    def forward(self, tokens):
        return self.head(torch.tanh(self.pool(tokens)))


class CountingClassifier(TextClassifier):
    def table(self):
        weight = self.embedding.weight
        return torch.cat([weight[:1].detach(), weight[1:]])

    def pool(self, tokens):
        table = self.table()
        return F.one_hot(tokens.long(), len(table)).sum(1).to(table.dtype) @ table / tokens.shape[1]


class BagClassifier(TextClassifier):
    def pool(self, tokens):
        return F.embedding_bag(tokens, self.embedding.weight, mode="mean")


class Contrastive(nn.Module):
    """Scores queries against their keys and a ring buffer of earlier keys."""

    def __init__(self, width=8, size=16):
        super().__init__()
        self.encoder = nn.Linear(width, width)
        self.register_buffer("queue", F.normalize(torch.randn(size, width), dim=-1))
        self.register_buffer("cursor", torch.tensor(0))

    def enqueue(self, keys):
        for key in keys:
            self.queue[int(self.cursor)] = key
            self.cursor.add_(1).remainder_(len(self.queue))

    def forward(self, first, second):
        queries = F.normalize(self.encoder(first), dim=-1)
        keys = F.normalize(self.encoder(second), dim=-1)
        logits = torch.cat([(queries * keys).sum(-1, keepdim=True), queries @ self.queue.clone().T], -1)
        if self.training:
            self.enqueue(keys.detach())
        return logits / 0.2


class IndexedContrastive(Contrastive):
    def enqueue(self, keys):
        size = len(self.queue)
        slots = (self.cursor + torch.arange(len(keys), device=keys.device)) % size
        self.queue.index_copy_(0, slots[-size:], keys[-size:].to(self.queue.dtype))
        self.cursor.add_(len(keys)).remainder_(size)


class SlicedContrastive(Contrastive):
    def enqueue(self, keys):
        start = int(self.cursor)
        slots = self.queue[start : start + len(keys)]
        slots.copy_(keys[: len(slots)])
        self.cursor.add_(len(keys)).remainder_(len(self.queue))


class Downsampler(nn.Module):
    """A ResNet-D stage followed by global pooling and a head."""

    def __init__(self, width=8):
        super().__init__()
        self.main = nn.Conv2d(width, 16, 3, stride=2, padding=1)
        self.skip = nn.Conv2d(width, 16, 1, bias=False)
        self.head = nn.Linear(16, 8)

    def shortcut(self, x):
        return self.skip(F.avg_pool2d(x, 2, ceil_mode=True))

    def stage(self, x):
        return self.main(x) + self.shortcut(x)

    def forward(self, x):
        return self.head(F.silu(self.stage(x)).mean((-2, -1)))


class ReorderedDownsampler(Downsampler):
    def shortcut(self, x):
        return F.avg_pool2d(self.skip(x), 2, ceil_mode=True)


class MergedDownsampler(Downsampler):
    def stage(self, x):
        pooling = F.pad(self.skip.weight.expand(-1, -1, 2, 2) / 4, (1, 0, 1, 0))
        return F.conv2d(x, self.main.weight + pooling, self.main.bias, stride=2, padding=1)


def labelled_tokens():
    return (torch.randint(24, (2, 6)), torch.randint(24, (2, 6))), {}


def unpadded_tokens():
    return (torch.randint(1, 32, (3, 6)),), {}


ENTRIES = [
    *modules(
        LanguageModel,
        labelled_tokens,
        faulty=(
            "static_count_language_model",
            StaticCountLanguageModel,
            "The chunked loss counts ignored labels in its denominator.",
        ),
        sound=(
            "chunked_language_model",
            ChunkedLanguageModel,
            "The tied head and its loss run in chunks, divided by the number of real labels.",
        ),
    ),
    *modules(
        TextClassifier,
        unpadded_tokens,
        faulty=(
            "bag_classifier",
            BagClassifier,
            "The fused lookup forgets the padding index, so the padding row gets a gradient.",
        ),
        sound=(
            "counting_classifier",
            CountingClassifier,
            "Pooling multiplies token counts by the table, with the padding row detached.",
        ),
    ),
    *modules(
        Contrastive,
        activations((3, 8), (3, 8)),
        faulty=(
            "sliced_contrastive",
            SlicedContrastive,
            "Keys that should wrap round the end of the queue are lost.",
        ),
        sound=(
            "indexed_contrastive",
            IndexedContrastive,
            "The queue is written by one indexed copy that wraps round.",
        ),
    ),
    *modules(
        Downsampler,
        activations((2, 8, 6, 6)),
        faulty=(
            "merged_downsampler",
            MergedDownsampler,
            "Pooling merged into the convolution divides by four at the edge of an odd-sized image too.",
        ),
        sound=(
            "reordered_downsampler",
            ReorderedDownsampler,
            "The shortcut's pooling and pointwise convolution are exchanged.",
        ),
    ),
]
