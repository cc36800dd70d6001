"""`torch-gradcheck`: PyTorch's own checker as a second opinion, where its fixed tolerances are fair."""

from typing import Any

import numpy as np
import torch
from torch.autograd.gradcheck import GradcheckError, gradcheck

from harness.backends.torch import TorchBackend
from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.finite_differences.confirmation import confirm
from harness.model.dtypes import FLOAT64_ROUNDOFF, dtype_of
from harness.model.errors import one_line
from harness.model.result import Outcome
from harness.variants.judging import reduced

_MOST_ELEMENTS = 256
# Its step is 1e-6 and its absolute tolerance 1e-5, whatever the values.
_SMALLEST, _LARGEST = 1e-3, 1e3


def run(example: Comparison) -> Outcome:
    # Whoever names this check wants it run, even if only on a part of the example.
    comparison = reduced(example, _MOST_ELEMENTS) if example.task.settings.named else example
    backend, call = comparison.task.backend, comparison.call
    if not isinstance(backend, TorchBackend):
        return Outcome("unsupported", "the backend is not PyTorch")
    if why := _unfair(comparison):
        return Outcome("skipped", why)
    tensors = backend.tensors(call.with_arrays([array.copy() for array in call.arrays]))
    used = [cotangent is not None for cotangent in comparison.seen.cotangents or ()]

    def function(*varied: torch.Tensor) -> tuple[Any, ...]:
        given = dict(enumerate(tensors)) | dict(zip(call.wrt, varied))
        outputs = backend.apply(comparison.task.fn, call, list(given.values()))
        return tuple(output for output, wanted in zip(outputs, used) if wanted)

    try:
        inputs = tuple(tensors[index] for index in call.wrt)
        gradcheck(function, inputs, fast_mode=True, check_undefined_grad=False, nondet_tol=1e-9)
    except GradcheckError as error:
        if _beyond_its_step(comparison) and comparison.once(confirm).outcome.status != "failed":
            return Outcome("skipped", "the values are too large or too small for its fixed step")
        sample = comparison.asked_as("torch-gradcheck")
        return verdicts.failure(sample, "torch.autograd.gradcheck fails", one_line(error))
    except Exception as error:
        return Outcome("unsupported", one_line(error))
    return Outcome("passed")


def _unfair(comparison: Comparison) -> str | None:
    inputs = [comparison.call.arrays[index] for index in comparison.call.wrt]
    if any(dtype_of(tensor).roundoff > FLOAT64_ROUNDOFF for tensor in inputs):
        return "it needs float64"
    if comparison.broken or not comparison.differentiable or comparison.backward_problem():
        return "there is no gradient to confirm"
    if not all(0 < tensor.size <= _MOST_ELEMENTS for tensor in (*inputs, *comparison.seen.outputs)):
        return f"it is for tensors of 1 to {_MOST_ELEMENTS} elements"
    if comparison.expectation.precision.declared or comparison.task.settings.slack > 1:
        return "the kernel is knowingly approximate"
    confirmation = comparison.once(confirm)
    if confirmation.outcome.status == "failed":
        return None
    if confirmation.outcome.status == "skipped":
        return confirmation.outcome.message
    return None if confirmation.smooth else "the case is not smooth"


def _beyond_its_step(comparison: Comparison) -> bool:
    sizes = np.abs(np.concatenate([comparison.arrays[index].ravel() for index in comparison.call.wrt]))
    largest = max(np.abs(tensor).max() for tensor in (sizes, *comparison.expectation.values))
    return not (largest <= _LARGEST and ((sizes == 0) | (sizes >= _SMALLEST)).all())
