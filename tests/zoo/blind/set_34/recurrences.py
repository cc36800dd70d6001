"""Scans, recurrent cells and returns. Time is the last dimension unless stated."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .common import param


def doubling_scan(decay, x):
    """Solve h[t] = decay[t] * h[t - 1] + x[t] from a zero state in logarithmically many steps."""
    shift = 1
    while shift < x.shape[-1]:
        x = torch.cat([x[..., :shift], x[..., shift:] + decay[..., shift:] * x[..., :-shift]], -1)
        decay = torch.cat([decay[..., :shift], decay[..., shift:] * decay[..., :-shift]], -1)
        shift *= 2
    return x.clone()


def adjoint_scan(decay, grad):
    return doubling_scan(F.pad(decay[..., 1:], (0, 1)).flip(-1), grad.flip(-1)).flip(-1)


class StatefulScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, decay, x, initial):
        x = x.clone()
        x[..., 0] += decay[..., 0] * initial
        out = doubling_scan(decay, x)
        ctx.save_for_backward(decay, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        decay, out = ctx.saved_tensors
        dx = adjoint_scan(decay, grad)
        return dx * F.pad(out[..., :-1], (1, 0)), dx, dx[..., 0] * decay[..., 0]


def stateful_scan(decay, x, initial):
    return StatefulScan.apply(decay, x, initial)


def stateful_scan_reference(decay, x, initial):
    states = [initial]
    for t in range(x.shape[-1]):
        states.append(decay[..., t] * states[-1] + x[..., t])
    return torch.stack(states[1:], -1)


def build_stateful_scan():
    return (
        stateful_scan,
        stateful_scan_reference,
        (torch.rand(3, 8, requires_grad=True), param(3, 8), torch.zeros(3)),
        {},
    )


class MinGru(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, candidate):
        if gate.shape != candidate.shape:
            raise ValueError("gate and candidate must have one shape")
        out = doubling_scan((-gate).sigmoid(), gate.sigmoid() * candidate)
        ctx.save_for_backward(gate, candidate, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        gate, candidate, out = ctx.saved_tensors
        keep = (-gate).sigmoid()
        dcandidate = adjoint_scan(keep, grad) * gate.sigmoid()
        return dcandidate * keep * (candidate - F.pad(out[..., :-1], (1, 0))), dcandidate


def min_gru(gate, candidate):
    return MinGru.apply(gate, candidate)


def min_gru_reference(gate, candidate):
    state, states = 0.0, []
    for z, value in zip(gate.unbind(-1), candidate.unbind(-1), strict=True):
        state = (-z).sigmoid() * state + z.sigmoid() * value
        states.append(state)
    return torch.stack(states, -1)


def build_min_gru():
    return min_gru, min_gru_reference, (param(2, 3, 11), param(2, 3, 11)), {}


class AdvantageEstimate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rewards, values, done, gamma, lam):
        alive = (~done).to(rewards.dtype)
        delta = rewards + gamma * alive * values[..., 1:] - values[..., :-1]
        decay = torch.full_like(delta, gamma * lam)
        ctx.save_for_backward(decay, gamma * alive)
        return doubling_scan(decay.flip(-1), delta.flip(-1)).flip(-1)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        decay, discount = ctx.saved_tensors
        ddelta = adjoint_scan(decay.flip(-1), grad.flip(-1)).flip(-1)
        return ddelta, F.pad(ddelta * discount, (1, 0)) - F.pad(ddelta, (0, 1)), None, None, None


def advantage_estimate(rewards, values, done, gamma=0.99, lam=0.95):
    return AdvantageEstimate.apply(rewards, values, done, gamma, lam)


def advantage_estimate_reference(rewards, values, done, gamma=0.99, lam=0.95):
    advantage, out = 0.0, []
    for t in reversed(range(rewards.shape[-1])):
        future = gamma * (values[..., t + 1] + lam * advantage) * ~done[..., t]
        advantage = rewards[..., t] + future - values[..., t]
        out.append(advantage)
    return torch.stack(out[::-1], -1)


def build_advantage_estimate():
    return (
        advantage_estimate,
        advantage_estimate_reference,
        (torch.randn(2, 8), param(2, 9), (torch.arange(8) == 7).repeat(2, 1)),
        {},
    )


def discounted_returns(rewards, gamma=0.99):
    carry, chunks = 0.0, []
    for chunk in reversed(rewards.split(8, -1)):
        steps = torch.arange(chunk.shape[-1], dtype=rewards.dtype, device=rewards.device)
        weights = (gamma ** (steps[:, None] - steps).clamp_min(0)).tril()
        returns = chunk @ weights + carry * gamma ** (len(steps) - steps)
        carry = returns[..., :1]
        chunks.append(returns)
    return torch.cat(chunks[::-1], -1)


def discounted_returns_reference(rewards, gamma=0.99):
    total, out = 0.0, []
    for reward in reversed(rewards.unbind(-1)):
        total = reward + gamma * total
        out.append(total)
    return torch.stack(out[::-1], -1)


def build_discounted_returns():
    return discounted_returns, discounted_returns_reference, (param(3, 13),), {"gamma": 0.9}


class LstmCell(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gates, cell, forget_bias):
        i, f, g, o = gates.chunk(4, -1)
        new_cell = (f + forget_bias).sigmoid() * cell + i.sigmoid() * g.tanh()
        ctx.save_for_backward(gates, cell, new_cell)
        return o.sigmoid() * new_cell.tanh(), new_cell

    @staticmethod
    @once_differentiable
    def backward(ctx, dhidden, dcell):
        gates, cell, new_cell = ctx.saved_tensors
        i, f, g, o = gates.chunk(4, -1)
        i, f, g, o, squashed = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid(), new_cell.tanh()
        dcell = dcell + dhidden * o * (1 - squashed**2)
        di, df = dcell * g * i * (1 - i), dcell * cell * f * (1 - f)
        dg, do = dcell * i * (1 - g**2), dhidden * squashed * o * (1 - o)
        return torch.cat([di, df, dg, do], -1), dcell * f, None


def lstm_cell(gates, cell, forget_bias=1.0):
    return LstmCell.apply(gates, cell, forget_bias)


def lstm_cell_reference(gates, cell, forget_bias=1.0):
    i, f, g, o = gates.chunk(4, -1)
    cell = torch.sigmoid(f + forget_bias) * cell + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(cell), cell


def build_lstm_cell():
    return lstm_cell, lstm_cell_reference, (param(3, 20), param(3, 5)), {}


class GruCell(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input_gates, hidden_gates, hidden):
        (ir, iz, ic), (hr, hz, hc) = input_gates.chunk(3, -1), hidden_gates.chunk(3, -1)
        reset, update = (ir + hr).sigmoid(), (iz + hz).sigmoid()
        candidate = torch.addcmul(ic, reset, hc).tanh()
        ctx.save_for_backward(reset, update, candidate, hc, hidden)
        return torch.lerp(candidate, hidden, update)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        reset, update, candidate, hc, hidden = ctx.saved_tensors
        dc = grad * (1 - update) * (1 - candidate**2)
        dz, dr = grad * (hidden - candidate) * update * (1 - update), dc * hc * reset * (1 - reset)
        return torch.cat([dr, dz, dc], -1), torch.cat([dr, dz, dc * reset], -1), grad * update


def gru_cell(input_gates, hidden_gates, hidden):
    return GruCell.apply(input_gates, hidden_gates, hidden)


def gru_cell_reference(input_gates, hidden_gates, hidden):
    (ir, iz, ic), (hr, hz, hc) = input_gates.chunk(3, -1), hidden_gates.chunk(3, -1)
    update = torch.sigmoid(iz + hz)
    return (1 - update) * torch.tanh(ic + torch.sigmoid(ir + hr) * hc) + update * hidden


def build_gru_cell():
    return gru_cell, gru_cell_reference, (param(3, 15), param(3, 15), param(3, 5)), {}


class SurvivalCurve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hazard):
        out = (1 - hazard).cumprod(-1)
        ctx.save_for_backward(hazard, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        hazard, out = ctx.saved_tensors
        return -(grad * out).flip(-1).cumsum(-1).flip(-1) / (1 - hazard).clamp_min(1e-12)


def survival_curve(hazard):
    return SurvivalCurve.apply(hazard)


def survival_curve_reference(hazard):
    return torch.cumprod(1 - hazard, -1)


def build_survival_curve():
    return survival_curve, survival_curve_reference, ((torch.rand(3, 6) * 0.5).requires_grad_(),), {}


class CrfPartition(torch.autograd.Function):
    """Emissions are (batch, time, states)."""

    @staticmethod
    def forward(ctx, emissions, transitions):
        messages = [emissions[:, 0]]
        for step in emissions.unbind(1)[1:]:
            messages.append((messages[-1][:, :, None] + transitions).logsumexp(1) + step)
        ctx.save_for_backward(torch.stack(messages), transitions)
        return messages[-1].logsumexp(1)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        messages, transitions = ctx.saved_tensors
        marginals, dtransitions = [messages[-1].softmax(1) * grad[:, None]], torch.zeros_like(transitions)
        for message in messages[:-1].flip(0):
            pairs = (message[:, :, None] + transitions).softmax(1) * marginals[-1][:, None]
            dtransitions += pairs.sum_to_size(transitions.shape)
            marginals.append(pairs.sum(2))
        return torch.stack(marginals[::-1], 1), dtransitions


def crf_partition(emissions, transitions):
    return CrfPartition.apply(emissions, transitions)


def crf_partition_reference(emissions, transitions):
    suffix = torch.zeros_like(emissions[:, 0])
    for t in range(emissions.shape[1] - 1, 0, -1):
        suffix = (transitions + (emissions[:, t] + suffix)[:, None]).logsumexp(2)
    return (emissions[:, 0] + suffix).logsumexp(1)


def build_crf_partition():
    return crf_partition, crf_partition_reference, (param(2, 6, 4), param(4, 4)), {}
