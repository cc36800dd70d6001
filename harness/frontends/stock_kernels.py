"""Not blaming a function for what PyTorch's own backward kernels do at sizes that the harness made up.

Several of them sum in half precision. That is a fault, and it fails if the user's own example shows it.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from harness import engine
from harness.backends.protocol import Arrays, Run
from harness.frontends.tasks import UsersFunction
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import dtype_of
from harness.model.result import Result
from harness.oracles.torch_modes import Mode

_HALVES = (torch.float16, torch.bfloat16)


class _InFloat32(Mode):
    def __init__(self) -> None:
        super().__init__()
        self.kernels: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, str(func.__name__).partition(".")[0]
        dtypes = [each.dtype for each in tree_leaves(args) if torch.is_tensor(each)]
        stock = getattr(func, "namespace", "") == "aten" and name.endswith("_backward")
        if not (stock and dtypes and dtypes[0] in _HALVES) or func._schema.is_mutable or "softmax" in name:
            return func(*args, **kwargs)
        self.kernels.add(name)
        result = func(
            *tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype in _HALVES else x, args), **kwargs
        )
        return tree_map_only(torch.Tensor, lambda x: x.to(dtypes[0]) if x.is_floating_point() else x, result)


class _WithSoundKernels(UsersFunction):
    def __init__(self) -> None:
        self.mode = _InFloat32()

    def forward(self, fn: Any, call: Call) -> Run:
        run = super().forward(fn, call)

        def pullback(cotangents: Arrays) -> Arrays:
            assert run.pullback is not None
            with self.mode:
                return run.pullback(cotangents)

        return run._replace(pullback=pullback)


def excusing_stock_kernels(task: Task, result: Result) -> Result:
    """The failed `result`, or a new one if only PyTorch's kernels, at other sizes, were to blame."""
    finding = result.finding
    if (
        finding is None
        or finding.sample.check != "shapes"
        or not any(dtype_of(each).half for each in task.call.arrays)
    ):
        return result
    backend = _WithSoundKernels()
    repaired = replace(task, backend=backend)
    if engine.recheck(repaired, finding.sample).status != "passed" or not backend.mode.kernels:
        return result
    kernels = ", ".join(sorted(backend.mode.kernels))
    shapes = engine.run(replace(repaired, settings=replace(task.settings, checks=("shapes",)))).checks[
        "shapes"
    ]
    why = f"PyTorch's own {kernels} sums in half precision, and is inaccurate {finding.sample.detail}"
    shapes.not_checked["PyTorch's own backward kernels"] = why
    notes = [*result.notes, f"{why}; other sizes were checked with that kernel in float32"]
    return engine.concluded(replace(result, checks=result.checks | {"shapes": shapes}, notes=notes))
