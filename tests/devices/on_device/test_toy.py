"""The stand-in behaves as CUDA does, where the other tests rely on that."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F


def test_memory_is_separate_and_transfers_are_counted(toy, device):
    host = torch.ones(100)
    there = host.to(device)
    there[::2].mul_(3)
    assert (host.sum(), toy.state.to_device, toy.state.to_host) == (100, 400, 0)
    assert (there.cpu().sum(), toy.state.to_host) == (200, 400)
    with pytest.raises(RuntimeError, match="same device"):
        there + host


@pytest.mark.parametrize(
    "invalid",
    [
        lambda x: x[torch.tensor([7], device=x.device)],
        lambda x: F.binary_cross_entropy(x + 1, x),
        lambda x: F.cross_entropy(x, torch.tensor([0, 9], device=x.device)),
    ],
)
def test_an_assert_surfaces_at_the_next_wait_and_sticks(toy, device, invalid):
    x = torch.rand(2, 3, device=device)
    result = invalid(x)
    for later in (result.cpu, x.exp, lambda: torch.ones(1, device=device)):
        with pytest.raises(RuntimeError, match="device-side assert"):
            later()


def test_a_wrong_shape_is_refused_on_the_host(toy, device):
    x = torch.rand(2, 3, device=device)
    with pytest.raises(RuntimeError, match="number of dimensions"):
        x.gather(0, torch.tensor([0], device=device))
    assert x.sum().item() > 0


def test_float64_and_memory_can_be_withheld(toy, device):
    toy.state.float64 = False
    with pytest.raises(TypeError, match="float64"):
        torch.ones(1, device=device).double()
    toy.state.capacity = 1 << 20
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1 << 20, device=device)


def test_a_raw_kernel_faults_on_a_host_pointer(toy, device):
    x = torch.ones(3, device=device)
    toy.launch(torch.Tensor.neg_, 1, x)
    assert x.tolist() == [-1] * 3
    toy.launch(torch.Tensor.neg_, 1, x.cpu())
    with pytest.raises(RuntimeError, match="illegal memory access"):
        toy.synchronize()


def test_a_refused_launch_is_reported_once_by_the_threads_next_kernel(toy, device):
    x = torch.ones(3, device=device)
    toy.launch(torch.Tensor.neg_, 0, x)
    toy.synchronize()
    with ThreadPoolExecutor() as other:
        other.submit(x.exp).result()
    with pytest.raises(RuntimeError, match="invalid configuration"):
        x.exp()
    assert x.sum().item() == 3


@pytest.mark.parametrize("waiting", [torch.Tensor.cpu, torch.Tensor.item, torch.nonzero])
def test_the_host_cannot_wait_during_a_capture(toy, device, waiting):
    x = torch.ones(1, device=device)
    with (
        pytest.raises(RuntimeError, match="previous error during capture"),
        toy.graph(toy.Graph()),
        pytest.raises(RuntimeError, match="not permitted when stream is capturing"),
    ):
        waiting(x)
    assert x.item() == 1
