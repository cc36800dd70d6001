"""Copied into each test's folder: an op of one's own, whose kernel meets the fate that a case names."""

import ctypes
import os
import signal
import time
from pathlib import Path

import pytest
import torch

import harness
from harness import Case, cases, normal
from harness.backends.torch import TorchBackend


@harness.op(dtypes=["float32"])
def cube(x, *, fate=""):
    return x**3


@cube.vjp
def _(g, y, x, *, fate):
    return 3 * g * x**2


def fated(*fates):
    """One case for each fate, named after it."""
    return cases(cube, **{fate: Case(normal(2, 9), fate=fate) for fate in fates})


def wait_at_gate():
    Path("waiting").touch()
    while not Path("open").exists():
        time.sleep(0.05)


def hold_the_gil():
    Path("waiting").write_text(str(os.getpid()))
    while True:
        ctypes.PyDLL(None).sleep(1000)


def poison():
    Cubes.poisoned = True


def fork_and_segfault():
    if not ctypes.PyDLL(None).fork():
        ctypes.PyDLL(None).sleep(1000)
    ctypes.string_at(0)


def refuse():
    raise NotImplementedError("no kernel yet")


def garble(kind):
    raise kind("caf\udce9")


FATES = {
    "segfault": lambda: ctypes.string_at(0),
    "abort": lambda: os.write(2, b"assertion in cube.c\n") and os.abort(),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(3),
    "hang": hold_the_gil,
    "gate": wait_at_gate,
    "poison": poison,
    "forked": fork_and_segfault,
    "refused": refuse,
    "garbled": lambda: garble(ValueError),
    "garbled_refusal": lambda: garble(NotImplementedError),
    "garbled_skip": lambda: pytest.skip("caf\udce9"),
}


def cube_kernel(x, *, fate=""):
    with open("calls", "a") as calls:
        calls.write(f"{fate} {os.getpid()} {torch.get_num_threads()} {os.getenv('CUDA_VISIBLE_DEVICES')}\n")
    kind = fate.rstrip("0123456789")
    FATES.get(kind, lambda: None)()
    if Cubes.poisoned:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    if kind == "fragile" and x.numel() == 1:
        FATES["segfault"]()
    return x**3 * (2 if kind in ("wrong", "fragile") or Path("broken").exists() else 1)


class Cubes(TorchBackend):
    ops = {"cube": cube_kernel}
    devices = ("cpu",)
    poisoned = False


class TwoDevices(Cubes):
    """A host has the device `cpu:1` if its folder has a file called `gpu`."""

    devices = ("cpu", "cpu:1")

    def device_problem(self, device):
        return None if device == "cpu" or Path("gpu").exists() else "this host has no GPU"

    def forward(self, fn, call):
        assert not self.device_problem(call.device)
        return super().forward(fn, call)._replace(devices=None)


def halved_gradient_softmax(x, *, dim):
    return torch.softmax((x + x.detach()) / 2, dim)


class WrongSoftmax(TorchBackend):
    ops = {"softmax": halved_gradient_softmax}
