"""A verdict depends on the code, the example and the seed alone. The caller's process is left as it was."""

import functools
import itertools
import threading
import time

import pytest
import torch
from torch import finfo
from torch import finfo as limits
from torch.nn import functional

import harness
from harness.oracles.rounding import torch_rounding
from tests.frontends.checking import fails, passes


def epsilon_of(dtype):
    return finfo(dtype).eps


SPELLINGS = {
    "torch.finfo": lambda x: x / (x.abs() + torch.finfo(x.dtype).eps),
    "from torch": lambda x: x / (x.abs() + finfo(x.dtype).eps),
    "under another name": lambda x: x / (x.abs() + limits(x.dtype).eps),
    "in a helper": lambda x: x / (x.abs() + epsilon_of(x.dtype)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_dtypes_limits_are_the_examples_however_they_are_looked_up(x, spelling, dtype):
    epsilon, reference = torch.finfo(dtype).eps, SPELLINGS[spelling]
    x = (x * epsilon).to(dtype)
    passes(lambda x: x / (x.abs() + epsilon), x, reference=reference)
    passes(reference, x)
    fails("output is wrong", lambda x: x / (x.abs() + 1e-16), x, reference=reference)


def test_the_default_epsilon_of_rms_norm_is_the_examples(x):
    def kernel(epsilon, x):
        return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()

    options = {"reference": lambda x: functional.rms_norm(x, x.shape[-1:])}
    passes(functools.partial(kernel, 2.0**-23), x * 1e-4, **options)
    fails("output is wrong", functools.partial(kernel, 2.0**-52), x * 1e-4, **options)


def test_a_reference_that_branches_on_float64_takes_that_branch(x):
    passes(
        torch.sin, x, reference=lambda x: x.sin() if x.dtype == torch.float64 else x.sin().round(decimals=2)
    )


BY_DEFAULT = {
    "a factory": lambda n: torch.linspace(0, 1, n),
    "integers that are divided": lambda n: torch.arange(n) / (n - 1),
    "integers times a float": lambda n: torch.arange(n) * (1 / (n - 1)),
    "a literal": lambda n: torch.tensor([at / (n - 1) for at in range(n)]),
    "a blank that is filled": lambda n: torch.zeros(n).copy_(torch.linspace(0, 1, n, dtype=torch.float64)),
}


@pytest.mark.parametrize("table", BY_DEFAULT)
def test_what_takes_the_default_dtype_is_computed_in_float64(x, table):
    exact, tables = torch.linspace(0, 1, x.shape[-1], dtype=torch.float64), []

    def reference(x):
        if x.dtype == torch.float64:
            tables.append(BY_DEFAULT[table](x.shape[-1]))
        return x * BY_DEFAULT[table](x.shape[-1])

    passes(lambda x: x * exact.float(), x, reference=reference)
    torch.testing.assert_close(tables[0], exact, rtol=0, atol=1e-15)


def test_another_thread_sees_neither_the_default_dtype_nor_finfo_change(x):
    seen = set()

    def look():
        seen.add((torch.zeros(1).dtype, torch.finfo, torch.finfo(x.double().dtype).bits))

    def reference(x):
        (thread := threading.Thread(target=look)).start()
        thread.join()
        return x * torch.arange(x.shape[-1]).sqrt() + torch.finfo(x.dtype).eps

    passes(lambda x: x * torch.arange(x.shape[-1]) ** 0.5 + 2.0**-23, x, reference=reference)
    assert seen == {(torch.float32, finfo, 64)}


def test_a_busy_machine_runs_the_same_sizes(x, monkeypatch):
    def sizes():
        shapes = []
        harness.check(lambda x: shapes.append(x.shape) or x.sin(), x, reference=torch.sin, checks=["shapes"])
        return shapes

    idle, clock = sizes(), itertools.count(0, 10)
    for name in ("monotonic", "thread_time", "process_time", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: next(clock))
    assert sizes() == idle and max(map(max, idle)) > 60_000


def test_a_function_that_makes_many_python_calls_for_each_row_is_not_made_very_long(x):
    def kernel(x):
        assert sum((lambda: 1)() for _ in range(40 * len(x))) >= 0
        return x.sin()

    left_out = harness.check(kernel, x, reference=torch.sin, checks=["shapes"]).checks["shapes"].not_checked
    assert left_out == {"very-long (axis 0 of x)": "it would be too large"}


@pytest.mark.parametrize("used_before", [False, True])
def test_the_callers_cache_keeps_its_entries_and_gains_none(x, used_before):
    @functools.lru_cache(maxsize=2)
    def table(size):
        return torch.linspace(1, 2, size)

    own = table(3) if used_before else None
    harness.check(
        lambda x: table(x.shape[-1]) * x, x, reference=lambda x: x * table(x.shape[-1]), checks=["shapes"]
    )
    assert table.cache_info().currsize == used_before and (own is None or table(3) is own)


def test_a_bug_of_the_harness_is_not_taken_for_a_refusal_of_the_reference(x, monkeypatch):
    monkeypatch.setattr(torch_rounding, "terms_of", None)
    with pytest.raises(TypeError, match="not callable"):
        harness.check(lambda x: x.sin(), x, reference=torch.sin)
    monkeypatch.undo()
    with pytest.raises(harness.UsageError, match="the reference fails on the example: TypeError"):
        harness.check(torch.sin, x, reference=lambda x: x + None)
