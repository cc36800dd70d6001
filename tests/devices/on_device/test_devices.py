"""What the harness asks of a device."""

import threading

import torch

import harness
from harness import Call
from harness.backends.torch import TorchBackend
from harness.backends.torch_devices import OnHost, free_bytes, reference_device, wait
from harness.oracles.op_log import OpLog
from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.precision import Precision
from harness.oracles.rounding.torch_rounding import Rounding


def test_the_device_in_use_is_the_current_one(toy, monkeypatch):
    waited = []
    monkeypatch.setattr(torch.toy, "synchronize", lambda: waited.append(torch.toy.current_device()))
    with TorchBackend().session("toy:1"):
        assert torch.toy.current_device() == 1
    wait("toy:2")
    assert (torch.toy.current_device(), waited) == (0, [2])


def test_an_op_without_inputs_runs_on_the_device(device):
    run = TorchBackend().forward(torch.randperm, Call("randperm", (5,), {}, [], (), (), device))
    assert run.devices == [device]


def test_the_reference_belongs_on_the_cpu_only_without_float64(toy, device):
    assert reference_device(device) == device
    toy.state.float64 = False
    assert reference_device(device) == "cpu"


def test_a_function_that_holds_and_names_a_device_can_run_on_the_host(device):
    table = torch.arange(3.0, device=device)
    with OnHost():
        result = (torch.ones(3).to(device) + table + torch.ones(3, device=device)).double()
    assert (result.device.type, result.tolist()) == ("cpu", [2, 3, 4])


def test_free_memory_is_the_devices(toy, device):
    before, held = free_bytes(device), torch.ones(1 << 18, device=device)
    assert (before - free_bytes(device), free_bytes("cpu")) == (held.nbytes, None)


def test_the_float64_reference_runs_in_the_callers_thread_and_without_cudnn(device):
    seen = {torch.float32: set(), torch.float64: set()}

    def noting(x):
        def note(g):
            seen[g.dtype].add((threading.current_thread().name == caller, torch.backends.cudnn.enabled))

        if (y := x.tanh()).requires_grad:
            y.register_hook(note)
        return y * 2

    caller, x = threading.current_thread().name, torch.randn(4, 6, device=device)
    harness.check(lambda x: noting(x), x, reference=noting, checks=["gradient"], strict=False)
    assert seen == {torch.float32: {(False, True)}, torch.float64: {(True, False)}}
    assert torch.backends.cudnn.enabled


def test_a_check_leaves_the_devices_threads_off_if_they_were(device):
    """An audit judges a backward while the device's thread waits for the verdict."""
    with torch.autograd.set_multithreading_enabled(False), TorchBackend().session(device):
        assert not torch.autograd.is_multithreading_enabled()


def test_only_the_device_in_use_is_seeded(toy, monkeypatch):
    seeded = []
    monkeypatch.setattr(torch.toy, "manual_seed_all", seeded.append)
    monkeypatch.setattr(torch.toy, "manual_seed", lambda n: seeded.append((n, toy.state.current)), False)
    TorchBackend().seed(5, "toy:1")
    assert seeded == [(5, 1)] and torch.initial_seed() == 5


def test_a_gpus_fused_rms_norm_is_rounded_term_by_term_as_the_cpus_is(device):
    x = torch.randn(4, 6, dtype=torch.float64, device=device)
    # In inference mode it arrives as one op on every device.
    with (
        torch.inference_mode(),
        OpLog() as log,
        Rounding(Noise(0, 1.0, Precision(2.0**-24))).starting_from([x]),
    ):
        torch.ops.aten._fused_rms_norm(x, [6], None, 1e-5)
    assert "rsqrt" in log.names
