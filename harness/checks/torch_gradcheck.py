"""`torch-gradcheck`: PyTorch's own checker as a second opinion, where its fixed tolerances are fair."""

from typing import Any

import numpy as np
import torch
from torch.autograd.gradcheck import GradcheckError

from harness.backends.torch import TorchBackend
from harness.checks import gradcheck, variants, verdicts
from harness.checks.trial import Trial
from harness.model.dtypes import dtype_of
from harness.model.errors import one_line
from harness.model.result import Outcome
from harness.numerics.bounds import FLOAT64_ROUNDOFF

_MOST_ELEMENTS = 256
# Its step is 1e-6 and its absolute tolerance 1e-5, whatever the values.
_SMALLEST, _LARGEST = 1e-3, 1e3


def run(example: Trial) -> Outcome:
    # Whoever names this check wants it run, even if only on a part of the example.
    trial = variants.smaller(example, _MOST_ELEMENTS) if example.task.settings.named else example
    backend, call = trial.task.backend, trial.call
    if not isinstance(backend, TorchBackend):
        return Outcome("unsupported", "the backend is not PyTorch")
    if why := _unfair(trial):
        return Outcome("skipped", why)
    tensors = backend.tensors(call.with_arrays([array.copy() for array in call.arrays]))
    used = [each is not None for each in trial.seen.cotangents or ()]

    def function(*varied: torch.Tensor) -> tuple[Any, ...]:
        given = dict(enumerate(tensors)) | dict(zip(call.wrt, varied))
        outputs = backend.apply(trial.task.fn, call, list(given.values()))
        return tuple(output for output, wanted in zip(outputs, used) if wanted)

    try:
        inputs = tuple(tensors[index] for index in call.wrt)
        torch.autograd.gradcheck(
            function, inputs, fast_mode=True, check_undefined_grad=False, nondet_tol=1e-9
        )
    except GradcheckError as error:
        if _beyond_its_step(trial) and trial.once(gradcheck.confirm).outcome.status != "failed":
            return Outcome("skipped", "the values are too large or too small for its fixed step")
        return verdicts.failure(
            trial.asked_as("torch-gradcheck"), "torch.autograd.gradcheck fails", lines=[one_line(error)]
        )
    except Exception as error:
        return Outcome("unsupported", one_line(error))
    return Outcome("passed")


def _unfair(trial: Trial) -> str | None:
    inputs = [trial.call.arrays[index] for index in trial.call.wrt]
    if any(dtype_of(each).roundoff > FLOAT64_ROUNDOFF for each in inputs):
        return "it needs float64"
    if trial.broken or not trial.differentiable or trial.backward_problem():
        return "there is no gradient to confirm"
    if not all(0 < each.size <= _MOST_ELEMENTS for each in (*inputs, *trial.seen.outputs)):
        return f"it is for tensors of 1 to {_MOST_ELEMENTS} elements"
    if trial.expectation.precision.declared or trial.task.settings.slack > 1:
        return "the kernel is knowingly approximate"
    confirmation = trial.once(gradcheck.confirm)
    if confirmation.outcome.status == "failed":
        return None
    if confirmation.outcome.status == "skipped":
        return confirmation.outcome.message
    return None if confirmation.smooth else "the case is not smooth"


def _beyond_its_step(trial: Trial) -> bool:
    sizes = np.abs(np.concatenate([trial.arrays[index].ravel() for index in trial.call.wrt]))
    largest = max(np.abs(each).max() for each in (sizes, *trial.expectation.values))
    return not (largest <= _LARGEST and ((sizes == 0) | (sizes >= _SMALLEST)).all())
