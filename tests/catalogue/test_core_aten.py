"""Every core ATen op that computes values has a reference of ours, and a case that reaches it."""

import warnings
from contextlib import suppress

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.auditing import bindings, draws, formulas, references
from harness.auditing.schemas import schema_of
from harness.backends.torch_arrays import to_tensor
from harness.backends.torch_ops import stock_ops
from tests.catalogue.inventory import CASES, OPS, valid_cases

# They only allocate memory or read metadata, as do those whose names start with "sym_".
NO_VALUES = {"empty", "empty_strided", "resize_"}
# An audit has nothing to judge in a view, whose kernel only relabels memory. These ops check what each means.
VIEWS = {
    "alias": "reshape", "as_strided": "as_strided", "diagonal": "diagonal", "expand": "broadcast_to",
    "permute": "permute", "select": "select", "slice": "slice_copy", "split_with_sizes": "split",
    "squeeze": "squeeze", "unsqueeze": "unsqueeze", "view": "reshape",
}  # fmt: skip


def core_overloads():
    names = (
        name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if "aten::" in name
    )
    for name, _, overload in (each.partition(".") for each in names):
        if torch.Tag.core in (op := getattr(getattr(torch.ops.aten, name), overload or "default")).tags:
            yield op


def core_ops():
    return {op.overloadpacket.__name__ for op in core_overloads()}


def _has_our_reference(op):
    schema = schema_of(op)
    if op.is_view:
        return OPS[VIEWS[schema.base]].differentiable
    if schema.idle or schema.base in formulas.FORMULAS or schema.base in draws.RULES:
        return True
    if op is torch.ops.aten.var.dim:
        # It has no kernel: it turns `unbiased` into a `correction`.
        return _has_our_reference(torch.ops.aten.var.correction)
    # Any value but its default makes an argument one that the catalogue's op must take.
    given = {name: torch.ones(1, 1, 1) if name == "weight" else 2 for name in schema.names}
    return schema.base not in references._PARTLY_BOUND and bindings.bound(schema, schema.arguments(given))


def test_every_core_op_has_a_reference_of_ours():
    overloads = list(core_overloads())
    assert len(overloads) > 150 and not [str(op) for op in overloads if not _has_our_reference(op)]


def test_an_op_that_only_pytorch_defines_has_none():
    assert not _has_our_reference(torch.ops.aten.igamma.default)


class Reached(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def _run(fn, call, reached, with_gradients):
    tensors = [to_tensor(array) for array in call.arrays]
    inputs = [tensors[at].requires_grad_() for at in call.wrt if with_gradients]
    # A few cases raise: those are known issues.
    with reached, suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        outputs = [each for each in call.apply(fn, tensors) if getattr(each, "requires_grad", False)]
        if outputs:
            torch.autograd.grad(outputs, inputs, outputs, allow_unused=True)


@pytest.mark.slow
def test_every_core_op_is_reached():
    reached, bindings = Reached(), stock_ops()
    assert set(bindings) == set(OPS)
    for name, fn in bindings.items():
        dtype = "float32" if "float32" in OPS[name].dtypes else OPS[name].dtypes[0]
        calls = [
            CASES[name].build(case, dtype) for case in valid_cases(name) if dtype in CASES[name].dtypes(case)
        ]
        # Without autograd, a mode also sees the ops that PyTorch composes of others.
        with torch.inference_mode():
            _run(fn, calls[0], reached, with_gradients=False)
        for call in calls:
            _run(fn, call, reached, with_gradients=True)
    wanted = {name for name in core_ops() if name not in NO_VALUES and not name.startswith("sym_")}
    assert len(wanted) > 150 and not wanted - reached.names
