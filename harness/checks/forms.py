"""`forms`: overridden in-place and `out=` kernels, each in the place of its ordinary op."""

from functools import partial

from harness.backends.aten import AtenBackend
from harness.backends.aten_forms import FORMS
from harness.judge.comparison import Comparison
from harness.judge.observing import observe
from harness.judge.task import Task
from harness.model.finding import Sample
from harness.model.result import Outcome
from harness.variants.controls import compare
from harness.variants.variant import Trial, Trials, Variant, by_name

_NONE = "it reaches no in-place or out= kernel that is overridden"


def inapplicable(task: Task) -> Outcome | None:
    return None if isinstance(task.backend, AtenBackend) and task.backend.forms else Outcome("skipped", _NONE)


def _trials(name: str, example: Comparison) -> Trials:
    task, backend = example.task, example.task.backend
    if not (isinstance(backend, AtenBackend) and name in backend.forms):
        return
    samples = [Sample("forms", example.call.with_wrt(()))]
    if example.seen.gradients is not None:
        samples.insert(0, Sample("forms", example.call, example.seen.cotangents))
    tried: set[str] = set()
    for sample in samples:
        with backend.in_form(name) as form:
            observe(task, sample)
        if fresh := form.used - tried:
            tried |= fresh
            into = ", into a strided tensor" if FORMS[name].strided else ""
            yield Trial(sample.call, f"through {', '.join(sorted(fresh))}{into}", sample.cotangents)


def _in_form(task: Task, sample: Sample) -> Outcome:
    if not (isinstance(task.backend, AtenBackend) and sample.variant in task.backend.forms):
        return Outcome("skipped", _NONE)
    with task.backend.in_form(sample.variant):
        return compare(task, sample)


def _variant(name: str) -> Variant:
    kind, target = (
        "in-place" if name.startswith("in-place") else "`out=`",
        "strided" if FORMS[name].strided else "dense",
    )
    doc = f"The overridden {kind} kernel writes into a {target} tensor."
    return Variant(name, partial(_trials, name), start=None, judge=_in_form, doc=doc)


VARIANTS = by_name(*map(_variant, FORMS))
