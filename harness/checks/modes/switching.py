"""A module in the mode that the example does not show, at trained values."""

from dataclasses import replace

from harness.checks.modes.calling import no_grad
from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.observing import observe
from harness.model.errors import one_line
from harness.model.finding import Sample
from harness.model.result import Outcome
from harness.variants import excuses
from harness.variants.controls import compare
from harness.variants.histories import entering, inner_norms, living, with_frozen_norms
from harness.variants.judging import judge
from harness.variants.torch_contexts import calling, modules_of, reference_of, without_grad
from harness.variants.training import trained
from harness.variants.validity import alike, answer
from harness.variants.variant import EXTREME, rerun_variant


def _has_modules(base: Comparison) -> bool:
    return bool(modules_of(base.task.fn))


def _is_training(base: Comparison) -> bool:
    return any(module.training for module in modules_of(base.task.fn))


@rerun_variant(
    "eval", "in eval mode", _has_modules, policy=EXTREME, start=trained, excuses=[excuses.NO_EVAL_MODE]
)
def in_eval(base: Comparison, sample: Sample) -> Outcome:
    """Modules that the example has in training mode are put in eval mode."""
    task, call, reference = base.task, sample.call, reference_of(base.task)
    serving = replace(sample, detail=f"{sample.detail}, under no_grad")
    if not _is_training(base):
        return no_grad.rerun(base, serving)
    if not modules_of(reference) and (set(call.pinned) & set(call.mutates) or task.oracle.has_many_answers):
        return Outcome("skipped", "the module has state or is random, and the reference has no eval mode")
    with living(entering(False), task.fn, reference) as sessions:
        unchanged = observe(task, sample).repeats(base.seen)
        unchanged &= alike(answer(task.oracle, base.call), base.evaluation.outputs, 1e-12)
        if any(session.has_merged for session in sessions):
            # An adapter that is merged into its weight gets no gradient.
            sample = replace(serving, call=call.with_wrt(()), cotangents=None)
            return judge(Comparison(calling(task, without_grad), sample))
        if not unchanged:
            sample = replace(sample, cotangents=None)
            if (outcome := compare(task, sample)).status != "passed":
                return outcome
            base = Comparison(task, sample)
        return no_grad.rerun(base, replace(sample, detail=serving.detail))


def _trains_norms(base: Comparison) -> bool:
    own, theirs = (inner_norms(modules_of(fn)) for fn in (base.task.fn, reference_of(base.task)))
    return base.task.oracle.independent and len(own) == len(theirs) and any(norm.training for norm in own)


@rerun_variant("frozen-norms", "with its norms in eval mode", _trains_norms, policy=EXTREME, start=trained)
def frozen_norms(base: Comparison, sample: Sample) -> Outcome:
    """Submodules with running statistics are put in eval mode while the rest trains, as in fine-tuning."""
    with living(with_frozen_norms, base.task.fn, reference_of(base.task)):
        return compare(base.task, replace(sample, cotangents=None))


def _is_evaluating(base: Comparison) -> bool:
    return bool(base.task.in_training) and _has_modules(base) and not _is_training(base)


@rerun_variant("train", "in training mode", _is_evaluating, start=trained)
def in_training(base: Comparison, sample: Sample) -> Outcome:
    """Modules that the example has in eval mode are put in training mode.

    There a module may draw numbers and update buffers, so it is planned anew, as an example is.
    """
    task, call = base.task, sample.call
    if task.in_training is None:
        return Outcome("skipped", "the function has no training mode")
    with living(entering(True), task.fn, reference_of(task)) as sessions:
        seen = observe(task, sample)
        if seen.error is not None and seen.run is None:
            return Outcome("unsupported", one_line(seen.error))
        if not (has_written := sessions[0].has_written) and seen.repeats(base.seen):
            if alike(answer(task.oracle, call), base.evaluation.outputs, 1e-12):
                return Outcome("passed")
            return Outcome(
                "skipped", "the function ignores the mode, so it is taken to be for inference only"
            )
    outcome = task.in_training(call)
    if outcome.status != "failed":
        return outcome
    if outcome.finding is None:
        return verdicts.failure(sample, *outcome.message.splitlines())
    if outcome.finding.raised:
        return Outcome("unsupported", outcome.finding.raised)
    outcome = verdicts.failed(replace(outcome.finding, sample=sample))
    is_alone = not (task.oracle.independent and modules_of(reference_of(task)))
    return excuses.excused(task, outcome, [excuses.DETACHED_UPDATE] if is_alone and has_written else [])
