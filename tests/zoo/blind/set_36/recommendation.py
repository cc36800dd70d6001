"""Embeddings, feature interactions and ranking losses."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import (
    ints,
    param,
    rows,
    sum_by,
)


class MeanEmbeddingBag(Function):
    """Average the embeddings of [bags, width] ids, leaving out the padding id."""

    @staticmethod
    def forward(ctx, table, ids, padding_idx):
        live = (ids != padding_idx)[..., None]
        ctx.save_for_backward(ids, live)
        ctx.size = len(table)
        return (table[ids] * live).sum(1) / live.sum(1).clamp_min(1)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        ids, live = ctx.saved_tensors
        return sum_by(rows(grad[:, None] * live / ids.shape[1]), ids.flatten(), ctx.size), None, None


def mean_embedding_bag(table, ids, padding_idx=0):
    return MeanEmbeddingBag.apply(table, ids, padding_idx)


def mean_embedding_bag_reference(table, ids, padding_idx=0):
    live = (ids != padding_idx)[..., None]
    return (table[ids] * live).sum(1) / live.sum(1).clamp_min(1)


def build_mean_embedding_bag():
    return mean_embedding_bag, mean_embedding_bag_reference, (param(30, 4), ints(29, 3, 5) + 1), {}


class FactorisationMachine(Function):
    """The sum of the dot products of all pairs of fields in [batch, fields, dim]."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.einsum("bfd,bfd->b", x[:, 1:], x.cumsum(1)[:, :-1])

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        before = F.pad(x.cumsum(1)[:, :-1], (0, 0, 1, 0))
        after = F.pad(x.flip(1).cumsum(1).flip(1)[:, 1:], (0, 0, 0, 1))
        return grad[:, None, None] * (before + after)


def factorisation_machine(x):
    return FactorisationMachine.apply(x)


def factorisation_machine_reference(x):
    return (x @ x.mT).triu(1).sum((1, 2))


def build_factorisation_machine():
    return factorisation_machine, factorisation_machine_reference, (param(4, 5, 6),), {}


class HashedCrossEmbedding(Function):
    """Look up the hashed cross of user and item ids."""

    @staticmethod
    def forward(ctx, table, user, item):
        bucket = (user.int() * 100003 + item.int()) % len(table)
        ctx.save_for_backward(bucket)
        ctx.size = len(table)
        return table.index_select(0, bucket)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return sum_by(grad, *ctx.saved_tensors, ctx.size), None, None


def hashed_cross_embedding(table, user, item):
    return HashedCrossEmbedding.apply(table, user, item)


def hashed_cross_embedding_reference(table, user, item):
    return table[(user.long() * 100003 + item.long()) % len(table)]


def build_hashed_cross_embedding():
    args = (param(37, 4), ints(1000, 8), ints(500, 8))
    return hashed_cross_embedding, hashed_cross_embedding_reference, args, {}


class DotInteraction(Function):
    """The lower triangle of the dot products between the fields of [batch, fields, dim]."""

    @staticmethod
    def forward(ctx, x, include_self):
        _, fields, _ = x.shape
        i, j = torch.tril_indices(fields, fields, 0 if include_self else -1)
        ctx.save_for_backward(x, i, j)
        return (x @ x.mT)[:, i, j]

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, i, j = ctx.saved_tensors
        g = grad.new_zeros(len(x), x.shape[1], x.shape[1])
        g[:, i, j] = grad
        return (g + g.mT) @ x, None


def dot_interaction(x, include_self=False):
    return DotInteraction.apply(x, include_self)


def dot_interaction_reference(x, include_self=False):
    i, j = torch.tril_indices(x.shape[1], x.shape[1], 0 if include_self else -1)
    return (x[:, i] * x[:, j]).sum(-1)


def build_dot_interaction():
    return dot_interaction, dot_interaction_reference, (param(3, 5, 4),), {}


class InBatchSoftmax(Function):
    """Two-tower retrieval loss; other rows with the same item id are not negatives."""

    @staticmethod
    def forward(ctx, user, item, item_id, temperature):
        logits = user @ item.T / temperature
        hit = (item_id[:, None] == item_id).fill_diagonal_(False)
        lse = logits.masked_fill(hit, -math.inf).logsumexp(1)
        ctx.save_for_backward(user, item, lse)
        ctx.temperature = temperature
        return (lse - logits.diagonal()).mean()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        user, item, lse = ctx.saved_tensors
        g = (user @ item.T / ctx.temperature - lse[:, None]).exp()
        g.diagonal().sub_(1)
        g *= grad / (len(user) * ctx.temperature)
        return g @ item, g.T @ user, None, None


def in_batch_softmax(user, item, item_id, temperature=1.0):
    return InBatchSoftmax.apply(user, item, item_id, temperature)


def in_batch_softmax_reference(user, item, item_id, temperature=1.0):
    hit = (item_id[:, None] == item_id) & ~torch.eye(len(user), dtype=torch.bool)
    logits = (user @ item.T / temperature).masked_fill(hit, -math.inf)
    return F.cross_entropy(logits, torch.arange(len(user)))


