"""What a failure says when variants start from other values, and state that shares an input's memory."""

from functools import partial

import pytest
import torch
from torch import nn

import harness
from tests.variants.checking import failure
from tests.variants.test_special_inputs import only
from tests.zoo.entries import custom


class Gain(nn.Module):
    def __init__(self, tail=None):
        super().__init__()
        self.weight, self.tail = nn.Parameter(torch.ones(8)), tail

    def forward(self, x):
        y = x * self.weight
        return (
            torch.cat([y[:64], self.tail(y[64:], self.weight.detach())]) if self.tail and len(x) > 64 else y
        )


@pytest.mark.parametrize("tail, needs_weights", [(torch.mul, True), (torch.add, False)])
def test_other_weights_are_named_only_if_the_failure_needs_them(tail, needs_weights, verdicts_only):
    checks = ["output", "shapes", "values"]
    result = failure(harness.check, Gain(tail), torch.randn(4, 8), reference=Gain(), checks=checks)
    assert result.finding.sample.variant == "size-65"
    assert ("and with other values for weight" in result.message) == needs_weights
    assert (result.finding.sample.call.arrays[1] != 1).any() == needs_weights


def momentum_step(first):
    def step(p, g, state):
        state["buffer"] = state["buffer"].mul_(0.9).add_(g) if state else first(g)
        p.sub_(state["buffer"], alpha=0.1)

    return step


def test_state_may_share_an_inputs_memory_only_if_the_references_does(verdicts_only):
    def check(fn, reference):
        steps = momentum_step(fn), momentum_step(reference)
        return harness.check(steps[0], *torch.randn(2, 4, 5), {}, reference=steps[1], checks=["output"])

    assert "['buffer'] now shares its memory" in failure(check, torch.detach, torch.clone).message
    assert (
        check(lambda g: g * 1, torch.clone).status == check(torch.detach, lambda g: g[:]).status == "passed"
    )


def test_a_write_into_an_input_is_no_refusal_although_autograd_forbids_it(verdicts_only):
    def step(p, g, nesterov=False):
        return p - (g.mul_(2) if nesterov else g)

    def plain(p, g, nesterov=False):
        return p - g * (1 + nesterov)

    options = only("flags")
    options["checks"].append("state")
    result = failure(harness.check, step, *torch.randn(2, 4, 5), reference=plain, **options)
    assert "the input g was overwritten" in result.message


@pytest.mark.filterwarnings("ignore:.*no variant applies")
def test_a_reference_that_loops_over_a_list_gets_no_very_long_axis():
    def reference(x, ids):
        listed = ids.tolist()
        assert len(listed) < 5000
        return x * torch.tensor([listed[0] == one for one in listed])

    inputs = torch.randn(20), torch.randint(4, (20,))
    result = harness.check(
        lambda x, ids: x * (ids == ids[0]), *inputs, reference=reference, **only("very-long"), strict=False
    )
    assert result.checks["shapes"].not_checked["very-long (axis 0 of x)"] == "it would be too large"


def test_float32_code_that_never_widens_is_not_tried_in_half_precision():
    def plain(x):
        return nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6)

    def kernel(x):
        assert x.dtype != torch.float16
        return x / ((x * x).mean(-1, keepdim=True) + 1e-6).sqrt()

    result = harness.check(kernel, torch.randn(6, 8), reference=plain, checks=["output", "values"])
    assert not any(name.startswith("half-precision") for name in result.checks["values"].refused)


def test_lengths_stay_within_the_axis_that_one_of_them_fills():
    seen = []

    def last(x, lengths):
        seen.append(int(lengths.max()))
        return torch.stack([rows[:n][-1] for rows, n in zip(x, lengths.tolist())])

    inputs = torch.randn(2, 6, 8), torch.tensor([6, 3])
    harness.check(last, *inputs, reference=lambda x, n: x[[0, 1], n.clamp(max=6) - 1], **only("boundaries"))
    assert max(seen) == 6


@pytest.mark.parametrize("of_nothing, status", [(torch.nan, "passed"), (1.0, "failed")])
def test_a_length_of_zero_may_have_no_answer_but_not_a_wrong_one(of_nothing, status, verdicts_only):
    def total(x, lengths):
        return (x * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1)

    def kernel(x, lengths):
        return total(x, lengths).masked_fill(lengths == 0, of_nothing)

    check = partial(harness.check, kernel, torch.randn(3, 9), torch.tensor([7, 5, 8]), reference=total)
    result = (check if status == "passed" else partial(failure, check))(**only("empty-sequence"))
    assert result.status == status


