"""Telling when a float32 failure is no more than TF32."""

from dataclasses import replace
from typing import Any

from harness import engine, torch_private
from harness.failures.patterns import Clue
from harness.failures.reruns import Reruns
from harness.model.dtypes import widen
from harness.model.finding import Finding

_PRODUCTS = ("mm", "convolution")


class _Ops(torch_private.Mode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(func.__name__.partition(".")[0])
        return func(*args, **(kwargs or {}))

    @property
    def multiply_matrices(self) -> bool:
        return any(name.endswith(_PRODUCTS) or "attention" in name for name in self.names)


def tf32_clue(reruns: Reruns, finding: Finding) -> Clue | None:
    task, sample = reruns.task, finding.sample
    if task.dtype != "float32" or task.settings.precision or not finding.mismatches or reruns.spent:
        return None
    with _Ops() as ops:
        task.oracle.evaluate(sample.call, [widen(array) for array in sample.call.arrays])
        in_sight = bool(ops.names) and task.oracle.independent
        with reruns.forward(sample.call):
            pass
    # A raw kernel's products cannot be seen, and nor can a NumPy reference's.
    if not ops.multiply_matrices and (in_sight or sample.call.device.startswith("cpu")):
        return None
    declared = replace(task, settings=replace(task.settings, precision="tf32"))
    if engine.recheck(declared, sample).status != "passed":
        return None
    return Clue(
        "tf32",
        "the errors are no larger than TF32's, which Triton's tl.dot uses by default: "
        'give it input_precision="ieee", or declare precision="tf32"',
    )
