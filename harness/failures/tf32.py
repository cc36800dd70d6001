"""Telling when a float32 failure is no more than TF32."""

from dataclasses import replace

from harness import engine
from harness.failures.patterns import Clue
from harness.failures.reruns import Reruns
from harness.model.dtypes import widen
from harness.model.finding import Finding
from harness.oracles.op_log import OpLog

_PRODUCTS = ("mm", "convolution")


def tf32_clue(reruns: Reruns, finding: Finding) -> Clue | None:
    task, sample = reruns.task, finding.sample
    if task.dtype != "float32" or task.settings.precision or not finding.mismatches or reruns.spent:
        return None
    with OpLog() as log:
        task.oracle.evaluate(sample.call, [widen(array) for array in sample.call.arrays])
        in_sight = bool(log.entries) and task.oracle.independent
        with reruns.forward(sample.call):
            pass
    multiplies = log.attends or any(name.endswith(_PRODUCTS) for name in log.names)
    # A raw kernel's products cannot be seen, and nor can a NumPy reference's.
    if not multiplies and (in_sight or sample.call.device.startswith("cpu")):
        return None
    declared = replace(task, settings=replace(task.settings, precision="tf32"))
    if engine.recheck(declared, sample).status != "passed":
        return None
    return Clue(
        "tf32",
        "the errors are no larger than TF32's, which Triton's tl.dot uses by default: "
        'give it input_precision="ieee", or declare precision="tf32"',
    )
