import pytest
import torch

import harness
from tests.verdicts import raises_failure


def as_tf32(x):
    return x + ((x.detach().view(torch.int32) & -8192).view(torch.float32) - x.detach())


def hint(fn, reference):
    torch.manual_seed(0)
    with raises_failure() as caught:
        harness.check(fn, torch.randn(16, 16), torch.randn(16, 16), reference=reference, checks=["output"])
    return caught.value.result.hint or ""


@pytest.mark.parametrize("reference", [torch.matmul, "matmul"])
def test_a_product_in_tf32_is_told_how_to_declare_it(reference):
    assert 'precision="tf32"' in hint(lambda a, b: as_tf32(a) @ as_tf32(b), reference)


def test_a_product_that_rounds_to_nearest_is_told_too_and_triton_is_not_named_on_the_cpu():
    def nearest(x):
        return ((x.detach().view(torch.int32) + 4096) & -8192).view(torch.float32)

    text = hint(lambda a, b: (3 * a) @ nearest(b), lambda a, b: 3 * a @ b)
    assert "ignores the last bits of b" in text and "Triton" not in text


def test_no_such_hint_for_another_fault_of_that_size_or_for_a_larger_error():
    def normalised(a, b, eps=0.0):
        return a @ (b / (b.norm(dim=0) + eps))

    assert "tf32" not in hint(lambda a, b: normalised(a, b, 1e-3), normalised)
    assert "tf32" not in hint(lambda a, b: a[:, 1:] @ b[1:], torch.matmul)
