"""On stock PyTorch, the cases reach every core ATen op that computes values."""

import warnings
from contextlib import suppress

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.backends.torch_arrays import to_tensor
from harness.backends.torch_ops import stock_ops
from tests.catalogue.inventory import CASES, OPS, valid_cases

# They only allocate memory or read metadata, as do those whose names start with "sym_".
NO_VALUES = {"empty", "empty_strided", "resize_"}


def core_ops():
    names = (
        name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if "aten::" in name
    )
    for name, _, overload in (each.partition(".") for each in names):
        if torch.Tag.core in getattr(getattr(torch.ops.aten, name), overload or "default").tags:
            yield name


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
