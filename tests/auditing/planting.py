"""Faults to plant in a step, and short ways to audit one."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import harness


@contextmanager
def overridden(name, kernel):
    """An ATen op's CPU kernel replaced in every dtype, as a vendor's library would."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl(name, kernel, "CPU")
        yield


def silu_backward(cotangent, x):
    """In float64, so that only a planted error shows."""
    wide = x.double()
    gate = wide.sigmoid()
    return cotangent.double() * gate * (1 + wide * (1 - gate))


def rough_silu_backward(cotangent, x):
    return (silu_backward(cotangent, x) * 1.001).to(x.dtype)


class FusedSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, error):
        ctx.save_for_backward(x)
        ctx.error = error
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, cotangent):
        return (silu_backward(cotangent, *ctx.saved_tensors) * (1 + ctx.error)).to(cotangent.dtype), None


def plain_silu(x, error):
    return nn.functional.silu(x)


class Activation(nn.Module):
    def __init__(self, error=0.0):
        super().__init__()
        self.error = error

    def forward(self, x):
        return FusedSilu.apply(x, self.error)


def layers(*activations, width=8):
    """A linear layer before each activation, so that these are the modules "1", "3" and so on."""
    torch.manual_seed(0)
    return nn.Sequential(*(each for last in activations for each in (nn.Linear(width, width), last)))


def train(model, optimizer=None, rows=6):
    model(torch.randn(rows, model[0].in_features)).square().mean().backward()
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()


def function(forward, backward, name="Custom"):
    """A Function of one tensor, whose backward is given the cotangent and that tensor."""

    def saving(ctx, x):
        ctx.save_for_backward(x)
        return forward(x)

    def restoring(ctx, cotangent):
        return backward(cotangent, *ctx.saved_tensors)

    members = {"forward": staticmethod(saving), "backward": staticmethod(restoring)}
    return type(name, (torch.autograd.Function,), members)


def through(fn, *args, shape=(6, 8)):
    torch.manual_seed(0)
    x = torch.randn(shape, requires_grad=True)
    (fn(x * 1, *args) * torch.randn(shape)).sum().backward()
    return x.grad


def passing(step, *args, **options):
    """The audit of `step()`, which must pass with nothing left open."""
    with harness.audit(*args, **options) as audit:
        step()
    assert audit.result.status == "passed"
    return audit


def failing(step, *args, **options):
    with pytest.raises(harness.VerificationError) as raised, harness.audit(*args, **options) as audit:
        step()
    assert not isinstance(raised.value, harness.Unproved), raised.value
    assert audit.result.status == "failed" and str(raised.value) == audit.result.message
    return audit


def unproved(step, match, *args, **options):
    with pytest.raises(harness.Unproved, match=match), harness.audit(*args, **options) as audit:
        step()
    assert audit.result.status == "inconclusive"
    return audit


def headline(audit):
    return audit.result.message.partition(": ")[0]


def wrong(audit):
    return [(each.op, each.module, each.phase) for each in audit.entries if each.failed]


def entry(audit, op, phase="forward"):
    (found,) = (each for each in audit.entries if (each.op, each.phase) == (op, phase))
    return found
