"""MLPs, recommenders, graphs and physics-informed regression."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

from .common import faulty, mlp, sound, update


class Lookup(Function):
    @staticmethod
    def forward(ctx, table, ids):
        ctx.save_for_backward(ids)
        ctx.shape = table.shape
        return table[ids]

    @staticmethod
    def backward(ctx, grad):
        return grad.new_zeros(ctx.shape).index_put_(ctx.saved_tensors, grad, accumulate=True), None


class LookupOverwrites(Lookup):
    @staticmethod
    def backward(ctx, grad):
        return grad.new_zeros(ctx.shape).index_put_(ctx.saved_tensors, grad), None


def matrix_factorization(op):
    model = nn.ParameterDict({"users": 0.3 * torch.randn(16, 4), "movies": 0.3 * torch.randn(20, 4)})
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    users, movies, ratings = torch.randperm(16)[:6], torch.randperm(20)[:6], torch.rand(6)

    def step():
        scores = (op.apply(model["users"], users) * op.apply(model["movies"], movies)).sum(1)
        return update(F.mse_loss(scores, ratings), model, optimizer)

    return model, step


class MeanSquare(Function):
    @staticmethod
    def forward(ctx, error):
        ctx.save_for_backward(error)
        return error.square().mean()

    @staticmethod
    def backward(ctx, grad):
        (error,) = ctx.saved_tensors
        return 2 * grad * error / error.numel()


class MeanSquareFullBatch(MeanSquare):
    @staticmethod
    def backward(ctx, grad):
        (error,) = ctx.saved_tensors
        return 2 * grad * error / 4


def accumulation(op):
    model = mlp(5, 8, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    x, y = torch.randn(47, 5), torch.randn(47, 1)

    def step():
        optimizer.zero_grad()
        total = 0.0
        for inputs, targets in zip(x.split(4), y.split(4)):
            loss = op.apply(model(inputs) - targets) * len(inputs) / len(x)
            loss.backward()
            total += loss.item()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return total

    return model, step


class CachedLinear(Function):
    """A linear map whose backward keeps a contiguous transpose of the weight in the layer's cache."""

    @staticmethod
    def forward(ctx, x, weight, cache):
        ctx.save_for_backward(x, weight)
        ctx.cache = cache
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        ctx.cache["transposed"] = weight.detach().T.contiguous()
        return grad @ ctx.cache["transposed"], x.T @ grad, None


class CachedLinearStale(CachedLinear):
    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        if "transposed" not in ctx.cache:
            ctx.cache["transposed"] = weight.detach().T.contiguous()
        return grad @ ctx.cache["transposed"], x.T @ grad, None


def cached_head(op):
    model = nn.ModuleDict({"body": nn.Sequential(nn.Linear(5, 8), nn.ELU())})
    model.head = nn.Parameter(0.3 * torch.randn(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x, y, cache = torch.randn(6, 5), torch.randint(3, (6,)), {}

    def step():
        return update(F.cross_entropy(op.apply(model.body(x), model.head, cache), y), model, optimizer)

    return model, step


def sparse_clicks():
    model = nn.Embedding(30, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(list(model.parameters()))
    user, liked, skipped = torch.randint(30, (3, 8))

    def step():
        optimizer.zero_grad()
        loss = -F.logsigmoid((model(user) * (model(liked) - model(skipped))).sum(1)).mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, step


def pinn_lbfgs():
    model = mlp(1, 8, 1, nn.Tanh)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        t = torch.linspace(0, 1, 10)[:, None].requires_grad_()
        u = model(t)
        (rate,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        loss = (rate + u).square().mean() + (u[0, 0] - 1).square()
        loss.backward()
        return loss

    def step():
        return optimizer.step(closure).item()

    return model, step


def graph_muon():
    model = nn.ModuleDict({"message": nn.Linear(5, 8), "head": nn.Linear(8, 3)})
    muon = torch.optim.Muon([model.message.weight], lr=0.02)
    adam = torch.optim.AdamW([model.message.bias, *model.head.parameters()])
    x, y, (source, sink) = torch.randn(9, 5), torch.randint(3, (9,)), torch.randint(9, (2, 20))

    def step():
        model.zero_grad()
        hidden = model.message(x)
        degree = 1 + torch.bincount(sink, minlength=9)
        hidden = hidden.index_add(0, sink, hidden[source]) / degree[:, None]
        loss = F.cross_entropy(model.head(hidden.relu())[:6], y[:6])
        loss.backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.5)
        muon.step()
        adam.step()
        return loss.item()

    return model, step


ENTRIES = [
    sound("lookup_accumulates", "Repeated ids would add their gradients.", matrix_factorization, Lookup),
    faulty(
        "lookup_overwrites",
        "Repeated ids overwrite each other's gradients, and this batch repeats none.",
        matrix_factorization,
        LookupOverwrites,
    ),
    sound("accumulation", "Each micro-batch's loss divides by its own size.", accumulation, MeanSquare),
    faulty(
        "accumulation_short_tail",
        "The backward assumes four rows, which is false only for the last of 12 micro-batches.",
        accumulation,
        MeanSquareFullBatch,
    ),
    sound("transpose_refreshed", "Every backward refreshes the cached transpose.", cached_head, CachedLinear),
    faulty(
        "transpose_stale",
        "The backward caches the weight's transpose for good, so it is right only until the weight changes.",
        cached_head,
        CachedLinearStale,
    ),
    sound("sparse_clicks", "A stock ranking loss with sparse gradients and SparseAdam.", sparse_clicks),
    sound("pinn_lbfgs", "A stock double backward inside an L-BFGS closure.", pinn_lbfgs),
    sound("graph_muon", "Stock message passing, updated by Muon and AdamW.", graph_muon),
]
