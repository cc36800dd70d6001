"""`forms`: overridden in-place and `out=` kernels, each in the place of its ordinary op."""

from dataclasses import replace
from functools import partial

from harness.backends.aten import AtenBackend
from harness.backends.aten_forms import FORMS
from harness.judge.comparison import Comparison
from harness.judge.task import Task
from harness.model.finding import Sample
from harness.model.result import Outcome
from harness.variants import judging

VARIANTS = tuple(FORMS)
_NONE = "it reaches no in-place or out= kernel that is overridden"


def run(example: Comparison) -> Outcome:
    task, backend, tally = example.task, example.task.backend, judging.Tally(example.task)
    if not (isinstance(backend, AtenBackend) and backend.forms):
        return Outcome("skipped", _NONE)
    samples = [Sample("forms", example.call.with_wrt(()))]
    if example.seen.gradients is not None:
        samples.insert(0, Sample("forms", example.call, example.seen.cotangents))
    asked = False
    for variant in backend.forms:
        tried: set[str] = set()
        for sample in samples:
            with backend.in_form(variant) as form:
                judging.observe(task, sample)
            if fresh := form.used - tried:
                tried, asked = tried | fresh, True
                into = ", into a strided tensor" * FORMS[variant].strided
                detail = f"through {', '.join(sorted(fresh))}{into}"
                tally.ask(replace(sample, variant=variant, detail=detail), partial(recheck, task))
    return tally.outcome() if asked else Outcome("skipped", _NONE)


def recheck(task: Task, sample: Sample) -> Outcome:
    if not (isinstance(task.backend, AtenBackend) and sample.variant in task.backend.forms):
        return Outcome("skipped", _NONE)
    with task.backend.in_form(sample.variant):
        return judging.ask(task, sample)
