from pathlib import Path

import pytest

from harness import engine
from harness.backends.loading import load_backend
from harness.bench.jobs import VERIFICATION, Bench
from harness.bench.selection import select
from harness.bench.sizes import CASES, COMMON_OPS, model_sized_cases
from harness.reference import catalogue_ops


@pytest.fixture(scope="module")
def stock():
    backend = load_backend("torch")
    return Bench(backend, backend, "cpu", Path("unused"), [])


def test_every_catalogue_op_has_a_size_and_every_size_an_op():
    assert set(model_sized_cases()) == set(catalogue_ops()) >= {*CASES, *COMMON_OPS}


def test_a_backend_with_many_ops_is_timed_on_the_common_ones_and_says_so(stock):
    jobs, [remark] = select(stock, [], [], None, everything=False)
    assert [job.op for job in jobs] == sorted(COMMON_OPS)
    assert "--all" in remark
    assert len(select(stock, [], [], None, everything=True)[0]) == len(catalogue_ops())


@pytest.mark.slow
def test_torch_accepts_every_size(stock):
    for job in select(stock, [], [], None, everything=True)[0]:
        call = job.case_set.build(job.case, job.dtype)
        outputs = stock.backend.forward(stock.backend.ops[job.op], call).outputs
        assert max(array.size for array in [*call.arrays, *outputs]) >= 16_000, job.op


@pytest.mark.slow
@pytest.mark.parametrize("op", COMMON_OPS)
def test_torch_is_verified_at_the_common_sizes(op, stock):
    task = engine.case_task(
        model_sized_cases()[op], "model_size", "float32", stock.backend, "cpu", VERIFICATION
    )
    result = engine.run(task)
    assert result.status == "passed", result.message
