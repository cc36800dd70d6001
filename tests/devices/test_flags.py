"""A check runs without TF32 and its kin, and leaves the caller's flags as they were."""

import itertools

import pytest
import torch

import harness
from harness.backends.torch import TorchBackend
from harness.backends.torch_flags import full_precision, tf32_allowed
from harness.torch_private import allow_flag_changes
from tests.verdicts import raises_failure

backends = torch.backends
matmul, cudnn = backends.cuda.matmul, backends.cudnn
OWNERS = (backends, matmul, cudnn, cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)


def flags():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "unreadable"

    old = (torch.get_float32_matmul_precision, lambda: cudnn.allow_tf32, lambda: matmul.allow_tf32)
    half = matmul.allow_fp16_accumulation, matmul.allow_bf16_reduced_precision_reduction
    return [*map(read, old), *half, *(owner.fp32_precision for owner in OWNERS)]


SETTINGS = {
    "defaults": lambda: None,
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "old matmul": lambda: setattr(matmul, "allow_tf32", True),
    "new matmul": lambda: setattr(matmul, "fp32_precision", "tf32"),
    "new conv": lambda: setattr(cudnn.conv, "fp32_precision", "ieee"),
    "new everywhere": lambda: setattr(backends, "fp32_precision", "tf32"),
    "onednn": lambda: setattr(backends.mkldnn.conv, "fp32_precision", "bf16"),
    "half sums": lambda: setattr(matmul, "allow_fp16_accumulation", True),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_shortcuts_are_off_inside_and_as_they_were_afterwards(setting):
    start = flags()
    with full_precision(), allow_flag_changes():
        for owner in OWNERS:
            owner.fp32_precision = "none"
        cudnn.allow_tf32 = True
        SETTINGS[setting]()
        before = flags()
        with full_precision():
            with cudnn.flags(enabled=True):
                pass
            assert flags() == ["highest", False, False, False, False, *["ieee"] * len(OWNERS)]
        assert flags() == before
    assert flags() == start


def test_tf32_can_be_allowed_for_a_while():
    with full_precision():
        with tf32_allowed():
            assert matmul.allow_tf32 and cudnn.allow_tf32
        assert not (matmul.allow_tf32 or cudnn.allow_tf32)


def test_fresh_memory_is_poisoned_even_if_the_caller_turned_that_off(monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    with TorchBackend().poisoned_memory():
        assert torch.empty(8).isnan().all()
    assert not torch.utils.deterministic.fill_uninitialized_memory


def jittering(fn):
    """Off by an ulp on every other call, as a sum with atomics may be."""
    calls = itertools.count()
    return lambda *args, **kwargs: fn(*args, **kwargs) * (1 + next(calls) % 2 * 2.0**-52)


def test_a_flag_is_turned_even_if_the_reference_jitters():
    def plain(x, negate):
        return -x.tanh() if negate else x.tanh()

    x, options = torch.randn(4, 6), {"reference": jittering(plain), "checks": ["values"]}
    assert harness.check(lambda x, negate: plain(x, negate), x, False, **options).status == "passed"
    with raises_failure(match='variant "flags"'):
        harness.check(lambda x, negate: x.tanh(), x, False, **options)


def test_unwritten_memory_is_found_even_if_the_reference_jitters_and_filling_is_off(monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)

    def reads_fresh_memory(x):
        # Whatever else the allocator hands out is harmless, so that only the poison shows.
        poisoned = torch.utils.deterministic.fill_uninitialized_memory and torch.empty(64).isnan().all()
        return x.tanh() + (torch.nan if poisoned else 0.0)

    with raises_failure(match="poisoned-memory"):
        harness.check(
            reads_fresh_memory, torch.randn(4, 6), reference=jittering(torch.tanh), checks=["state"]
        )
