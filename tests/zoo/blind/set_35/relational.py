"""Graph, recommendation and retrieval layers. Each base class is the reference for its subclasses."""

import torch
import torch.nn.functional as F
from torch import nn


def adjacency(x, edges):
    """Count the edges from node j to node i in entry [i, j], with one self loop added per node."""
    source, target = F.one_hot(edges, len(x)).to(x)
    return target.T @ source + torch.eye(len(x)).to(x)


def with_loops(x, edges):
    return torch.cat([edges, torch.arange(len(x), device=x.device).expand(2, -1)], 1)


class GraphConv(nn.Module):
    def __init__(self, dim=5, out=7):
        super().__init__()
        self.linear = nn.Linear(dim, out)

    def forward(self, x, edges):
        counts = adjacency(x, edges)
        scale = counts.sum(1).rsqrt()
        return self.linear((scale[:, None] * counts * scale) @ x)


class ScatterGraphConv(GraphConv):
    def forward(self, x, edges):
        source, target = with_loops(x, edges)
        scale = source.bincount().to(x).rsqrt()
        messages = x[source] * (scale[source] * scale[target])[:, None]
        return self.linear(torch.zeros_like(x).index_add(0, target, messages))


class PrescaledGraphConv(GraphConv):
    def forward(self, x, edges):
        source, target = edges
        scale = (target.bincount(minlength=len(x)) + 1).to(x).rsqrt()[:, None]
        h = F.linear(x, self.linear.weight) * scale
        return torch.addcmul(self.linear.bias, h.index_add(0, target, h[source]), scale)


class GraphAttention(nn.Module):
    def __init__(self, dim=5, out=6):
        super().__init__()
        self.linear = nn.Linear(dim, out, bias=False)
        self.score = nn.Linear(out, 2, bias=False)

    def forward(self, x, edges):
        h = self.linear(x)
        sender, receiver = self.score(h).unbind(1)
        scores = F.leaky_relu(receiver[:, None] + sender, 0.2)
        return (scores + adjacency(x, edges).log()).softmax(1) @ h


class SegmentGraphAttention(GraphAttention):
    def forward(self, x, edges):
        h, (source, target) = self.linear(x), with_loops(x, edges)
        sender, receiver = self.score(h).unbind(1)
        scores = F.leaky_relu(receiver[target] + sender[source], 0.2)
        peak = x.new_zeros(len(x)).scatter_reduce(0, target, scores.detach(), "amax", include_self=False)
        weights = (scores - peak[target]).exp()
        total = torch.zeros_like(peak).index_add(0, target, weights)
        return torch.zeros_like(h).index_add(0, target, h[source] * weights[:, None]) / total[:, None]


class EdgeGraphAttention(GraphAttention):
    def forward(self, x, edges):
        h, (source, target) = self.linear(x), with_loops(x, edges)
        sender, receiver = self.score(h).unbind(1)
        scores = F.leaky_relu(receiver[target] + sender[source], 0.2)
        weights = (scores - scores.detach().max()).exp()
        total = x.new_zeros(len(x)).index_add(0, target, weights) + 1e-16
        return torch.zeros_like(h).index_add(0, target, h[source] * (weights / total[target])[:, None])


class History(nn.Module):
    """The mean embedding of the items that a user has seen. Item 0 is padding."""

    def __init__(self, items=30, dim=6):
        super().__init__()
        self.table = nn.Parameter(torch.randn(items, dim))

    def forward(self, items):
        real = (items != 0)[..., None]
        return (F.embedding(items, self.table) * real).sum(-2) / real.sum(-2).clamp_min(1)


class MultihotHistory(History):
    def forward(self, items):
        hot = self.table.new_zeros(*items.shape[:-1], len(self.table))
        real = (items != 0).to(hot)
        return hot.scatter(-1, items, real) @ self.table / real.sum(-1, keepdim=True).clamp_min(1)


class BagHistory(History):
    def forward(self, items):
        real = items != 0
        counts = real.sum(-1).flatten()
        means = F.embedding_bag(items[real].long(), self.table, counts.cumsum(0) - counts, mode="mean")
        return means.reshape(*items.shape[:-1], self.table.shape[1])


class Interaction(nn.Module):
    """A linear layer on the dot products of all pairs of fields."""

    def __init__(self, fields=5, out=3):
        super().__init__()
        self.top = nn.Linear(fields * (fields - 1) // 2, out)

    def forward(self, x):
        dots = [(x[:, i] * x[:, j]).sum(-1) for i in range(x.shape[1]) for j in range(i)]
        return self.top(torch.stack(dots, 1))


class GramInteraction(Interaction):
    def forward(self, x):
        rows, cols = torch.triu_indices(x.shape[1], x.shape[1], 1, device=x.device)
        return self.top(torch.bmm(x, x.mT)[:, rows, cols])


class BilinearInteraction(Interaction):
    def forward(self, x):
        fields, weight = x.shape[1], self.top.weight
        rows, cols = torch.tril_indices(fields, fields, -1, device=x.device)
        forms = weight.new_zeros(len(weight), fields * fields).index_copy(1, rows * fields + cols, weight)
        mixed = torch.einsum("oij,bjd->boid", forms.unflatten(1, (fields, fields)), x)
        return (mixed * x[:, None]).sum((2, 3)) + self.top.bias


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images, texts):
        logits = self.log_scale.exp() * F.normalize(images) @ F.normalize(texts).T
        labels = torch.arange(len(images), device=images.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


class RingContrastive(Contrastive):
    def forward(self, images, texts):
        images, texts = F.normalize(images) * self.log_scale.exp(), F.normalize(texts)
        rows, cols = [], []
        for i, block in enumerate(images.split(4)):
            logits = block @ texts.T
            rows.append(-logits.log_softmax(1).diagonal(4 * i))
            cols.append(logits.logsumexp(0))
        by_text = torch.stack(cols).logsumexp(0) - (images * texts).sum(1)
        return (torch.cat(rows) + by_text).mean() / 2


class DiagonalContrastive(Contrastive):
    def forward(self, images, texts):
        logits = (F.normalize(images) @ F.normalize(texts).T) * self.log_scale.exp().item()
        return ((logits.logsumexp(0) + logits.logsumexp(1)) / 2 - logits.diagonal()).mean()
