"""A large tensor is compared on several threads, and the verdict does not depend on how many."""

import threading
import warnings

import numpy as np
import pytest
import torch

import harness
from harness.model.blocks import BLOCK, dense_copy, map_blocks
from harness.model.dtypes import DTYPES
from tests.verdicts import raises_failure

SIZE = 24 * BLOCK + 5
EXAMPLE_ONLY = {"checks": ["output", "gradient"], "reference": torch.exp}


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def example():
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("count", [1, 3])
def test_the_blocks_come_in_order_from_as_many_threads_as_torch_has(threads, count):
    threads(count)
    together, seen = threading.Barrier(count, timeout=60), set()

    def work(block):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            together.wait()
        return block.start

    assert map_blocks(work, np.empty(SIZE, bool)) == list(range(0, SIZE, BLOCK))
    assert len(seen) == count


def test_every_thread_keeps_the_callers_errstate(threads):
    threads(3)
    huge = np.full(SIZE, 1e300)
    with warnings.catch_warnings(action="error"), np.errstate(over="ignore"):
        assert np.isinf(dense_copy(huge, np.float32)).all()


@pytest.mark.parametrize("name", ["bfloat16", "float32", "complex64", "bool"])
def test_a_copy_in_blocks_is_numpys(threads, name):
    threads(3)
    array = example().numpy()[5:].reshape(24, -1).astype(DTYPES[name].numpy)
    for each in (array, array.T):
        copy = dense_copy(each)
        assert copy.flags.c_contiguous
        assert copy.tobytes() == each.tobytes()


def test_a_pass_proves_the_same_on_any_count_of_threads(threads):
    figures = []
    for count in (1, 3):
        threads(count)
        result = harness.check(lambda x: (x / 2).exp().square(), example(), **EXAMPLE_ONLY)
        assert result.status == "passed"
        figures.append([(each.margin, each.sensitivity, each.blind_share) for each in result.checks.values()])
    np.testing.assert_allclose(*figures, rtol=1e-6)


@pytest.mark.parametrize("at", [0, 12 * BLOCK, SIZE - 1])
def test_one_wrong_element_is_found_whichever_thread_has_it(threads, at):
    threads(3)
    offsets = torch.zeros(SIZE)
    offsets[at] = 0.01
    with raises_failure(match=rf"(?s)1 of {SIZE} elements.*\[{at}\]"):
        harness.check(lambda x: x.exp() + offsets, example(), budget=0.001, **EXAMPLE_ONLY)
