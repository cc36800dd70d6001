"""A verdict does not depend on the entry point."""

import math

import pytest
import torch

import harness
from harness.adapters.torch.arguments import gather
from harness.backends.torch import TorchBackend
from harness.engine import op_task, run
from harness.model.settings import Settings
from tests.judge.kernels import EXAMPLE_ONLY, judged, randn
from tests.zoo.entries import custom, softmax_backward, vjp_of


def recurrence(gate, x):
    states = [torch.zeros_like(x[0])]
    for decay, term in zip(gate, x):
        states.append(decay * states[-1] + term)
    return torch.stack(states[1:])


def scan_in_logarithms(gate, x):
    total, later = gate.log().cumsum(0), torch.ones(len(x), len(x), dtype=torch.bool).tril()
    return ((total[:, None] - total).masked_fill(~later[..., None], -math.inf).exp() * x).sum(1)


def scan(factor):
    backward = vjp_of(scan_in_logarithms)
    fn = custom(scan_in_logarithms, lambda g, *inputs: backward(factor * g, *inputs))
    return fn, recurrence, [randn(12, 64).sigmoid(), randn(12, 64, seed=1)]


def softmax(factor):
    fn = custom(lambda x: x.softmax(-1), lambda g, x: softmax_backward(factor * g, x))
    return fn, lambda x: x.exp() / x.exp().sum(-1, keepdim=True), [randn(6, 32)]


def checked(fn, reference, inputs):
    return judged(fn, *inputs, reference=reference).status


def isolated(fn, reference, inputs):
    return judged(fn, *inputs, reference=reference, isolate=True).status


def audited(fn, reference, inputs, **options):
    try:
        with harness.audit(references={fn.__self__: reference}, **options):
            fn(*(each.requires_grad_() for each in inputs)).square().sum().backward()
    except harness.VerificationError as error:
        return error.result.status
    return "passed"


@pytest.mark.parametrize("door", [checked, pytest.param(isolated, marks=pytest.mark.slow), audited])
@pytest.mark.parametrize("kernel", [scan, softmax])
@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.001, "failed")])
def test_check_isolation_and_audit_agree(door, kernel, factor, status):
    assert door(*kernel(factor)) == status


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.001, "failed")])
def test_the_suite_agrees(factor, status):
    fn, _, inputs = softmax(factor)

    class Mine(TorchBackend):
        ops = {"softmax": lambda x, dim: fn(x)}

    call = gather(fn, inputs, {"dim": -1}, (), None).call("softmax")
    settings = Settings(EXAMPLE_ONLY)
    task = op_task(harness.reference.softmax, call, Mine(), settings, case="rows", dtype="float32")
    assert run(task).status == status


def test_the_replay_of_an_audit_passes_once_the_kernel_is_mended(tmp_path):
    assert audited(*scan(1.001), error_dir=tmp_path) == "failed"
    [saved] = tmp_path.rglob("*.pt")
    assert harness.replay(saved, scan(1)[0], reference=recurrence).status == "passed"
