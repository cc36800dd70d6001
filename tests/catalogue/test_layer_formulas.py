"""The audit's formulas for layers and signals pass stock PyTorch, and fail a result that is 1% too large."""

from contextlib import suppress

import pytest
import torch
from torch.nn import functional as F

import harness
from harness.auditing import formulas, layer_formulas, references  # noqa: F401
from harness.auditing.schemas import flat

aten = torch.ops.aten


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def image(rank):
    return leaf(2, 4, *(5, 4, 6)[:rank])


def running():
    return torch.randn(4), torch.rand(4) + 0.5


def activations():
    for name in (
        "elu",
        "selu",
        "gelu",
        "glu",
        "mish",
        "silu",
        "softplus",
        "sigmoid",
        "tanh",
        "relu",
        "leaky_relu",
    ):
        yield getattr(F, name)(leaf(3, 8))
    yield F.prelu(image(1), leaf(4))
    yield from (F.softmax(leaf(3, 5), 0), F.log_softmax(leaf(3, 5), 1))
    yield aten._safe_softmax(leaf(2, 5) + torch.tensor([[0], [-torch.inf]]), 1)
    yield leaf(3, 7)[1, 1::2]


def norms():
    yield F.layer_norm(image(2), (5, 4), leaf(5, 4), leaf(5, 4))
    yield F.group_norm(image(2), 2, leaf(4), leaf(4))
    for training in (True, False):
        yield F.batch_norm(image(2), *running(), leaf(4), leaf(4), training)
    yield aten._native_batch_norm_legit_no_training(image(1), leaf(4), leaf(4), *running(), 0.1, 1e-5)[0]
    yield from (torch._weight_norm(leaf(3, 5), leaf(3, 1), 0), torch._weight_norm(leaf(3, 5), leaf(1, 5), 1))


def losses():
    labels, weight = torch.tensor([[1, 0, 3], [2, 3, 1]]), torch.rand(4)
    for reduction in ("none", "mean", "sum"):
        yield F.mse_loss(leaf(3, 4), leaf(3, 4), reduction=reduction)
        yield F.nll_loss(leaf(3, 4), labels[0], weight, ignore_index=0, reduction=reduction)
        yield F.nll_loss(leaf(2, 4, 3), labels, weight, ignore_index=3, reduction=reduction)
    yield F.ctc_loss(leaf(6, 2, 5).log_softmax(2), labels + 1, [6, 5], [3, 2])
    yield from (F.embedding_bag(labels, table, padding_idx=3) for table in (leaf(4, 3), torch.randn(4, 3)))
    yield from (torch.cdist(leaf(3, 4), leaf(5, 4), 3), F.pdist(leaf(4, 3)))


def signals():
    for rank, mode in enumerate(("linear", "bilinear", "trilinear"), start=1):
        for resize in ({"size": 7}, {"scale_factor": (1.7, 0.6, 2.0)[:rank]}):
            yield from (F.interpolate(image(rank), mode=how, **resize) for how in (mode, "nearest"))
        yield from (F.pad(image(rank), [1, 2] * rank, how) for how in ("reflect", "replicate"))
    for rank in (2, 3):
        yield getattr(F, f"avg_pool{rank}d")(image(rank), 3, 2, 1, True, False)
        yield getattr(F, f"max_pool{rank}d")(image(rank), 3, 2, 1)
        yield getattr(F, f"adaptive_avg_pool{rank}d")(image(rank), 3)
        yield F.grid_sample(image(rank), leaf(2, *[3] * rank, rank), "bilinear", "reflection", False)
    yield F.fold(F.unfold(image(2), 2, padding=1), (5, 4), 2, padding=1)
    for norm in ("backward", "ortho", "forward"):
        yield torch.fft.irfft2(torch.fft.ifft(torch.fft.rfft2(leaf(4, 5), norm=norm), norm=norm), norm=norm)


def audited(*steps):
    torch.manual_seed(0)
    with suppress(harness.VerificationError), harness.audit() as audit:
        for y in (y for step in steps for y in step() if y.requires_grad):
            y.backward(torch.randn_like(y))
    entries = [
        each for each in audit.entries if each.op.removeprefix("aten.").strip("_") in layer_formulas.NAMES
    ]
    assert {each.op.removeprefix("aten.").strip("_") for each in entries} == layer_formulas.NAMES
    return entries


def test_stock_pytorch_passes_against_each_formula():
    for entry in audited(activations, norms, losses, signals):
        assert (entry.status, entry.references) == ("passed", {"a formula"}), (entry.op, entry.message)
        assert not entry.not_judged, entry.op


def test_one_percent_fails_against_each_formula(monkeypatch):
    def too_small(formula):
        return lambda **arguments: [result / 1.01 for result in flat(formula(**arguments))]

    for name in layer_formulas.NAMES:
        monkeypatch.setitem(formulas.FORMULAS, name, too_small(formulas.FORMULAS[name]))
    assert not [each.op for each in audited(activations, norms, losses, signals) if each.status != "failed"]


@pytest.mark.parametrize(("error", "status"), [(ValueError, "passed"), (KeyError, "skipped")])
def test_a_refusal_goes_to_the_next_reference_and_a_bug_does_not(monkeypatch, error, status):
    def formula(**_):
        raise error

    monkeypatch.setitem(formulas.FORMULAS, "silu_backward", formula)
    with suppress(harness.Unproved), harness.audit() as audit:
        F.silu(leaf(8)).sum().backward()
    (entry,) = (each for each in audit.entries if each.op == "aten.silu_backward")
    assert entry.status == status and "a formula" not in entry.references
