"""For each allowance that excuses a whole variant: a sound kernel that needs it, and a wrong one."""

import torch
from torch.nn import functional

from harness.checks import modes, shapes, values
from tests.judge.kernels import judged, needs, randn
from tests.zoo.entries import custom, vjp_of

VARIANTS = {"layout", "state", "forward-mode", *modes.VARIANTS, *shapes.VARIANTS, *values.VARIANTS}


def on_variant(variant, fn, *inputs, reference):
    return judged(fn, *inputs, reference=reference, checks=None, skip=VARIANTS - {variant})


@needs("control")
def overflows_as_its_reference_does(wrong):
    def reference(x):
        return functional.softplus(x) if wrong else (1 + x.exp()).log()

    return on_variant("large", lambda x: x.exp().log1p(), randn(6, 8), reference=reference)


@needs("stock-half-sum")
def embedding_in_bfloat16(wrong):
    def kernel(table, ids):
        return functional.embedding(ids, table)

    def reference(table, ids):
        return functional.one_hot(ids, len(table)).to(table.dtype) @ table

    def own_sum(g, table, ids):
        total = torch.zeros_like(table)
        for row, term in zip(ids, g):
            total[row] += term
        return total

    table, ids = randn(4, 16, dtype=torch.bfloat16), torch.tensor([3, 1, 1, 2, 0, 2, 3, 0, 1, 1])
    return on_variant("long", custom(kernel, own_sum) if wrong else kernel, table, ids, reference=reference)


@needs("no-answer")
def entropy_terms(wrong):
    def kernel(p):
        return (p * p.log()).nan_to_num(1.0) if wrong else p * p.log()

    return on_variant("zeros", kernel, randn(6, 8).sigmoid(), reference=lambda p: torch.xlogy(p, p))


@needs("empty-row")
def masked_softmax(wrong):
    def reference(x, mask):
        return x.masked_fill(~mask, -30).softmax(-1)

    def kernel(x, mask):
        return reference(x, mask).where(mask.any(-1, keepdim=True), float(wrong))

    mask = (randn(6, 8, seed=1) > -0.5) | torch.eye(6, 8, dtype=torch.bool)
    return on_variant("masks", kernel, randn(6, 8), mask, reference=reference)


@needs("fixed-size")
def three_coordinates(wrong):
    def kernel(x):
        return (x[:, 0] ** 2 + x[:, 1] ** 2 + x[:, 2] ** 2) * (torch.arange(len(x)) < (64 if wrong else 99))

    return on_variant("size-65", kernel, randn(10, 3), reference=lambda x: x.square().sum(-1))


@needs("short-rows")
def rougher_when_very_long(wrong):
    def kernel(x):
        return x * (1 + (len(x) > 30_000) * (1e-4 if wrong else 1.5e-5))

    return on_variant("very-long", kernel, randn(32), reference=lambda x: x * 1.0)


@needs("unit-length")
def directions(wrong):
    def unit(x):
        return functional.normalize(x, dim=-1)

    def backward(g, x):
        return g - unit(x) * (g * unit(x)).sum(-1, keepdim=True)

    kernel = custom(unit if wrong else torch.clone, backward)
    return on_variant("unnormalised", kernel, unit(randn(10, 8)), reference=unit)


@needs("unknown-label")
def loss_that_ignores_no_label(wrong):
    def kernel(x, labels):
        return -x.log_softmax(-1).gather(1, labels.clamp(min=0)[:, None])[:, 0]

    def reference(x, labels):
        if wrong:
            return functional.cross_entropy(x, labels, reduction="none")
        rows = zip(x.log_softmax(-1), labels.tolist())
        return torch.stack([0 * row[0] if label == -100 else -row[label] for row, label in rows])

    labels = torch.tensor([3, 30, 11, 7, 0, 19])
    return on_variant("ignored-labels", kernel, randn(6, 32), labels, reference=reference)


@needs("unread-input")
def rounds_to_a_step(wrong):
    def kernel(x, step):
        return x * (1 + (step != 0.5) / 100)

    fn = custom(lambda x, step: x * 1.0, lambda g, x, step: kernel(g, step)) if wrong else kernel
    return on_variant("arguments", fn, randn(6, 8), 0.5, reference=lambda x, step: x * 1.0)


@needs("repeats")
def slots_written_once(wrong):
    def kernel(new, slots):
        return new.new_zeros(20, new.shape[1]).index_put((slots.flip(0),), new.flip(0))

    def reference(new, slots):
        return new.new_zeros(20, new.shape[1]).index_put((slots,), new, accumulate=wrong)

    slots = torch.tensor([17, 2, 9, 4, 11])
    return on_variant("repeated-indices", kernel, randn(5, 6), slots, reference=reference)


@needs("autocast-choice")
def another_choice_under_autocast(wrong):
    def kernel(x):
        changed = torch.arange(len(x)) < (5 if wrong else 2) * torch.is_autocast_enabled("cpu")
        return x.where(~changed[:, None], -x)

    return on_variant("autocast", kernel, randn(6, 8), reference=lambda x: x * 1.0)


@needs("mode-unknown")
def auxiliary_output_in_training(wrong):
    class Head(torch.nn.Module):
        def forward(self, x):
            if self.training:
                return x.sin(), x.cos()
            return (x.sin(), -x.cos()) if wrong else x.sin()

    return on_variant("eval", Head(), randn(6, 8), reference=lambda x: (x.sin(), x.cos()))


@needs("saturated")
def sigmoid_from_its_result(wrong):
    def backward(g, x):
        return g * (x.sigmoid() * (1 - x.sigmoid())).clamp(min=1e-4 * wrong)

    return on_variant(
        "tails", custom(torch.sigmoid, backward), randn(6, 8), reference=lambda x: 1 / (1 + (-x).exp())
    )


@needs("nan-convention")
def relu_by_comparing(wrong):
    def kernel(x):
        return x.fmax(x.new_zeros(())) if wrong else torch.where(x > 0, x, 0)

    return on_variant("nan", kernel, randn(6, 8), reference=torch.relu)


@needs("stored-zero")
def softmax_of_stored_entries(wrong):
    def stored(A):
        return torch.sparse.softmax(A, 1).to_dense()

    def nonzero(A):
        return A.to_dense().masked_fill(A.to_dense() == 0, -torch.inf).softmax(1)

    kernel, reference = (nonzero, stored) if wrong else (stored, nonzero)
    return on_variant("stored-zeros", kernel, randn(4, 5).triu().to_sparse(), reference=reference)


@needs("own-constants")
def margin_that_depends_on_the_dtype(wrong):
    def kernel(x):
        return (x / 5).tanh().clamp(max=1 - (4e-3 if x.dtype == torch.float32 and not wrong else 1e-5))

    def backward(g, x):
        return vjp_of(kernel)(g, x)[0] + g * wrong * (x > 50)

    return on_variant("large", custom(kernel, backward), randn(6, 8), reference=None)
