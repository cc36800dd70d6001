"""Each excuse, withheld alone, turns a sound kernel's pass into a failure. One that does not must go."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import harness
from harness.variants import excuses
from tests.judge.kernels import KERNELS, randn
from tests.judge.unfair_variants import on_variant
from tests.verdicts import raises_failure
from tests.zoo.entries import custom


def loss_with_no_smoothing(wrong):
    def kernel(x, labels):
        logs = x.log_softmax(-1)
        loss = functional.nll_loss(logs, labels) - 0.0 * logs.mean()
        return loss.nan_to_num(1.0) if wrong else loss

    labels = torch.tensor([3, 30, 11, 7, 0, 19])
    return on_variant("masked", kernel, randn(6, 32), labels, reference=functional.cross_entropy)


def softmax_of_a_matrix(wrong):
    def kernel(x):
        return x.softmax(min(x.ndim - 1, 1) if wrong else 1)

    return on_variant("batch-axes", kernel, randn(6, 32), reference=lambda x: x.softmax(-1))


def self_attention(wrong):
    def reference(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    def kernel(q, k, v):
        length = len(q)
        return reference(q, k, v) * length / len(k) if wrong else reference(q, k[:length], v[:length])

    inputs = [randn(12, 3, seed=seed) for seed in range(3)]
    return on_variant("unequal-sizes", kernel, *inputs, reference=reference)


def rotary(wrong):
    def reference(x):
        half = x.shape[-1] // 2
        return x.roll(half, -1) if wrong else torch.cat([x[:, -half:], x[:, :-half]], -1)

    return on_variant("size-7", lambda x: x.roll(-(x.shape[-1] // 2), -1), randn(6, 16), reference=reference)


def streaming_filter(wrong):
    def reference(x, taps, state):
        return (torch.cat([state, x], -1).unfold(-1, len(taps), 1) * taps).sum(-1)

    def kernel(x, taps, state):
        whole, length = torch.cat([state, x], -1), x.shape[-1] - (wrong and len(taps) == 2)
        return sum(whole[..., at : at + length] * tap for at, tap in enumerate(taps))

    return on_variant("size-2", kernel, randn(3, 12), randn(6), randn(3, 5), reference=reference)


def norm_with_given_lengths(wrong):
    def reference(x, lengths):
        return x * (lengths if wrong else x.detach().norm(dim=-1, keepdim=True))

    def kernel(x, lengths):
        return (x.clamp(-9, 9) if wrong else x) * lengths

    x = randn(6, 8).requires_grad_()
    return on_variant("scaled", kernel, x, x.detach().norm(dim=-1, keepdim=True), reference=reference)


def dense_adjacency(wrong):
    def kernel(x, edges):
        return x.new_zeros(len(x), len(x)).index_put(tuple(edges), x.new_ones(())) @ x

    def reference(x, edges):
        return torch.zeros_like(x).index_add(0, edges[0], x[edges[1]])

    def on_edges(x, edges):
        return reference(x, edges) * (1 + ((edges[0] == edges[1]).sum() > 2))

    edges = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 2], [1, 2, 3, 4, 5, 0, 3, 5]])
    # With a double edge and a loop in the example, nothing excuses what others do.
    example = torch.cat([edges, torch.tensor([[0, 4], [1, 4]])], 1) if wrong else edges
    return on_variant(
        "repeated-indices", on_edges if wrong else kernel, randn(6, 5), example, reference=reference
    )


def target_that_is_not_detached(wrong):
    def reference(x, target):
        return (x - (2 * target - target.detach() if wrong else target.detach())).square()

    x = randn(6, 8).requires_grad_()
    return on_variant("unfrozen", lambda x, t: (x - t).square(), x, randn(6, 8, seed=1), reference=reference)


def window_behind_padding(wrong):
    def attention(fill, x, mask):
        near = (torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])).abs() < 3
        return (x @ x.mT).masked_fill(~(near & mask[:, None]), fill).softmax(-1) @ x

    def kernel(x, mask):
        return attention(-torch.inf, x, mask) / (mask[:, :4].any(1)[:, None, None] if wrong else 1)

    x, mask = randn(3, 24, 4), torch.arange(24) < torch.tensor([[24], [23], [22]])
    return on_variant("left-padding", kernel, x, mask, reference=partial(attention, -1e3))


def attention_before_a_residual(wrong):
    def reference(x, mask):
        return x + (x @ x.mT).masked_fill(~mask[:, None], -1e4).softmax(-1) @ x

    def kernel(x, mask):
        kept = x * (1 + ~mask.any(1))[:, None, None] if wrong else x
        return kept + functional.scaled_dot_product_attention(x, x, x, mask[:, None], scale=1.0)

    x, mask = randn(3, 6, 4), torch.arange(6) < torch.tensor([[6], [5], [3]])
    return on_variant("masks", kernel, x, mask, reference=reference)


def convolution_over_no_channels(wrong):
    def kernel(x, w):
        y = torch.einsum("bclk,ock->bol", x.unfold(-1, w.shape[-1], 1), w)
        return y.sum(0, keepdim=True) if wrong and not len(x) else y

    return on_variant("size-0", kernel, randn(2, 6, 17), randn(5, 6, 3), reference=functional.conv1d)


def mean_of_neighbours(wrong):
    def reference(x, target):
        counts = functional.one_hot(target, len(x)).to(x).T @ torch.ones(len(target), 1, dtype=x.dtype)
        return 4 * x + x * counts / len(target)

    def kernel(x, target):
        kept = target[: 48_000 if wrong else None]
        return (4 * x).index_add(0, kept, x[kept] / len(target))

    inputs = randn(3, 6) + 3, torch.tensor([0, 1, 1, 2, 1, 1, 1])
    return on_variant("very-long", kernel, *inputs, reference=reference)


def bell_curve(wrong):
    def reference(x, log_width):
        assert log_width.exp().all()
        return (-(x / log_width.exp()).square()).exp()

    def backward(g, x, log_width):
        z = x * (-log_width).exp()
        slope = 2 * g * z * (-z * z).exp()
        return -slope * (-log_width).exp(), slope * z

    def forward(x, log_width):
        return (-(x * (-log_width).exp()).square()).exp() + wrong * (log_width > 100)

    return on_variant("large", custom(forward, backward), randn(6, 8), randn(6, 8), reference=reference)


def router_with_stable_ties(wrong):
    def reference(x):
        last = x.shape[-1] - 1
        return x.exp() * torch.zeros_like(x).scatter(
            1, last - x.flip(1).sort(stable=True, descending=True)[1][:, :2], 1
        )

    def kernel(x):
        chosen = torch.zeros_like(x).scatter(1, x.sort(stable=True, descending=True)[1][:, :2], 1)
        return x.exp() * (x >= x.topk(2)[0][:, 1:] if wrong else chosen)

    return on_variant("ties", kernel, randn(10, 8), reference=reference)


def chunked_mean(wrong):
    def kernel(x):
        mean = x.square().mean(-1).sum() / len(x)
        return mean + (x.square().mean() - mean).detach() if wrong else mean

    return on_variant("batch-axes", kernel, randn(6, 8), reference=lambda x: x.square().mean())


def largest_in_a_loop(wrong):
    def kernel(x):
        best, *others = x.unbind(-1)
        for other in others:
            best = torch.where(other > best, other, best)
        return best

    return on_variant(
        "nan", kernel, randn(6, 8), reference=lambda x: x.amax(-1) if wrong else x.topk(1)[0][..., 0]
    )


def spectral_norm_in_training(wrong):
    module = torch.nn.Linear(6, 4)
    module.weight.data = randn(4, 6)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        torch.nn.utils.spectral_norm(module).eval()
    if wrong:
        # No buffer is updated, and the backward is wrong in training alone.
        module = torch.nn.Identity().eval()
        module.forward = custom(torch.sin, lambda g, x: g * x.cos() * (1 + module.training))
    return on_variant("train", module, randn(5, 6), reference=None)


def preference_pairs(wrong):
    def reference(x):
        chosen, rejected = x.chunk(2)
        return chosen.sum(0) - (x.sum(0) - chosen.sum(0)) + 0 * rejected.sum(0)

    def kernel(x):
        return x[: len(x) // 2].sum(0) - x[len(x) // 2 :].sum(0) * (1 + (wrong and len(x) == 2))

    return on_variant("size-2" if wrong else "size-7", kernel, randn(4, 8), reference=reference)


@pytest.mark.parametrize("wrong", [False, True])
def test_fewer_key_heads_are_not_excused_for_a_query_of_another_rank(wrong):
    def reference(q, k):
        return (q[:, :, None] * k.repeat_interleave(q.shape[1] // k.shape[1], 1)).sum(-1)

    def kernel(q, k):
        return reference(q, k.repeat(1, q.shape[1] // k.shape[1], 1, 1) if wrong else k) * 1

    result = on_variant("unequal-sizes", kernel, randn(2, 4, 8), randn(2, 4, 11, 8), reference=reference)
    assert result.status == ("failed" if wrong else "passed")


def test_pairs_along_the_batch_need_an_even_batch():
    assert [preference_pairs(wrong).status for wrong in (False, True)] == ["passed", "failed"]


BY_EXCUSE = {
    "OTHER_CONSTANTS": KERNELS["own-constants"],
    "DETACHED_UPDATE": spectral_norm_in_training,
    "FIXED_RANK": chunked_mean,
    "ONE_RANK": softmax_of_a_matrix,
    "SATURATED": KERNELS["saturated"],
    "DROPS_EVERY_NAN": KERNELS["nan-convention"],
    "ORDER_OF_NAN": largest_in_a_loop,
    "ORDER_OF_TIES": router_with_stable_ties,
    "SOME_EMPTY_ROWS": window_behind_padding,
    "EMPTY_INNER_ROW": attention_before_a_residual,
    "EMPTY_AXIS": convolution_over_no_channels,
    "PILED_UP": mean_of_neighbours,
    "OVERFLOWS_ANYWAY": bell_curve,
    "NO_ANSWER": KERNELS["no-answer"],
    "INFINITE_ANYWAY": loss_with_no_smoothing,
    "EMPTY_ROW": KERNELS["empty-row"],
    "STORED_ZERO": KERNELS["stored-zero"],
    "EQUAL_SIZES": self_attention,
    "HALVED_AXIS": rotary,
    "KEPT_SHAPE": streaming_filter,
    "SHORT_ROWS": KERNELS["short-rows"],
    "UNIT_LENGTH": KERNELS["unit-length"],
    "UNKNOWN_LABEL": KERNELS["unknown-label"],
    "UNREAD_ARGUMENT": KERNELS["unread-input"],
    "UNREAD_INPUT": norm_with_given_lengths,
    "GRAPH_EDGES": dense_adjacency,
    "ORDER_OF_REPEATS": KERNELS["repeats"],
    "STOCK_HALF_SUM": KERNELS["stock-half-sum"],
    "AUTOCAST_CHOICE": KERNELS["autocast-choice"],
    "NO_EVAL_MODE": KERNELS["mode-unknown"],
    "NO_SUCH_GRADIENT": target_that_is_not_detached,
}


def test_every_excuse_is_tested():
    assert {name for name, value in vars(excuses).items() if type(value) is excuses.Excuse} == set(BY_EXCUSE)


@pytest.mark.parametrize("name", BY_EXCUSE)
def test_a_sound_kernel_needs_it_and_a_wrong_one_is_not_excused(name, monkeypatch):
    excuse, check = getattr(excuses, name), BY_EXCUSE[name]
    result = check(False)
    assert (result.status, excuse.allowance.name in result.allowances) == ("passed", True)
    assert check(True).status == "failed"
    monkeypatch.setattr(excuse, "reason", lambda *_: None)
    assert check(False).status == "failed"


def test_a_limit_that_goes_by_dtype_excuses_no_nan():
    def sinc(x):
        norm = x.norm(dim=-1, keepdim=True)
        return torch.where(norm > (1e-4 if x.dtype == torch.float32 else 1e-7), x * norm.sin() / norm, x)

    with raises_failure(match="zero-row"):
        harness.check(sinc, torch.randn(5, 4), checks=["output", "gradient", "values"])
