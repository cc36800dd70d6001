"""A dead device is a failure that names what killed it, and no input of the harness's making kills one."""

import pytest
import torch

import harness
from harness import Invalid, cases, engine, normal, reference, values
from harness.backends.torch import TorchBackend
from harness.failures import store
from harness.model.settings import Settings
from tests.verdicts import raises_failure
from tests.zoo.entries import custom


def wild_unless(condition):
    def kernel(x):
        from tests.devices import toy

        if not condition(x):
            toy.fault()
        return x.tanh()

    return kernel


def failure_of(fn, device, **options):
    with raises_failure() as caught:
        harness.check(fn, torch.randn(4, 6, device=device), **{"reference": torch.tanh} | options)
    assert "the device was left unusable" in caught.value.result.message
    assert "illegal memory access" in caught.value.result.message
    return caught.value.result


@pytest.mark.parametrize("theirs", [torch.tanh, None])
def test_a_variant_that_kills_the_device_fails_by_name(toy, device, tmp_path, theirs):
    result = failure_of(wild_unless(torch.Tensor.is_contiguous), device, error_dir=tmp_path, reference=theirs)
    sample = store.load(result.saved).sample
    assert f'variant "{sample.variant}"' in result.message and not sample.call.arrays[0].flags.c_contiguous
    assert (result.checks["gradient"].status, result.checks["layout"].status) == ("passed", "failed")
    assert "could not" not in result.message


def test_the_example_may_kill_it_too(toy, device, tmp_path):
    assert failure_of(wild_unless(lambda x: False), device, error_dir=tmp_path).saved


def test_so_may_a_backward_or_a_forward_mode(toy, device):
    def wild(g, x):
        toy.fault()
        return g

    failure_of(custom(torch.tanh, wild), device)
    toy.reset()
    kernel = custom(torch.tanh, lambda g, x: g * (1 - x.tanh() ** 2), jvp=wild)
    assert failure_of(kernel, device).checks["forward-mode"].status == "failed"


def test_isolated_it_leaves_the_callers_device_alive(toy, device):
    assert "layout" in failure_of(wild_unless(torch.Tensor.is_contiguous), device, isolate=True).message
    assert torch.ones(1, device=device).item() == 1


@pytest.mark.parametrize(
    ("fault", "status"),
    [("device-side assert triggered", "passed"), ("an illegal memory access was encountered", "failed")],
)
def test_an_assert_refuses_invalid_input_and_a_wild_access_does_not(toy, device, fault, status):
    class Backend(TorchBackend):
        ops = {"gather": lambda x, *_, **__: toy.fault(fault) or x}

    case_set = cases(reference.gather, bad=Invalid(normal(3), dim=0, index=values([7])))
    task = engine.case_task(case_set, "bad", "float32", Backend(), device, Settings())
    assert engine.run(task).status == status
