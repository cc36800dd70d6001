"""When a release of torch moves a private API, the id of the failing test says which."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import harness
from harness import torch_private

LARGE = ["size-63", "size-64", "size-65", "size-257", "long", "very-long"]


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


def test_a_mode_still_gets_no_guard_that_imports_the_compiler(monkeypatch):
    monkeypatch.setattr(torch, "_disable_dynamo", lambda *_, **__: pytest.fail("the mode got a guard"))

    class Watching(torch_private.Mode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with Watching():
        assert torch.ones(1).item() == 1


def test_a_mode_still_has_the_switches_that_we_set():
    assert {"supports_higher_order_operators", "ignore_compile_internals"} <= {*dir(TorchDispatchMode)}


@pytest.mark.parametrize("attends", [True, False])
def test_an_old_torch_is_given_no_empty_attention(monkeypatch, attends):
    monkeypatch.setattr("harness.adapters.torch.plan.EMPTY_ATTENTION_CRASHES", True)
    sizes = []

    def plain(x):
        return (x @ x.mT).softmax(-1) @ x

    def kernel(x):
        sizes.append(x.numel())
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, scale=1) if attends else plain(x)

    result = harness.check(kernel, torch.randn(2, 2, 2, 2), reference=plain, checks=["shapes"], skip=LARGE)
    assert (0 not in sizes, "size-0 was not tried" in " ".join(result.notes)) == (attends, attends)


def test_a_missing_api_is_named(monkeypatch):
    monkeypatch.setitem(torch_private.PATHS, "gone", "torch._C:_gone")
    with pytest.raises(ImportError, match=r"lacks torch\._C:_gone"):
        _ = torch_private.gone


def private_uses(source):
    """Names under `torch` that begin with one underscore, and the private attributes of ops and tensors."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{each.name}" for each in node.names]
        elif isinstance(node, ast.Import):
            names += [each.name for each in node.names]
        elif isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
    return [
        name for name in names if re.match(r"torch(\.\w+)*\._[^_]|(?!self\.).*\._(schema|version)$", name)
    ]


def test_no_other_module_uses_a_private_api():
    assert private_uses(
        "from torch.utils._pytree import tree_map\nop._schema, torch._C, torch.__version__"
    ) == [
        "torch.utils._pytree.tree_map",
        "op._schema",
        "torch._C",
    ]
    own = Path(torch_private.__file__)
    # The ops of the backend `torch` are what is tested, and some have only a private name.
    files = [each for each in own.parent.rglob("*.py") if each != own and "torch_ops" not in each.parts]
    suspects = [
        file for file in files if re.search(r"torch[\w.]*\._|import _|\._(schema|version)", file.read_text())
    ]
    assert not [(file.name, use) for file in suspects for use in private_uses(file.read_text())]
