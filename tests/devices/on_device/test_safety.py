"""Ordinary functions pass on a device, and leave it alive."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import harness
from harness.backends.torch import writable_copy
from harness.backends.torch_asserts import asserts_forestalled
from tests.verdicts import raises_failure


def labels(count, classes=5):
    return torch.arange(count) * 3 % classes


def picked(x, target):
    return x[torch.arange(len(x), device=x.device), target]


# Each has variants for which the device would assert.
ASSERTING = {
    "binary_cross_entropy": (
        F.binary_cross_entropy,
        lambda: [torch.rand(4, 6, requires_grad=True), torch.rand(4, 6)],
    ),
    "indexing": (picked, lambda: [torch.randn(7, 5), labels(7)]),
    "cross_entropy": (F.cross_entropy, lambda: [torch.randn(7, 5), labels(7)]),
    "embedding": (F.embedding, lambda: [labels(7), torch.randn(5, 3)]),
    "gather": (lambda x, at: x.gather(1, at), lambda: [torch.randn(3, 5), labels(6).view(3, 2)]),
    "index_add": (
        lambda x, at: x.new_zeros(5, x.shape[1]).index_add(0, at, x),
        lambda: [torch.randn(7, 3), labels(7)],
    ),
    "fixed_index": (lambda x: x[torch.tensor([3, 0], device=x.device)], lambda: [torch.randn(4, 6)]),
}


@pytest.mark.parametrize("has_reference", [True, False])
@pytest.mark.parametrize("name", ASSERTING)
def test_no_variant_trips_an_assert(device, name, has_reference):
    fn, make = ASSERTING[name]
    torch.manual_seed(0)
    inputs = [each.to(device) for each in make()]
    result = harness.check(lambda *xs: fn(*xs), *inputs, reference=fn if has_reference else None)
    assert result.status == result.checks["values"].status == "passed"
    assert torch.ones(1, device=device).item() == 1


def test_an_argument_on_the_cpu_stays_there(device):
    places = set()

    def packed(x, lengths):
        places.add((str(x.device), str(lengths.device)))
        return pack_padded_sequence(x, lengths).data.tanh()

    def plain(x, lengths):
        return pack_padded_sequence(x.tanh(), lengths).data

    x = torch.randn(4, 3, 2, device=device)
    assert harness.check(packed, x, torch.tensor([4, 2, 1]), reference=plain).status == "passed"
    assert places == {(str(x.device), "cpu")}


@pytest.mark.parametrize("reference", [F.silu, "silu", None])
@pytest.mark.parametrize("rows", [4, 1 << 14])
def test_a_device_without_float64_is_checked_all_the_same(toy, device, reference, rows):
    toy.state.float64 = False
    x = torch.randn(rows, 6).to(device)
    assert harness.check(lambda x: x * x.sigmoid(), x, reference=reference).status == "passed"
    with raises_failure(match="gradient"):
        harness.check(lambda x: x * x.sigmoid().detach(), x, reference=reference)


def test_the_memory_refusal_counts_what_is_free_on_the_device(toy, device):
    x = torch.randn(512, 512, device=device)
    toy.state.capacity = 1 << 24
    with pytest.raises(harness.UsageError, match=r"too large.* GiB of memory on toy"):
        harness.check(torch.tanh, x)


@pytest.mark.parametrize(
    ("fn", "least", "greatest"),
    [
        (lambda x, at: x.gather(1, at.expand(2, 1)), 0, 2),
        (lambda x, at: x[x[:, 0] > 0, at], -3, 2),
        (lambda x, at: x.take(at), -6, 5),
        (lambda x, at: F.embedding(at, x), 0, 1),
        (lambda x, at: F.binary_cross_entropy(at.float(), x[0, :1]), 0, 1),
        (lambda x, at: F.nll_loss(x[:1], at), 0, 2),
        (
            lambda x, at: F.nll_loss(x[:1, :, None, None], at.view(1, 1, 1), reduction="sum", ignore_index=3),
            0,
            3,
        ),
        (lambda x, at: F.multi_margin_loss(x[:1], at), 0, 2),
        (lambda x, at: F.multilabel_margin_loss(x[0], at.repeat(3)), -1, 2),
        (lambda x, at: F.embedding_bag(at[None], x), 0, 1),
        (lambda x, at: F.embedding_bag(at.new_zeros(4), x, torch.cat([0 * at, at])), 0, 4),
        (lambda x, at: F.max_unpool2d(x[None, :1, :1], at.view(1, 1, 1), 2), 0, 3),
        (lambda x, at: x.index_fill(1, at, 0), -3, 2),
        (lambda x, at: torch.bernoulli(at.float()), 0, 1),
        (lambda x, at: x.bernoulli_(at.float()), 0, 1),
    ],
)
def test_a_value_just_out_of_range_is_refused_on_the_host(device, fn, least, greatest):
    x = torch.ones(2, 3, device=device)
    with asserts_forestalled(device):
        for value in (least - 1, greatest + 1):
            with pytest.raises(RuntimeError, match=f"takes values from {least} to"):
                fn(x, torch.tensor([value], device=device))
        for value in (least, greatest):
            assert fn(x, torch.tensor([value], device=device)).isfinite().all()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.poisson(x - 1),
        lambda x: torch.repeat_interleave(x.long() - 1),
        lambda x: x.new_zeros(2, 3).masked_scatter(x < 1, x[:1]),
    ],
)
def test_so_are_negative_counts_and_a_source_that_is_too_short(device, fn):
    with asserts_forestalled(device):
        assert fn(torch.ones(3, device=device)).isfinite().all()
        with pytest.raises(RuntimeError, match="takes values from 0"):
            fn(torch.zeros(3, device=device))


class Checkpointed(torch.nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layer, self.reentrant = torch.nn.Linear(6, 5), reentrant

    def forward(self, x):
        return checkpoint(lambda x: F.dropout(self.layer(x), 0.2).tanh(), x, use_reentrant=self.reentrant)


@pytest.mark.parametrize(("reentrant", "has_reference"), [(False, False), (True, True)])
def test_a_forward_that_reruns_in_the_devices_thread_has_the_same_weights(device, reentrant, has_reference):
    ours, theirs = (Checkpointed(reentrant).to(device) for _ in range(2))
    weight, x = ours.layer.weight, torch.randn(7, 6, device=device)
    result = harness.check(ours, x, reference=theirs if has_reference else None)
    assert result.status == "passed" and ours.layer.weight is weight


def test_a_written_argument_keeps_its_gaps(device):
    x = torch.arange(12.0).to(device).view(3, 4)[1:, ::2]
    copy = writable_copy(x)
    assert (copy.stride(), copy.tolist()) == (x.stride(), x.tolist()) and copy.data_ptr() != x.data_ptr()
