"""A raw kernel gets no host pointer, and a launch that is refused does not count as a dead device."""

import cProfile
import sys

import psutil
import pytest
import torch

import harness
from harness.backends.liveness import why_dead
from harness.backends.torch import TorchBackend
from harness.backends.torch_devices import raw_kernels_refused
from tests.verdicts import raises_failure, unexplained
from tests.zoo.entries import custom


def raw_tanh(toy, slope=1.0, guarded=("forward", "backward")):
    """It has no check of the device. A pass that is not `guarded` launches 0 blocks on an empty tensor."""

    def launched(which, formula, *tensors):
        out = torch.zeros_like(tensors[0])
        if out.numel() or which not in guarded:
            toy.launch(lambda out, *xs: out.copy_(formula(*xs)), out.numel(), out, *tensors)
        return out

    return custom(
        lambda x: launched("forward", torch.tanh, x),
        lambda g, x: launched("backward", lambda g, x: slope * g * (1 - x.tanh() ** 2), g, x),
    )


@pytest.mark.parametrize("float64", [True, False])
def test_with_no_reference_the_function_never_leaves_its_device(toy, device, float64):
    toy.state.float64, places = float64, set()

    def kernel(x, at, scale=2.0):
        places.update([x.device.type, at.device.type])
        return scale * x[at].tanh()

    result = harness.check(kernel, torch.randn(4, 6).to(device), torch.tensor([3, 0, 1], device=device))
    assert (result.status, places) == ("passed", {"toy"})
    assert not any("CPU" in why for outcome in result.checks.values() for why in outcome.not_checked.values())


@pytest.mark.parametrize("reference", ["none", "raw", "no_grad"])
def test_a_raw_kernel_gets_no_host_pointer(toy, device, reference):
    theirs = {"none": None, "raw": raw_tanh(toy), "no_grad": torch.no_grad()(torch.tanh)}
    x = torch.randn(4, 6, device=device)
    assert harness.check(raw_tanh(toy), x, reference=theirs[reference]).status == "passed"
    with raises_failure(match="gradient"):
        harness.check(raw_tanh(toy, slope=2), x, reference=theirs[reference])
    assert toy.state.fault is None


def test_nor_does_a_raw_reference_where_float64_needs_the_cpu(toy, device):
    toy.state.float64 = False
    with pytest.raises(harness.UsageError, match="raw kernel cannot be run on the CPU"):
        harness.check(torch.tanh, torch.randn(4, 6).to(device), reference=raw_tanh(toy))
    assert toy.state.fault is None


def test_a_pointer_or_an_extension_is_refused_before_it_is_called():
    x = torch.ones(2, 2)
    for raw in (lambda: x.data_ptr(), lambda: psutil._psplatform.cext.set_debug(False)):
        with pytest.raises(RuntimeError, match="raw kernel"), raw_kernels_refused():
            raw()
    with cProfile.Profile():
        before = sys.getprofile()
        with raw_kernels_refused():
            assert sorted(torch.nn.functional.softmax(x, 0).numpy().sum(0)) == [1, 1]
        assert sys.getprofile() is before


@pytest.mark.parametrize("reference", [torch.tanh, None])
@pytest.mark.parametrize("guarded", [(), ("forward",)])
def test_a_grid_of_no_blocks_is_a_refusal(toy, device, guarded, reference):
    x = torch.randn(4, 6, device=device)
    result = harness.check(raw_tanh(toy, guarded=guarded), x, reference=reference)
    said = {name: why for o in result.checks.values() for name, why in (o.refused | o.not_checked).items()}
    launches = [name for name, why in said.items() if "invalid configuration" in why]
    assert result.status == "passed" and launches and all(name.startswith("size-0") for name in launches)
    assert not toy.state.refused


def test_on_the_example_it_is_a_failure(toy, device):
    def kernel(x):
        y = x.tanh()
        toy.launch(print, 0, y)
        return y

    with unexplained(), raises_failure(match="invalid configuration") as caught:
        harness.check(kernel, torch.randn(4, 6, device=device), reference=torch.tanh)
    assert "unusable" not in str(caught.value)


def test_only_an_error_that_comes_again_is_a_dead_device(toy, device):
    toy.launch(print, 0)
    advice = "CUDA error: invalid configuration argument. Compile with DSA to enable device-side assertions."
    assert why_dead(TorchBackend(), device, advice) is None
    toy.fault()
    assert "illegal memory access" in why_dead(TorchBackend(), device)
