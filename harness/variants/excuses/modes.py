"""Excuses for other ways of calling a function."""

import numpy as np

from harness.judge.task import Task
from harness.model import allowances
from harness.model.finding import Finding
from harness.variants import torch_contexts
from harness.variants.excuses.rule import excuse, when


@excuse(allowances.AUTOCAST_CHOICE)
def AUTOCAST_CHOICE(task: Task, finding: Finding) -> str | None:
    few = all(np.mean(mismatch.wrong) < 0.5 for mismatch in finding.mismatches)
    return when(few, "only a minority of elements differ")


@excuse(allowances.MODE_UNKNOWN)
def NO_EVAL_MODE(task: Task, finding: Finding) -> str | None:
    """In eval mode a module may return fewer outputs, and a plain function cannot say which."""
    has_mode = torch_contexts.modules_of(getattr(task.oracle, "fn", None))
    return when(not (has_mode or finding.mismatches), "the reference has no eval mode")


@excuse(allowances.MODE_UNKNOWN)
def DETACHED_UPDATE(task: Task, finding: Finding) -> str | None:
    """A spectral norm takes the vectors that it has just updated for constants, and means to."""
    why = "with no reference for training mode, nothing says which gradient an updated buffer passes on"
    return when(finding.kind == "gradient", why)


@excuse(allowances.MODE_UNKNOWN)
def NO_SUCH_GRADIENT(task: Task, finding: Finding) -> str | None:
    gives_one = any(mismatch.expected.any() for mismatch in finding.mismatches)
    return when(not gives_one, "the reference gives no gradient for that")
