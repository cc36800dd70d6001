"""docs/bound.md says what the judge does."""

import re
from pathlib import Path

import pytest
import torch

from tests.judge.kernels import judged

PAGE = (Path(__file__).parents[2] / "docs/bound.md").read_text()


@pytest.mark.parametrize("element", range(3))
@pytest.mark.parametrize(("share", "status"), [(0.5, "passed"), (2.0, "failed")])
def test_the_worked_example_has_the_bounds_that_it_gives(element, share, status):
    bound = float(re.search(rf"^\| {element} \|.* (\S+) \|$", PAGE, re.MULTILINE)[1])
    x, y = torch.tensor([3, 0.5, 10.125]), torch.tensor([1, 0.3, 10.1])

    def reference(x, y):
        return x * x - y * y

    def kernel(x, y):
        return reference(x, y) + share * bound * (torch.arange(3) == element)

    assert judged(kernel, x, y, reference=reference, checks=["output"]).status == status
