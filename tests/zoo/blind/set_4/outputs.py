"""Kernels with several outputs: named tuples, dicts, auxiliary losses and carried state."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .common import faulty, leaf, rows, sound


class Attended(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor


def scaled_scores(q, k):
    return q @ k.mT / q.shape[-1] ** 0.5


def attention(q, k, v):
    scores = scaled_scores(q, k)
    return Attended(scores.softmax(-1) @ v, scores.logsumexp(-1))


def attention_grads(q, k, v, grad_out, grad_lse):
    probs = scaled_scores(q, k).softmax(-1)
    grad_probs = grad_out @ v.mT
    delta = (grad_probs * probs).sum(-1, keepdim=True)
    grad_scores = probs * (grad_probs - delta + grad_lse[..., None]) / q.shape[-1] ** 0.5
    return grad_scores @ k, grad_scores.mT @ q, probs.mT @ grad_out


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v)
        scores = scaled_scores(q, k)
        peak = scores.amax(-1, keepdim=True)
        weights = (scores - peak).exp()
        total = weights.sum(-1, keepdim=True)
        return weights @ v / total, peak[..., 0] + total[..., 0].log()

    @staticmethod
    def backward(ctx, grad_out, grad_lse):
        return attention_grads(*ctx.saved_tensors, grad_out, grad_lse)


class OutputOnlyAttention(Attention):
    @staticmethod
    def backward(ctx, grad_out, grad_lse):
        return attention_grads(*ctx.saved_tensors, grad_out, torch.zeros_like(grad_lse))


def qkv():
    return leaf(2, 5, 8), leaf(2, 7, 8), leaf(2, 7, 6)


@sound("The backward carries the gradients of both the output and the logsumexp.")
def attention_with_lse():
    return lambda q, k, v: Attended(*Attention.apply(q, k, v)), attention, qkv(), {}


@faulty("The backward ignores the logsumexp's gradient, which ring attention needs to merge blocks.")
def attention_drops_lse_grad():
    return lambda q, k, v: Attended(*OutputOnlyAttention.apply(q, k, v)), attention, qkv(), {}


@sound("Merges two partial attentions through a sigmoid of the difference of their logsumexps.")
def merge_attention_blocks():
    def reference(out_a, lse_a, out_b, lse_b):
        lse = torch.stack([lse_a, lse_b], -1)
        weights = lse.softmax(-1)
        return Attended(weights[..., :1] * out_a + weights[..., 1:] * out_b, lse.logsumexp(-1))

    def fn(out_a, lse_a, out_b, lse_b):
        gap = (lse_a - lse_b)[..., None]
        return Attended(gap.sigmoid() * out_a + (-gap).sigmoid() * out_b, torch.logaddexp(lse_a, lse_b))

    return fn, reference, (leaf(3, 5, 8), leaf(3, 5), leaf(3, 5, 8), leaf(3, 5)), {}


def router(logits):
    probs = logits.softmax(-1)
    load = F.one_hot(logits.argmax(-1), logits.shape[-1]).to(logits.dtype)
    balance = logits.shape[-1] * (rows(load).mean(0) * rows(probs).mean(0)).sum()
    return {"gate": (probs * load).sum(-1), "aux": {"balance": balance, "counts": rows(load).sum(0).long()}}


def route_tokens(logits):
    probs, choice = logits.log_softmax(-1).exp(), logits.argmax(-1, keepdim=True)
    counts = torch.bincount(choice.flatten(), minlength=logits.shape[-1])
    return probs.gather(-1, choice).squeeze(-1), rows(probs), counts


@sound("Builds the same nested dict, with integer counts and a differentiable balance loss.")
def router_with_balance_loss():
    def fn(logits):
        gate, probs, counts = route_tokens(logits)
        balance = probs.sum(0) @ counts.to(probs.dtype) * (len(counts) / len(probs) ** 2)
        return {"aux": {"counts": counts, "balance": balance}, "gate": gate}

    return fn, router, (leaf(24, 4),), {}


@faulty("The balance loss is computed with the logging statistics under no_grad, so it trains nothing.")
def router_balance_loss_detached():
    def fn(logits):
        gate, probs, counts = route_tokens(logits)
        with torch.no_grad():
            balance = probs.sum(0) @ counts.to(probs.dtype) * (len(counts) / len(probs) ** 2)
        return {"gate": gate, "aux": {"balance": balance, "counts": counts}}

    return fn, router, (leaf(24, 4),), {}


class AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight):
        total = x + residual
        scale = torch.rsqrt(total.square().mean(-1, keepdim=True) + 1e-5)
        ctx.save_for_backward(total, scale, weight)
        ctx.set_materialize_grads(False)
        return total * scale * weight, total

    @staticmethod
    @once_differentiable
    def backward(ctx, grad, grad_total):
        if grad is None:
            return grad_total, grad_total, None
        total, scale, weight = ctx.saved_tensors
        normal, weighted = total * scale, grad * weight
        grad_x = scale * (weighted - normal * (weighted * normal).mean(-1, keepdim=True))
        if grad_total is not None:
            grad_x = grad_x + grad_total
        return grad_x, grad_x, rows(grad * normal).sum(0)


class AddRmsNormEarlyExit(AddRmsNorm):
    @staticmethod
    def backward(ctx, grad, grad_total):
        if grad is None:
            return None, None, None
        return AddRmsNorm.backward(ctx, grad, grad_total)


def add_rms_norm(x, residual, weight):
    return F.rms_norm(x + residual, x.shape[-1:], weight, 1e-5), x + residual


@sound("Handles a missing gradient for either of its two outputs.")
def add_rms_norm_optional_grads():
    return AddRmsNorm.apply, add_rms_norm, (leaf(6, 16), leaf(6, 16), leaf(16)), {}


@faulty("When only the residual output is used, as when the branch is dropped, its gradient is discarded.")
def add_rms_norm_residual_only_grad_lost():
    return AddRmsNormEarlyExit.apply, add_rms_norm, (leaf(6, 16), leaf(6, 16), leaf(16)), {}


def masked_scan(x, gate, lengths):
    state, steps = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        live = (t < lengths)[:, None]
        state = torch.where(live, gate[:, t].sigmoid() * state + x[:, t], state)
        steps.append(torch.where(live, state, 0))
    return torch.stack(steps, 1), state


def doubling_scan(x, decay):
    shift = 1
    while shift < x.shape[1]:
        x = x + decay * F.pad(x[:, :-shift], (0, 0, shift, 0))
        decay = decay * F.pad(decay[:, :-shift], (0, 0, shift, 0), value=1)
        shift *= 2
    return x


@sound("Padding steps are made identities, so the last step holds each sequence's final state.")
def scan_final_state():
    def fn(x, gate, lengths):
        live = (torch.arange(x.shape[1]) < lengths[:, None])[..., None]
        states = doubling_scan(torch.where(live, x, 0), torch.where(live, gate.sigmoid(), 1))
        return torch.where(live, states, 0), states[:, -1]

    return fn, masked_scan, (leaf(3, 7, 4), leaf(3, 7, 4), torch.tensor([7, 2, 5])), {}


@faulty("The final state keeps decaying through padding; every sequence of the example has full length.")
def scan_final_state_decays_in_padding():
    def fn(x, gate, lengths):
        live = (torch.arange(x.shape[1]) < lengths[:, None])[..., None]
        states = doubling_scan(torch.where(live, x, 0), gate.sigmoid())
        return torch.where(live, states, 0), states[:, -1]

    return fn, masked_scan, (leaf(3, 7, 4), leaf(3, 7, 4), torch.tensor([7, 7, 7])), {}


@sound("Both sides return a detached diagnostic and a None placeholder beside the output.")
def softmax_with_detached_diagnostics():
    def reference(x):
        probs = x.softmax(-1)
        return {"probs": probs, "confidence": probs.detach().amax(-1), "cache": None}

    def fn(x):
        weights = (x - x.detach().amax(-1, keepdim=True)).exp()
        total = weights.sum(-1)
        return {"probs": weights / total[..., None], "confidence": 1 / total.detach(), "cache": None}

    return fn, reference, (leaf(6, 11),), {}
