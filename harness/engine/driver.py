"""One call on one backend, to one Result."""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import ModuleType

import numpy as np

from harness.backends.liveness import why_dead
from harness.backends.protocol import Backend
from harness.engine import zeros
from harness.engine.variant_loop import VariantLoop
from harness.judge import accounting
from harness.judge.comparison import Comparison
from harness.judge.crash_context import DeviceLost, watched
from harness.judge.task import Task
from harness.model.errors import Refusal, UsageError
from harness.model.failure import Failure
from harness.model.finding import Sample
from harness.model.result import Outcome, Result
from harness.model.settings import CHECKS
from harness.variants.arguments import unpinned
from harness.variants.variant import Variant

# The checks of the example itself. They set the verdict; the others can only fail it.
_OF_THE_EXAMPLE = ("output", "gradient")
_SECOND_OPINIONS = ("gradcheck", "torch-gradcheck")
_BEST_FIRST = ("passed", "inconclusive", "unsupported", "skipped")


@cache
def check_named(name: str) -> ModuleType:
    return importlib.import_module(f"harness.checks.{name.replace('-', '_')}")


def variants_of(check: str) -> dict[str, Variant]:
    return getattr(check_named(check), "VARIANTS", {})


def run(task: Task) -> Result:
    """Raises UsageError if the reference is at fault."""
    call, settings = task.call, task.settings
    result = task.result("unsupported")
    if task.dtype not in task.backend.dtypes:
        result.message = f"{task.backend.name} has no {task.dtype}"
        return result
    if settings.precision:
        result.notes.append(f"the kernel is declared to compute in {settings.precision}")
    if settings.slack != 1:
        result.notes.append(f"the bound is multiplied by a declared slack of {settings.slack:g}")
    with session(task.backend, call.device):
        try:
            if task.invalid:
                result.checks["errors"] = _recheck(task, Sample("errors", call))
            else:
                _run_checks(task, result.checks)
        except DeviceLost as lost:
            result.checks[lost.check] = lost.outcome
        except Refusal as refusal:
            raise UsageError(f"{task.id}: the reference fails on the example: {refusal}") from refusal.error
    return concluded(result)


def recheck(task: Task, sample: Sample) -> Outcome:
    """One check's question again, perhaps on other inputs. It is skipped if the reference refuses them."""
    if dead := why_dead(task.backend, sample.call.device):
        return Outcome("skipped", f"the device is unusable: {dead}")
    with session(task.backend, sample.call.device):
        try:
            if task.invalid:
                return _recheck(task, sample)
            return watched(task.backend, sample, _recheck, task, sample)
        except DeviceLost as lost:
            return lost.outcome
        except Refusal as refusal:
            return Outcome("skipped", f"the reference refuses these inputs: {refusal}")


def _recheck(task: Task, sample: Sample) -> Outcome:
    check = check_named(sample.check)
    if variant := variants_of(sample.check).get(sample.variant):
        return variant.verdict(task, replace(sample, policy=variant.policy))
    if hasattr(check, "recheck"):
        return check.recheck(task, sample)  # type: ignore[no-any-return]
    named = replace(task, settings=replace(task.settings, named=True))
    return _run_check(sample.check, Comparison(named, sample))


def _run_check(name: str, example: Comparison) -> Outcome:
    check, task = check_named(name), example.task
    if not (variants := variants_of(name)):
        return check.run(example)  # type: ignore[no-any-return]
    if hasattr(check, "inapplicable") and (outcome := check.inapplicable(task)):
        return outcome  # type: ignore[no-any-return]
    loop = VariantLoop(task, name)
    for variant in filter(loop.wants, variants.values()):
        loop.run(variant, variant.trials(example))
    return loop.outcome()


@contextmanager
def session(backend: Backend, device: str) -> Iterator[None]:
    # Made-up inputs draw warnings that say nothing about the caller's own.
    with backend.session(device), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


def _run_checks(task: Task, outcomes: dict[str, Outcome]) -> None:
    """Fills in `outcomes` as it goes, so that they outlive a lost device."""
    sample = Sample("output", task.call)
    example = watched(task.backend, sample, Comparison, task, sample)
    accounting.owe_tensors(example)
    names = [name for name in CHECKS if name != "errors" and name in task.settings.checks]
    if example.broken:
        outcomes |= dict.fromkeys(names[:1], example.broken)
        outcomes |= {name: Outcome("skipped", "the forward gave nothing to judge") for name in names[1:]}
        return

    def of_the_example(status: str) -> list[str]:
        return [name for name in _OF_THE_EXAMPLE if name in outcomes and outcomes[name].status == status]

    for name in names:
        if of_the_example("failed") and name not in (*_OF_THE_EXAMPLE, *_SECOND_OPINIONS):
            outcomes[name] = Outcome("skipped", "the output or gradient check already failed")
            continue
        if variants_of(name) and task.ledger.open:
            # While a tensor is owed, no variant can pass merely by repeating the reference's bits.
            example.once(zeros.settle)
        outcomes[name] = watched(task.backend, Sample(name, task.call), _run_check, name, example)
    if task.treatment.stands_alone and _is_empty(example):
        for name in of_the_example("passed"):
            outcomes[name] = Outcome("inconclusive", "the example has no elements to compare")
    elif all(outcome.status != "failed" for outcome in outcomes.values()):
        example.once(zeros.settle)


def _is_empty(example: Comparison) -> bool:
    inputs, outputs = unpinned(example.call).values(), example.seen.outputs
    if any(arrays and not any(array.size for array in arrays) for arrays in (inputs, outputs)):
        return True
    # A sum over an empty batch is 0, and a mean NaN, whatever the kernel would have done with a row.
    return not all(x.size for x in inputs) and not any((abs(y * 1.0) > 0).any() for y in outputs)


def concluded(result: Result) -> Result:
    """`result`, with the status and message that its checks add up to."""
    checks = result.checks
    if failed := result.failed_checks:
        first = checks[failed[0]]
        others = [name for name in failed if checks[name] is not first]
        remarks = [f"{name} fails too: {checks[name].headline}" for name in others]
        return result.fail(replace(first.failure or Failure(first.message), title=result.id, remarks=remarks))
    # The worse of the example's checks decides. With neither of those, the best of the others does.
    deciding = [checks[name] for name in _OF_THE_EXAMPLE if name in checks]
    if deciding := [outcome for outcome in deciding if outcome.status != "skipped"]:
        verdict = max(deciding, key=_rank)
    else:
        verdict = min(checks.values(), key=_rank, default=Outcome("skipped", "no check applies"))
    result.status, result.failure = verdict.status, None
    result.message = "" if verdict.status == "passed" else verdict.message
    return result


def _rank(outcome: Outcome) -> int:
    return _BEST_FIRST.index(outcome.status)
