"""Backends for `harness run --device toy`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from harness.backends.torch import StockTorch, TorchBackend

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.devices import toy
from tests.zoo.entries import custom

_folder = TemporaryDirectory()


class Stock(StockTorch):
    """The stand-in runs the CPU's kernels, so it has the CPU's known issues."""

    devices = ("toy",)
    known_issues = Path(_folder.name, "torch.toml")
    known_issues.write_text(StockTorch.known_issues.read_text().replace('device = "cpu"', 'device = "toy"'))


def _wild(x):
    toy.fault()
    return x.sin()


def _not_implemented(x):
    raise NotImplementedError


class Mixed(TorchBackend):
    ops = {
        "tanh": torch.tanh,
        # Wrong on purpose: the factor 1 - y is missing.
        "sigmoid": custom(torch.sigmoid, lambda g, x: g * x.sigmoid()),
        "exp": _not_implemented,
    }


class Wild(TorchBackend):
    ops = {"sin": _wild, "tanh": torch.tanh}
