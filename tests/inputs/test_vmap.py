"""The entries that share a batch with the example."""

import torch

from tests.judge.kernels import judged


def test_an_infinite_slope_in_another_entry_is_no_fault():
    x, exponent = torch.tensor([0.0, 0, 0, 2, 0.5]), torch.tensor([2.0, 3, 2.5, 0, 1])
    assert judged(lambda x, p: x**p, x, exponent, reference=torch.pow, checks=["modes"]).status == "passed"
