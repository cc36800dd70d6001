"""A large call is cut into blocks, and screened. Neither may hide an element."""

from bisect import bisect
from dataclasses import replace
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
    "bmm": (aten.bmm.default, (2, 12, 128), (2, 128, 20)),
    "lerp": (aten.lerp.Tensor, (24, 20), (24, 20), (24, 20)),
    "tanh_backward": (aten.tanh_backward.default, (24, 20), (24, 20)),
    "clone": (aten.clone.default, (24, 20)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_screening_clears_a_sound_block_and_nothing_that_the_engine_fails(name, uneven, dtype):
    torch.manual_seed(0)
    op, *shapes = CALLS[name]
    tensors = [(torch.randn(each) * (uneven * 3 * torch.randn(each)).exp()).to(dtype) for each in shapes]
    sound, output, errors = _call(op, *tensors), op(*tensors), np.geomspace(1e-12, 1e9, 500)
    assert uneven or references.screened(sound) is not None

    def spoilt(at, error):
        result = output.clone()
        result.view(-1)[at] += error
        return replace(sound, outputs=[copied(result)])

    for at in (output.abs().argmin(), output.abs().argmax()):
        if cleared := bisect(
            errors, False, key=lambda error, at=at: references.screened(spoilt(at, error)) is None
        ):
            assert op_verdicts._of_block(spoilt(at, errors[cleared - 1])).passed


def _call(op, *args):
    schema = schema_of(op)
    given = schema.given([copied(x) if torch.is_tensor(x) else x for x in args], {})
    return blocks.OpCall(schema, given, [0], [copied(op(*args))], Rerun("cpu"))


def test_screening_clears_sums_that_cancel_and_sums_that_do_not():
    torch.manual_seed(0)
    x, y = (3 * torch.randn(64, 64)).exp(), torch.rand(64, 512)
    assert references.screened(_call(aten.lerp.Scalar, x, -9 * x + torch.randn(64, 64), 0.1)) is not None
    assert references.screened(_call(aten.mm.default, y, y.T)) is not None


def test_screening_holds_a_decomposition_that_only_moves_elements_to_the_last_bit():
    call = _call(aten.threshold_backward.default, torch.ones(8, 8), torch.ones(8, 8), 0.0)
    assert references.screened(call) == 0
    call.outputs[0][-1, -1] += 2.0**-23
    assert references.screened(call) is None and op_verdicts._of_block(call).failed
