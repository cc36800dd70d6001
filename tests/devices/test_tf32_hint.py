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


def test_no_such_hint_without_a_product_or_for_a_larger_error():
    assert "tf32" not in hint(lambda a, b: as_tf32(a) * as_tf32(b), torch.mul)
    assert "tf32" not in hint(lambda a, b: a[:, 1:] @ b[1:], torch.matmul)
