"""A step that captures and replays a graph runs under the audit as it does without, and is unproved."""

import contextlib

import pytest
import torch

import harness
from tests.verdicts import raises_failure
from tests.zoo.entries import custom


@pytest.fixture
def graphs(device):
    """The class of a graph, and the context that captures one."""
    if device.startswith("cuda"):
        return torch.cuda.CUDAGraph, torch.cuda.graph
    toy = pytest.importorskip("tests.devices.toy")
    return toy.Graph, toy.graph


def doubling(slope=2):
    return custom(lambda x: 2 * x, lambda g, x: slope * g)


def trained(device, graphs):
    """The weight after a step that is captured whole, and replayed twice."""
    weight, graph = torch.linspace(-1, 1, 6).to(device).requires_grad_(), graphs[0]()
    optimizer = torch.optim.SGD([weight], 0.1)
    with graphs[1](graph):
        doubling()(weight).tanh().square().sum().backward()
        optimizer.step()
    for _ in range(2):
        graph.replay()
    return weight.tolist()


def test_the_step_is_the_same_and_is_unproved(device, graphs):
    with pytest.raises(harness.Unproved, match=r'capture of a graph.*skip=\["graphs"\]'), harness.audit():
        weight = trained(device, graphs)
    assert weight == trained(device, graphs) != torch.linspace(-1, 1, 6).tolist()


def test_so_is_the_replay_of_an_earlier_capture(device, graphs):
    x, graph, replay = torch.ones(3, device=device), graphs[0](), graphs[0].replay
    with graphs[1](graph):
        y = x.exp()
    with pytest.raises(harness.Unproved, match="replay of a graph"), harness.audit():
        x.add_(1)
        graph.replay()
    assert y.allclose(x.exp()) and graphs[0].replay is replay


@pytest.mark.parametrize("slope", [2, 3])
def test_what_runs_outside_the_graph_is_judged(device, graphs, slope):
    x = torch.randn(5, device=device, requires_grad=True)
    with raises_failure() if slope == 3 else contextlib.nullcontext(), harness.audit(skip=["graphs"]):
        trained(device, graphs)
        doubling(slope)(x).square().sum().backward()


def test_a_function_that_replays_a_graph_is_not_run_again(device, graphs):
    static, graph, calls = torch.zeros(5, device=device), graphs[0](), []
    with graphs[1](graph):
        y = 2 * static

    def forward(x):
        calls.append(static.copy_(x))
        graph.replay()
        return y.clone()

    x = torch.randn(5, device=device, requires_grad=True)
    with pytest.raises(harness.Unproved, match=r"Custom.*captured graph"), harness.audit(skip=["graphs"]):
        custom(forward, lambda g, x: 2 * g)(x).square().sum().backward()
    assert len(calls) == 1


def test_a_compiled_region_that_would_capture_one_is_unproved(device, monkeypatch):
    if device.startswith("toy"):
        monkeypatch.setattr(
            torch._TorchCompileInductorWrapper, "__call__", lambda _, graph, *__, **___: graph
        )
    compiled = torch.compile(lambda x: x.tanh(), mode="reduce-overhead")
    with pytest.raises(harness.Unproved, match=r"torch.compile.*captured graph"), harness.audit():
        compiled(torch.randn(5, device=device))
