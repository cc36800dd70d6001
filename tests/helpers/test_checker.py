import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from harness import Checker

HOLDS = [
    ("is_permutation", [[2, 0, 1]]),
    ("is_permutation", [[]]),
    ("are_permutations", [[[2, 0, 1], [0, 1, 2]]]),
    ("contains_identity", [[[1, 0], [0, 1]]]),
    ("not_contain_identity", [[[0, 2, 1], [1, 0, 2]]]),
    ("batch_permute", [[[1, 2, 0]], [5.0, 6.0, 7.0], [[6.0, 7.0, 5.000001]]]),
]
BROKEN = [
    # The right sum, minimum and maximum, and still no permutation.
    ("is_permutation", [[0, 2, 2, 2, 4]], "lacks 1"),
    ("is_permutation", [[1, 2, 3]], "lacks 0"),
    ("is_permutation", [[0, -1]], "lacks 1"),
    ("is_permutation", [[0.0, 1.5]], "lacks 1"),
    ("is_permutation", [[[0, 1]]], "1-D"),
    ("are_permutations", [[[0, 1], [1, 0], [1, 1], [0, 0]]], "row 2 "),
    ("are_permutations", [[[[0, 1], [1, 0]], [[1, 1], [0, 1]]]], "row (1, 0) "),
    ("are_permutations", [0], "no axis -1"),
    ("contains_identity", [[[0, 2, 1], [1, 0, 2]]], "row 0 is [0, 2, 1]"),
    ("not_contain_identity", [[[1, 0], [0, 1], [0, 1]]], "row 1 "),
    ("batch_permute", [[[0, 1, 2], [1, 2, 0]], [5, 6, 7], [[5, 6, 7], [7, 5, 6]]], "row 1 "),
    ("batch_permute", [[[1, 0]], [1e-12, 2e-12], [[1e-12, 2e-12]]], "row 0 "),
    ("batch_permute", [[[1, 0]], [1.0, 2.0], [[2.0, float("nan")]]], "row 0 "),
    ("batch_permute", [[1, 0], [2**60, 2**60 + 1], [2**60, 2**60 + 1]], "row 0 "),
    ("batch_permute", [[[0, 1], [0, 2]], [5, 6], [[5, 6], [5, 6]]], "row 1 of perm"),
    # This result would broadcast to the right one.
    ("batch_permute", [[[1, 0], [1, 0]], [5, 6], [6, 5]], "shape (2,), not (2, 2)"),
    ("batch_permute", [[1, 0], [5, 6, 7], [6, 5]], "(2,) and (3,)"),
]
either_library = pytest.mark.parametrize("make", [torch.tensor, np.array])


@either_library
@pytest.mark.parametrize(("method", "arguments"), HOLDS)
def test_what_holds_is_accepted(make, method, arguments):
    assert getattr(Checker, method)(*map(make, arguments)) is None


@either_library
@pytest.mark.parametrize(("method", "arguments", "message"), BROKEN)
def test_first_offending_row_is_named(make, method, arguments, message):
    with pytest.raises(AssertionError) as caught:
        getattr(Checker, method)(*map(make, arguments))
    assert message in str(caught.value)


def test_every_method_raises_under_python_O():
    script = """
import json, sys
from harness import Checker
for method, arguments, _ in json.load(sys.stdin):
    try:
        getattr(Checker, method)(*arguments)
    except AssertionError:
        print(__debug__, method)
"""
    printed = subprocess.check_output(
        [sys.executable, "-O", "-c", script], input=json.dumps(BROKEN), text=True
    )
    assert printed.splitlines() == [f"False {method}" for method, _, _ in BROKEN]


@pytest.mark.parametrize("method", ["are_permutations", "contains_identity"])
def test_dim_chooses_the_slices(method):
    columns = torch.tensor([[0, 2], [1, 0], [2, 1]])
    getattr(Checker, method)(columns, dim=0)
    Checker.not_contain_identity(columns)
    with pytest.raises(AssertionError):
        getattr(Checker, method)(columns)
    with pytest.raises(AssertionError, match="row 0 "):
        Checker.not_contain_identity(columns, dim=0)


def test_no_rows_hold_no_identity():
    no_rows = torch.zeros(0, 3, dtype=torch.int64)
    Checker.are_permutations(no_rows)
    Checker.not_contain_identity(no_rows)
    with pytest.raises(AssertionError, match="no rows"):
        Checker.contains_identity(no_rows)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex64])
def test_batch_permute_takes_any_tensor(dtype):
    x = torch.tensor([[1, 2], [3, torch.inf], [5, torch.nan]], dtype=dtype, requires_grad=True)
    perm = torch.tensor([[[1, 2, 0]], [[2, 1, 0]]])
    Checker.batch_permute(perm, x, x[perm])
    with pytest.raises(AssertionError, match=r"row \(0, 0\) "):
        Checker.batch_permute(perm, x, x[perm.argsort()])


def test_python_does_no_work_per_row():
    def lines_run(rows):
        perm, events = np.tile([1, 2, 0], (rows, 1)), []

        def trace(*_):
            events.append(None)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            Checker.are_permutations(perm)
            Checker.not_contain_identity(perm)
            Checker.contains_identity(np.sort(perm))
            Checker.batch_permute(perm, np.arange(3.0), perm * 1.0)
        finally:
            sys.settrace(before)
        return len(events)

    assert lines_run(10_000) < 2 * lines_run(10)
