"""Recurrent networks, scans and speech losses."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

from .common import faulty, sound, update


class Scan(Function):
    """h[t] = decay[t] * h[t - 1] + x[t], starting from the given state."""

    @staticmethod
    def forward(ctx, decay, x, initial):
        states = [initial]
        for t in range(len(x)):
            states.append(decay[t] * states[-1] + x[t])
        ctx.save_for_backward(decay, torch.stack(states[:-1]))
        return torch.stack(states[1:])

    @staticmethod
    def backward(ctx, grad):
        decay, previous = ctx.saved_tensors
        dx, carry = torch.zeros_like(grad), torch.zeros_like(grad[0])
        for t in reversed(range(len(grad))):
            dx[t] = grad[t] + carry
            carry = dx[t] * decay[t]
        return dx * previous, dx, carry


class ScanSkipsFirstDecay(Scan):
    @staticmethod
    def backward(ctx, grad):
        decay, previous = ctx.saved_tensors
        ddecay, dx, carry = torch.zeros_like(decay), torch.zeros_like(grad), torch.zeros_like(grad[0])
        for t in reversed(range(len(grad))):
            dx[t] = grad[t] + carry
            carry = dx[t] * decay[t]
        ddecay[1:] = dx[1:] * previous[1:]
        return ddecay, dx, carry


def gated_scan(op):
    model = nn.ModuleDict({"project": nn.Linear(4, 12), "head": nn.Linear(6, 1)})
    optimizer = torch.optim.NAdam(model.parameters())
    x, y = torch.randn(7, 3, 4), torch.randn(7, 3, 1)

    def step():
        gate, value = model.project(x).chunk(2, -1)
        states = op.apply(gate.sigmoid(), value, torch.zeros(3, 6))
        return update(F.mse_loss(model.head(states), y), model, optimizer)

    return model, step


class ResettingCell(Function):
    @staticmethod
    def forward(ctx, drive, state, reset):
        out = torch.tanh(drive + (0 if reset else 0.9 * state))
        ctx.save_for_backward(out)
        ctx.reset = reset
        return out

    @staticmethod
    def backward(ctx, grad):
        (out,) = ctx.saved_tensors
        ddrive = grad * (1 - out.square())
        return ddrive, ddrive * (0.0 if ctx.reset else 0.9), None


class ResettingCellLeaks(ResettingCell):
    @staticmethod
    def backward(ctx, grad):
        (out,) = ctx.saved_tensors
        ddrive = grad * (1 - out.square())
        return ddrive, ddrive * 0.9, None


def packed_documents(op):
    model = nn.ModuleDict({"embed": nn.Embedding(10, 4), "head": nn.Linear(4, 10)})
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
    tokens = torch.randint(1, 10, (61,))
    tokens[43] = 0  # The separator that starts the second document.

    def step():
        state, states = torch.zeros(4), []
        for token, drive in zip(tokens.tolist(), model.embed(tokens[:-1])):
            state = op.apply(drive, state, token == 0)
            states.append(state)
        return update(F.cross_entropy(model.head(torch.stack(states)), tokens[1:]), model, optimizer)

    return model, step


class Transition(Function):
    @staticmethod
    def forward(ctx, state, weight, drive):
        out = torch.tanh(state @ weight + drive)
        ctx.save_for_backward(state, weight, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        state, weight, out = ctx.saved_tensors
        ddrive = grad * (1 - out.square())
        return ddrive @ weight.T, state.T @ ddrive, ddrive


class TransitionUntransposed(Transition):
    @staticmethod
    def backward(ctx, grad):
        state, weight, out = ctx.saved_tensors
        ddrive = grad * (1 - out.square())
        return ddrive @ weight, state.T @ ddrive, ddrive


def identity_rnn(op):
    model = nn.ModuleDict({"project": nn.Linear(2, 6), "head": nn.Linear(6, 1)})
    model.recurrent = nn.Parameter(torch.eye(6))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x = torch.rand(5, 4, 2)

    def step():
        state = torch.zeros(4, 6)
        for drive in model.project(x):
            state = op.apply(state, model.recurrent, drive)
        return update(F.mse_loss(model.head(state)[:, 0], x.prod(-1).sum(0)), model, optimizer)

    return model, step


def packed_lstm():
    lstm = nn.LSTM(6, 5, batch_first=True, bidirectional=True)
    model = nn.ModuleDict({"embed": nn.Embedding(15, 6), "lstm": lstm, "head": nn.Linear(10, 2)})
    optimizer = torch.optim.Adadelta(model.parameters())
    tokens, lengths, y = torch.randint(15, (3, 5)), torch.tensor([3, 5, 2]), torch.tensor([0, 1, 1])

    def step():
        packed = nn.utils.rnn.pack_padded_sequence(model.embed(tokens), lengths, True, enforce_sorted=False)
        _, (last, _) = lstm(packed)
        return update(F.cross_entropy(model.head(torch.cat([last[0], last[1]], 1)), y), model, optimizer)

    return model, step


def truncated_gru():
    model = nn.ModuleDict({"gru": nn.GRU(1, 6), "head": nn.Linear(6, 1)})
    optimizer = torch.optim.ASGD(model.parameters(), lr=0.05)
    series = torch.sin(0.5 * torch.arange(9.0)[:, None, None] + torch.rand(1, 3, 1))

    def step():
        state, total = None, 0.0
        for x, y in zip(series[:-1].split(4), series[1:].split(4)):
            out, state = model.gru(x, state)
            total += update(F.l1_loss(model.head(out), y), model, optimizer, 0.25)
            state = state.detach()
        return total

    return model, step


def ctc_speech():
    model = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 12, 3, padding=1)), nn.GLU(1), nn.Conv1d(6, 6, 1)
    )
    optimizer = torch.optim.Adam(model.parameters())
    x, labels = torch.randn(2, 5, 10), torch.randint(1, 6, (2, 3))

    def step():
        log_probs = model(x).permute(2, 0, 1).log_softmax(-1)
        return update(F.ctc_loss(log_probs, labels, (10, 8), (3, 2), zero_infinity=True), model, optimizer)

    return model, step


ENTRIES = [
    sound("gated_scan", "The reverse scan is exact for any initial state.", gated_scan, Scan),
    faulty(
        "scan_skips_first_decay",
        "The first decay gets no gradient, which is right only for a zero initial state.",
        gated_scan,
        ScanSkipsFirstDecay,
    ),
    sound("resetting_cell", "A reset cuts both the state and its gradient.", packed_documents, ResettingCell),
    faulty(
        "resetting_cell_leaks",
        "The backward ignores the reset flag, which is set only in the 44th of 60 calls.",
        packed_documents,
        ResettingCellLeaks,
    ),
    sound("identity_rnn", "The fused cell's backward transposes its weight.", identity_rnn, Transition),
    faulty(
        "identity_rnn_untransposed",
        "The state's gradient omits the transpose of a weight that starts as the identity.",
        identity_rnn,
        TransitionUntransposed,
    ),
    sound("packed_lstm", "A stock bidirectional LSTM on packed sequences.", packed_lstm),
    sound("truncated_gru", "Truncated backpropagation through a stock GRU, in two updates.", truncated_gru),
    sound("ctc_speech", "Stock weight-normalised convolutions and CTC on log-probabilities.", ctc_speech),
]
