"""When a release of torch moves a private API, the id of the failing test says which."""

import pytest
import torch

from harness import torch_private


def _imports_the_compiler(path):
    return "_dynamo" in path or "_inductor" in path


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, id=path, marks=[pytest.mark.slow] * _imports_the_compiler(path))
        for name, path in torch_private.PATHS.items()
    ],
)
def test_torch_still_has(name):
    assert getattr(torch_private, name) is not None


def test_an_op_still_has_a_schema():
    assert torch_private.schema_of(torch.ops.aten.add_.Tensor).is_mutable


def test_a_tensor_still_counts_its_writes():
    assert torch_private.version_of(torch.ones(1).relu_()) == 1


def test_a_missing_api_is_named(monkeypatch):
    monkeypatch.setitem(torch_private.PATHS, "gone", "torch._C:_gone")
    with pytest.raises(ImportError, match=r"lacks torch\._C:_gone"):
        _ = torch_private.gone
