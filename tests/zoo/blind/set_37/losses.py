"""Losses that update their own state in training mode."""

import torch
import torch.nn.functional as F
from torch import nn


class CenterLoss(nn.Module):
    """Squared distance to class centers. Each center then moves toward the mean of its rows."""

    def __init__(self, channels, classes):
        super().__init__()
        self.register_buffer("centers", torch.randn(classes, channels))

    def forward(self, x, labels):
        loss = (x - self.centers[labels]).square().sum(1).mean()
        if self.training:
            for label in labels.unique():
                self.centers[label] = 0.75 * self.centers[label] + 0.25 * x[labels == label].detach().mean(0)
        return loss


class ScatterCenterLoss(CenterLoss):
    def forward(self, x, labels):
        error = x - self.centers.index_select(0, labels)
        if self.training:
            self.centers.index_add_(0, labels, error.detach() / labels.bincount()[labels, None], alpha=0.25)
        return error.flatten() @ error.flatten() / len(x)


class OneHotCenterLoss(CenterLoss):
    def forward(self, x, labels):
        member = F.one_hot(labels, len(self.centers)).to(x.dtype)
        loss = F.mse_loss(x, self.centers[labels], reduction="sum") / len(x)
        if self.training:
            self.centers.lerp_(member.T @ x.detach() / member.sum(0).clamp(min=1)[:, None], 0.25)
        return loss


class QueueContrast(nn.Module):
    """InfoNCE against a circular queue of earlier keys. Keys are constants."""

    def __init__(self, channels, slots):
        super().__init__()
        self.register_buffer("queue", F.normalize(torch.randn(slots, channels), dim=1))
        self.register_buffer("head", torch.tensor(0))

    def forward(self, query, key):
        query, key = F.normalize(query, dim=1), F.normalize(key.detach(), dim=1)
        logits = torch.cat([(query * key).sum(1, True), query @ self.queue.clone().T], 1) / 0.2
        if self.training:
            for row in key:
                self.queue[int(self.head)] = row
                self.head.copy_((self.head + 1) % len(self.queue))
        return -logits.log_softmax(1)[:, 0].mean()


def contrast(query, key, queue):
    query = F.normalize(query, dim=1) / 0.2
    positive = (query * key).sum(1)
    total = positive
    for tile in queue.clone().split(8):
        total = torch.logaddexp(total, (query @ tile.T).logsumexp(1))
    return (total - positive).mean()


class SliceContrast(QueueContrast):
    def forward(self, query, key):
        key = F.normalize(key.detach(), dim=1)
        loss = contrast(query, key, self.queue)
        if self.training:
            room = self.queue[int(self.head) :][: len(key)]
            room.copy_(key[: len(room)])
            self.head.add_(len(key)).remainder_(len(self.queue))
        return loss


class ModularContrast(QueueContrast):
    def forward(self, query, key):
        key = F.normalize(key.detach(), dim=1)
        loss = contrast(query, key, self.queue)
        if self.training:
            size = len(self.queue)
            slots = (self.head + torch.arange(len(key), device=key.device)) % size
            self.queue.index_copy_(0, slots[-size:], key[-size:])
            self.head.add_(len(key)).remainder_(size)
        return loss


class CenteredDistillation(nn.Module):
    """Cross entropy against teacher logits, less the running center of earlier batches."""

    def __init__(self, classes):
        super().__init__()
        self.register_buffer("center", torch.zeros(classes))

    def forward(self, student, teacher):
        target = ((teacher.detach() - self.center) / 0.5).softmax(-1)
        if self.training:
            self.center.copy_(0.9 * self.center + 0.1 * teacher.detach().mean(0))
        return -(target * student.log_softmax(-1)).sum(-1).mean()


class TiledDistillation(CenteredDistillation):
    def forward(self, student, teacher):
        teacher = teacher.detach()
        tiles = zip(student.split(4), teacher.split(4), strict=True)
        total = sum(F.cross_entropy(s, (2 * (t - self.center)).softmax(1), reduction="sum") for s, t in tiles)
        if self.training:
            self.center.lerp_(teacher.mean(0), 0.1)
        return total / len(student)


class NativeDistillation(CenteredDistillation):
    def forward(self, student, teacher):
        teacher = teacher.detach()
        if self.training:
            self.center.lerp_(teacher.mean(0), 0.1)
        return F.cross_entropy(student, (2 * (teacher - self.center)).softmax(1))


class Commitment(nn.Module):
    """The commitment loss of a vector quantizer whose codes are moving averages."""

    def __init__(self, channels, codes):
        super().__init__()
        self.register_buffer("sums", torch.randn(codes, channels))
        self.register_buffer("usage", torch.ones(codes))

    def assign(self, x):
        codes = self.sums / (self.usage[:, None] + 1e-5)
        nearest = (x.detach()[:, None] - codes).square().sum(-1).argmin(1)
        return nearest, codes[nearest]

    def forward(self, x):
        nearest, quantized = self.assign(x)
        if self.training:
            member = F.one_hot(nearest, len(self.usage)).to(x.dtype)
            self.usage.copy_(0.9 * self.usage + 0.1 * member.sum(0))
            self.sums.copy_(0.9 * self.sums + 0.1 * member.T @ x.detach())
        return (x - quantized).square().mean()


class ServingCommitment(Commitment):
    def forward(self, x):
        nearest, quantized = self.assign(x)
        if self.training and x.requires_grad:
            self.usage.lerp_(nearest.bincount(minlength=len(self.usage)).to(x.dtype), 0.1)
            self.sums.lerp_(torch.zeros_like(self.sums).index_add_(0, nearest, x.detach()), 0.1)
        return F.mse_loss(x, quantized)


class ScatterCommitment(Commitment):
    def forward(self, x):
        nearest, quantized = self.assign(x)
        if self.training:
            self.usage.mul_(0.9).add_(nearest.bincount(minlength=len(self.usage)).to(x.dtype), alpha=0.1)
            self.sums.mul_(0.9).index_add_(0, nearest, x.detach(), alpha=0.1)
        return F.mse_loss(x, quantized)


class BalancedSoftmax(nn.Module):
    """Cross entropy with logits shifted by the log of class counts. Negative labels are ignored."""

    def __init__(self, classes):
        super().__init__()
        self.register_buffer("counts", torch.ones(classes))

    def forward(self, logits, labels):
        logits, labels = logits[labels >= 0], labels[labels >= 0]
        if self.training:
            for label in labels:
                self.counts[label] += 1
        return F.cross_entropy(logits + self.counts.log(), labels, reduction="sum") / max(len(labels), 1)


class MaskedBalancedSoftmax(BalancedSoftmax):
    def forward(self, logits, labels):
        valid, index = labels >= 0, labels.clamp(min=0)
        if self.training:
            self.counts += index.bincount(minlength=len(self.counts))
        picked = (logits + self.counts.log()).log_softmax(1).gather(1, index[:, None])[:, 0]
        return -(picked * valid).sum() / valid.sum().clamp(min=1)


class HistogramBalancedSoftmax(BalancedSoftmax):
    def forward(self, logits, labels):
        labels = labels.clamp(min=-1)
        histogram = (labels + 1).bincount(minlength=len(self.counts) + 1)[1:]
        if self.training:
            self.counts += histogram
        shifted = torch.where(labels[:, None] >= 0, logits + self.counts.log(), 0)
        return F.cross_entropy(shifted, labels, ignore_index=-1, reduction="sum") / histogram.sum().clamp(
            min=1
        )