class Served(Gain):
    def __init__(self, copies):
        super().__init__()
        self.copies, self.spaces = copies, {}

    def forward(self, x):
        y = super().forward(x)
        if torch.is_grad_enabled():
            return y
        space = self.spaces.setdefault((y.shape, y.dtype), torch.empty_like(y)).copy_(y)
        return space.clone() if self.copies else space


def test_a_module_may_not_serve_from_a_workspace_that_its_next_call_overwrites(verdicts_only):
    options = {"reference": Gain(), **only("used-twice")}
    assert harness.check(Served(True), torch.randn(4, 8), **options).status == "passed"
    assert "under no_grad" in failure(harness.check, Served(False), torch.randn(4, 8), **options).message


@pytest.mark.filterwarnings("ignore:.*no variant applies")
def test_a_reference_with_a_square_one_hot_matrix_gets_no_very_long_axis():
    def reference(x):
        assert x.shape[-1] < 5000
        return x @ nn.functional.one_hot(torch.arange(x.shape[-1]).flip(0)).to(x)

    options = only("very-long") | {"reference": reference, "strict": False}
    result = harness.check(lambda x: x.flip(-1), torch.randn(3, 16), **options)
    assert result.checks["shapes"].not_checked["very-long (axis 1 of x)"] == "it would be too large"


class Streaming(nn.Module):
    def __init__(self, forgets=False):
        super().__init__()
        self.taps, self.forgets, self.tail = nn.Parameter(torch.linspace(1, 2, 4)), forgets, None

    def forward(self, x):
        whole = nn.functional.pad(x, (3, 0)) if self.tail is None else torch.cat([self.tail, x], -1)
        self.tail = (nn.functional.pad(x, (3, 0)) if self.forgets else whole)[..., -3:].detach()
        return whole.unfold(-1, 4, 1) @ self.taps


def test_a_short_chunk_must_keep_a_part_of_the_state_in_a_plain_attribute(verdicts_only):
    options = {"reference": Streaming(), **only("earlier-calls")}
    assert harness.check(Streaming(), torch.randn(7), **options).status == "passed"
    assert "(1,), in call 3" in failure(harness.check, Streaming(True), torch.randn(7), **options).message


def test_a_step_with_state_is_not_asked_for_a_gradient_that_nobody_marked(verdicts_only):
    def plain(p, g, total):
        total += g.square()
        p -= g / (total.sqrt() + 1e-10)

    def masked(p, g, total, rate=1.0):
        total[g != 0] += g[g != 0].square()
        p[g != 0] -= rate * g[g != 0] / (total[g != 0].sqrt() + 1e-10)

    inputs, options = (*torch.randn(2, 4, 4), torch.zeros(4, 4)), {"reference": plain, "skip": ["shapes"]}
    assert harness.check(masked, *inputs, **options).status == "passed"
    failure(harness.check, partial(masked, rate=1.01), *inputs, **options)


class Rescaled(Gain):
    """Its backward finds the input again by dividing the output, or else has saved it."""

    def __init__(self, divides):
        super().__init__()
        self.weight.data += torch.linspace(-0.1, 0.1, 8)
        self.kernel = custom(torch.mul, lambda g, x, w: (g * w, (g * (x * w / w if divides else x)).sum(0)))

    def forward(self, x):
        return self.kernel(x, self.weight)


def test_a_gain_that_starts_near_one_gets_a_zero(verdicts_only):
    options = {"reference": Gain(), **only("far-parameters")}
    assert harness.check(Rescaled(False), torch.randn(4, 8), **options).status == "passed"
    assert (
        "a zero in each gain" in failure(harness.check, Rescaled(True), torch.randn(4, 8), **options).message
    )


def test_optional_positions_start_later_than_zero(verdicts_only):
    def turned(x, positions=None, start=lambda positions: 0):
        positions = torch.arange(x.shape[-2]) if positions is None else positions
        return x * (positions - start(positions)).double().cos().to(x.dtype)[..., None]

    options = {"reference": turned, **only("optional-tensors")}
    sound = harness.check(lambda x, positions=None: turned(x, positions) * 1, torch.randn(2, 6, 8), **options)
    assert sound.status == "passed"
    failure(harness.check, partial(turned, start=torch.min), torch.randn(2, 6, 8), **options)