def build_in_batch_softmax():
    args = (param(5, 4), param(5, 4), torch.tensor([31, 7, 112, 58, 90]))
    return in_batch_softmax, in_batch_softmax_reference, args, {}


class CrossLayer(Function):
    """The low-rank DCN layer first * (x @ down @ up + bias) + x."""

    @staticmethod
    def forward(ctx, first, x, down, up, bias):
        first, x = torch.broadcast_tensors(first, x)
        low = x @ down
        ctx.save_for_backward(first, x, down, up, bias, low)
        return torch.addcmul(x, first, low @ up + bias)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        first, x, down, up, bias, low = ctx.saved_tensors
        g = grad * first
        dlow = g @ up.T
        return (
            grad * (low @ up + bias),
            grad + dlow @ down.T,
            rows(x).T @ rows(dlow),
            rows(low).T @ rows(g),
            g,
        )


def cross_layer(first, x, down, up, bias):
    return CrossLayer.apply(first, x, down, up, bias)


def cross_layer_reference(first, x, down, up, bias):
    return first * (x @ down @ up + bias) + x


def build_cross_layer():
    args = (param(4, 6), param(4, 6), param(6, 2), param(2, 6), param(6))
    return cross_layer, cross_layer_reference, args, {}


class ClickLoss(Function):
    """Binary cross entropy of logits against boolean clicks, with one exponential."""

    @staticmethod
    def forward(ctx, logits, clicked):
        tail = (-logits.abs()).exp()
        ctx.save_for_backward(logits, clicked, tail)
        return (logits.clamp_min(0) - logits * clicked + tail.log1p()).mean()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        logits, clicked, tail = ctx.saved_tensors
        p = (logits > 0).to(tail) - logits.sign() * tail / (1 + tail)
        return grad * (p - clicked.to(p)) / p.numel(), None


def click_loss(logits, clicked):
    return ClickLoss.apply(logits, clicked)


def click_loss_reference(logits, clicked):
    return F.binary_cross_entropy_with_logits(logits, clicked.to(logits))


def build_click_loss():
    return click_loss, click_loss_reference, (param(16), torch.rand(16) < 0.3), {}


class BprLoss(Function):
    """Bayesian personalised ranking loss for [n, 3] triples of user, liked item and other item."""

    @staticmethod
    def forward(ctx, users, items, triples):
        user, liked, other = triples.T
        margin = torch.linalg.vecdot(users[user], items[liked] - items[other])
        ctx.save_for_backward(users, items, triples, margin)
        return -F.logsigmoid(margin)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        users, items, triples, margin = ctx.saved_tensors
        user, liked, other = triples.T
        g = (-grad * (-margin).sigmoid())[:, None]
        push = g * users[user]
        ditems = sum_by(push, liked, len(items)) - sum_by(push, other, len(items))
        return sum_by(g * (items[liked] - items[other]), user, len(users)), ditems, None


def bpr_loss(users, items, triples):
    return BprLoss.apply(users, items, triples)


def bpr_loss_reference(users, items, triples):
    user, liked, other = triples.T
    return -F.logsigmoid((users[user] * (items[liked] - items[other])).sum(1))


def build_bpr_loss():
    return bpr_loss, bpr_loss_reference, (param(6, 4), param(9, 4), ints(6, 8, 3)), {}


def churn_cox_loss(risk, duration, churned):
    """Negative Cox partial log-likelihood, with Breslow's rule for ties."""
    order = duration.argsort(descending=True, stable=True)
    ranked = risk[order]
    return ((ranked.logcumsumexp(0) - ranked) * churned[order]).sum()


def churn_cox_loss_reference(risk, duration, churned):
    at_risk = duration >= duration[:, None]
    return ((torch.where(at_risk, risk, -math.inf).logsumexp(1) - risk) * churned).sum()


def build_churn_cox_loss():
    args = (param(10), torch.rand(10) * 30, torch.rand(10) < 0.7)
    return churn_cox_loss, churn_cox_loss_reference, args, {}


class QuotientEmbedding(Function):
    """The product of two small tables, indexed by the quotient and the remainder of each id."""

    @staticmethod
    def forward(ctx, coarse, fine, ids):
        ctx.save_for_backward(coarse, fine, ids)
        return F.embedding(ids // len(fine), coarse) * F.embedding(ids % len(fine), fine)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        coarse, fine, ids = ctx.saved_tensors
        high, low, g = ids.flatten() // len(fine), ids.flatten() % len(fine), rows(grad)
        return sum_by(g * fine[low], high, len(coarse)), sum_by(g * coarse[high], low, len(fine)), None


def quotient_embedding(coarse, fine, ids):
    return QuotientEmbedding.apply(coarse, fine, ids)


def quotient_embedding_reference(coarse, fine, ids):
    return (coarse[:, None] * fine).flatten(0, 1)[ids]


def build_quotient_embedding():
    return quotient_embedding, quotient_embedding_reference, (param(5, 4), param(6, 4), ints(30, 3, 4)), {}
