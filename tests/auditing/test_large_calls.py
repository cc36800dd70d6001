"""A large call is cut into blocks, and screened. Neither may hide an element."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from harness.auditing import blocks, op_verdicts, references
from harness.auditing.reading import copied
from harness.auditing.recorded import Rerun
from harness.auditing.schemas import schema_of
from tests.auditing.planting import failing, overridden, passing

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    for name in ("_LONG_OUTPUT", "_HAS_CORNER", "_CORNER"):
        monkeypatch.setattr(blocks, name, getattr(blocks, name) >> 6)


@pytest.mark.parametrize("error", [0.0, 1e-4, torch.nan])
def test_the_last_element_of_a_large_call_counts(error):
    def kernel(x):
        result = x * x.sigmoid()
        if len(x) > 100:
            result[-1, -1] += error
        return result

    step = partial(nn.functional.silu, torch.randn(128, 128, generator=torch.Generator().manual_seed(0)))
    with overridden("silu", kernel):
        assert "[127, 127]" in failing(step).result.message if error else passing(step)


def test_a_large_call_of_the_wrong_dtype_fails():
    with overridden("silu", lambda x: x.double() * x.double().sigmoid()):
        assert "dtype" in failing(partial(nn.functional.silu, torch.randn(128, 128))).result.message


CALLS = {
    "mm": (aten.mm.default, (24, 700), (700, 20)),
    "addmm": (aten.addmm.default, (20,), (24, 8), (8, 20)),
    "addcmul": (aten.addcmul.default, (24, 20), (24, 20), (24, 20)),
    "clone": (aten.clone.default, (24, 20)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_screening_clears_a_sound_block_and_nothing_that_the_engine_fails(name, uneven, dtype):
    torch.manual_seed(0)
    op, *shapes = CALLS[name]
    tensors = [(torch.randn(each) * (uneven * 3 * torch.randn(each)).exp()).to(dtype) for each in shapes]
    schema, output = schema_of(op), op(*tensors)
    given = schema.given(list(map(copied, tensors)), {})
    call = partial(blocks.OpCall, schema, given, [0], backend=Rerun("cpu"))
    assert uneven or references.screened(call([copied(output)])) is not None
    for at in (output.abs().argmin(), output.abs().argmax()):
        worst = None
        for error in np.geomspace(1e-9, 1e9, 120):
            spoilt = output.clone()
            spoilt.view(-1)[at] += error
            if references.screened(block := call([copied(spoilt)])) is not None:
                worst = block
        if worst:
            assert op_verdicts._of_block(worst).outcome.status == "passed"
