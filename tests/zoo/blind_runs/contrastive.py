"""Pairs that train a two-tower model, with negatives from the batch or from a queue."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from .common import faulty, run, sgd, sound, stream

BATCH, WIDTH = 8, 12


class Tower(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(10, 24), nn.Tanh(), nn.Linear(24, WIDTH))

    def forward(self, x):
        return F.normalize(super().forward(x), dim=-1)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = Tower()
        self.text = Tower()
        self.log_scale = nn.Parameter(torch.tensor(2.0))


class Queue(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.stride = stride
        self.start = 0
        self.register_buffer("keys", F.normalize(torch.randn(4 * BATCH, WIDTH), dim=-1))

    def forward(self, keys):
        negatives = self.keys.clone()
        self.keys[self.start : self.start + len(keys)] = keys.detach()
        self.start = (self.start + self.stride) % len(self.keys)
        return negatives


class QueuedTowers(TwoTowers):
    def __init__(self, stride=BATCH):
        super().__init__()
        self.queue = Queue(stride)


def views(step):
    shared, noise = torch.randn(2, BATCH, 10, generator=stream(step))
    return shared, shared + 0.3 * noise


def info_nce(model, images, texts):
    logits = model.log_scale.exp() * images @ texts.T
    labels = torch.arange(len(logits))
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def loss(model, step):
    images, texts = views(step)
    return info_nce(model, model.image(images), model.text(texts))


def logsumexp_loss(model, step):
    images, texts = views(step)
    texts, images = model.text(texts), model.image(images)
    logits = torch.einsum("id,jd->ij", images, texts) / (-model.log_scale).exp()
    return (0.5 * (logits.logsumexp(0) + logits.logsumexp(1)) - logits.diagonal()).mean()


def cached_losses(model, step):
    """Differentiate the loss in the embeddings, then replay each tower in chunks."""
    towers, inputs = (model.image, model.text), views(step)
    with torch.no_grad():
        embeddings = [tower(x) for tower, x in zip(towers, inputs)]
    yield info_nce(model, *(embedding.requires_grad_() for embedding in embeddings))
    for tower, x, embedding in zip(towers, inputs, embeddings):
        for chunk, grad in zip(x.chunk(2), embedding.grad.chunk(2)):
            yield (tower(chunk) * grad).sum()


def split_losses(model, step):
    images, texts = views(step)
    for image_chunk, text_chunk in zip(images.chunk(2), texts.chunk(2)):
        yield info_nce(model, model.image(image_chunk), model.text(text_chunk)) / 2


def queued_loss(model, step):
    images, texts = views(step)
    queries, keys = model.image(images), model.text(texts)
    logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ model.queue(keys).T], 1)
    return -(model.log_scale.exp() * logits).log_softmax(1)[:, 0].mean()


ENTRIES = [
    sound(
        "clip_gradient_cache",
        "Gradient caching replays the towers in chunks against the whole batch's negatives.",
        run(TwoTowers, cached_losses),
        run(TwoTowers, loss),
    ),
    sound(
        "clip_logsumexp",
        "The symmetric loss is written with logsumexp, and the towers run in the other order.",
        run(TwoTowers, logsumexp_loss, sgd),
        run(TwoTowers, loss, sgd),
    ),
    faulty(
        "clip_accumulation_loses_negatives",
        "Plain gradient accumulation leaves each sample only its micro-batch's negatives.",
        run(TwoTowers, split_losses),
        run(TwoTowers, loss),
        step=1,
        place=None,
    ),
    faulty(
        "queue_advances_by_one",
        "The queue's write position advances by one row in place of one batch.",
        run(partial(QueuedTowers, stride=1), queued_loss, sgd),
        run(QueuedTowers, queued_loss, sgd),
        step=2,
        place="queue",
    ),
]
