"""The failures that another one hides. A known issue must not excuse them unseen."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from harness import engine
from harness.backends.protocol import Arrays, Backend, Run
from harness.backends.symptoms import SECOND_OPINIONS, failed_checks
from harness.model.call import Call
from harness.model.dtypes import Array, DType, dtype_of, widen
from harness.model.result import Outcome, Result


def hidden_failures(task: engine.Task, result: Result) -> Iterator[tuple[str, Outcome]]:
    if not task.invalid:
        yield from _behind_wrong_forms(task, result)
        yield from _behind_variants(task, result)
        yield from _behind_second_opinions(task, result)


def _behind_second_opinions(task: engine.Task, result: Result) -> Iterator[tuple[str, Outcome]]:
    """A check such as gradcheck, run alone, may say that the gradient is wrong but not where."""
    findings = [outcome.finding for check, outcome in failed_checks(result) if check in SECOND_OPINIONS]
    if (
        findings
        and "gradient" not in result.checks
        and not any(found and found.mismatches for found in findings)
    ):
        settings = replace(task.settings, checks=("output", "gradient"))
        yield from failed_checks(engine.run(replace(task, settings=settings)))


def _behind_variants(task: engine.Task, result: Result) -> Iterator[tuple[str, Outcome]]:
    """A check stops at the first variant that fails."""
    for check, outcome in failed_checks(result):
        settings = replace(task.settings, checks=(check,))
        while (
            variant := outcome.finding and outcome.finding.sample.variant
        ) and variant not in settings.skip:
            settings = replace(settings, skip=settings.skip | {variant})
            outcome = engine.run(replace(task, settings=settings)).checks[check]
            if outcome.status == "failed":
                yield check, outcome


def _behind_wrong_forms(task: engine.Task, result: Result) -> Iterator[tuple[str, Outcome]]:
    """The values of a tensor are not compared while its dtype or shape is wrong."""
    checks = tuple(check for check in ("output", "gradient") if check in task.settings.checks)
    findings = [outcome.finding for check, outcome in failed_checks(result) if check in checks]
    if headlines := {found.headline for found in findings if found and not found.mismatches}:
        backend: Any = _Conforming(task)
        again = engine.run(replace(task, backend=backend, settings=replace(task.settings, checks=checks)))
        for check, outcome in failed_checks(again):
            if outcome.finding and (outcome.finding.mismatches or outcome.finding.headline not in headlines):
                yield check, outcome


class _Conforming:
    """The task's backend, with each result given its right dtype and, if it has as many elements, shape."""

    def __init__(self, task: engine.Task) -> None:
        self._backend: Backend = task.backend
        self._oracle = task.oracle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def forward(self, fn: Any, call: Call) -> Run:
        expected = self._oracle.evaluate(call, [widen(array) for array in call.arrays]).outputs
        dtypes = self._oracle.output_dtypes(call, expected)
        run = Run(*self._backend.forward(fn, call))
        if len(run.outputs) != len(expected):
            return run
        given, inputs = list(map(np.asarray, run.outputs)), [call.arrays[index] for index in call.wrt]

        def pullback(cotangents: Arrays) -> Arrays:
            assert run.pullback is not None
            gradients = run.pullback([_like(*pair) for pair in zip(cotangents, given)])
            return [*(_like(*pair) for pair in zip(gradients, inputs)), *gradients[len(inputs) :]]

        outputs: Any = [_like(*triple) for triple in zip(given, expected, dtypes)]
        return Run(outputs, run.pullback and pullback)


def _like(array: Array | None, model: Array, dtype: DType | None = None) -> Array | None:
    if array is None or np.size(array) != model.size:
        return array
    return np.reshape(array, model.shape).astype((dtype or dtype_of(model)).numpy)
