"""`modes`: the other ways in which training and serving code calls a torch function."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.judge import verdicts
from harness.judge.comparison import Comparison, ReferenceRefuses
from harness.judge.observing import Observation, gradient_name
from harness.judge.task import Task
from harness.model import allowances
from harness.model.dtypes import dtype_of, widen
from harness.model.errors import listed, one_line
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome
from harness.variants import controls, judging, torch_contexts
from harness.variants.contract import contract_of
from harness.variants.edits import free_positions, other_values
from harness.variants.grouping import groups_of, names_of
from harness.variants.traits import Range

# Autocast rounds in places that the reference does not show, so only a gross change is looked into.
_GROSS, _AUTOCAST_SLACK = 0.1, 4.0
_POLICIES = {
    "no-grad": Policy(forward_may_refuse=False),
    "unused-output": Policy(backward_may_refuse=False),
    "autocast": Policy(extreme=True),
    "vmap": Policy(rare=True),
}
Question = Callable[[Comparison, Sample], Outcome]


def run(example: Comparison) -> Outcome:
    task, tally = example.task, judging.Tally(example.task)
    if not torch_contexts.applies(task):
        return Outcome("skipped", "these are modes of eager PyTorch")
    for variant in filter(tally.wants, VARIANTS):
        base = example.once(judging.reduced)
        for sample in _samples(base, variant):
            tally.ask(sample, partial(_QUESTIONS[variant], base))
    return tally.outcome()


def recheck(task: Task, sample: Sample) -> Outcome:
    sample = replace(sample, policy=_POLICIES.get(sample.variant, Policy()))
    if sample.variant == "unused-output" and sample.cotangents is None:
        return Outcome("skipped", "there are no cotangents to leave out")
    base = Comparison(task, sample)
    return base.broken or _QUESTIONS[sample.variant](base, base.sample)


def _samples(base: Comparison, variant: str) -> Iterator[Sample]:
    call, modules = base.call, torch_contexts.modules_of(base.task.fn)
    cotangents = None if base.seen.gradients is None else base.seen.cotangents
    sample = Sample("modes", call, cotangents, variant, "", _POLICIES.get(variant, Policy()))
    used = [at for at, each in enumerate(cotangents or ()) if each is not None]
    if variant == "unfrozen" and cotangents:
        for thawed in _frozen(base):
            detail = f"once {names_of(call, thawed)} takes a gradient"
            yield replace(sample, call=call.with_wrt(sorted([*call.wrt, *thawed])), detail=detail)
    elif variant == "unused-output" and cotangents:
        for kept in groups_of(used) if len(used) > 1 else ():
            alone = [each if at in kept else None for at, each in enumerate(cotangents)]
            yield replace(sample, cotangents=alone, detail=f"when only output {listed(kept)} is used")
    elif {
        "no-grad": True,
        "eval": any(each.training for each in modules),
        "updated": bool(_trained(sample)),
        "autocast": any(each.dtype == np.float32 for each in call.arrays) and not _has_halves(base),
        "vmap": bool(_mappable(sample)),
    }.get(variant) or (
        variant == "opcheck" and base.task.treatment.looks_inside and _registered_calls(base.task, sample)
    ):
        yield replace(sample, detail=_DETAILS[variant])


def _has_halves(base: Comparison) -> bool:
    return any(dtype_of(each).half for each in (*base.call.arrays, *base.seen.outputs))


def _no_grad(base: Comparison, sample: Sample) -> Outcome:
    task = torch_contexts.calling(base.task, torch_contexts.without_grad)
    seen = Observation(task, sample.call)
    # A function that differentiates inside itself, as a force field does, cannot do without.
    if seen.error is not None and "require grad" in str(seen.error):
        return Outcome("unsupported", one_line(seen.error))
    return judging.ask_again(base, replace(sample, cotangents=None), seen)


def _eval(base: Comparison, sample: Sample) -> Outcome:
    task, call = base.task, sample.call
    ours, theirs = map(torch_contexts.modules_of, (task.fn, getattr(task.oracle, "fn", None)))
    if not theirs and (set(call.pinned) & set(call.mutates) or task.oracle.has_many_answers):
        return Outcome("skipped", "the module has state or is random, and the reference has no eval mode")
    with torch_contexts.in_mode(False, *ours, *theirs):
        if judging.observe(task, sample).repeats(base.seen) and _same_reference(base):
            return _no_grad(base, replace(sample, detail=f"{sample.detail}, under no_grad"))
        sample = replace(sample, cotangents=None)
        if (outcome := judging.ask(task, sample)).status != "passed":
            other_form = not theirs and outcome.finding and not outcome.finding.mismatches
            why = "the reference has no eval mode"
            return judging.excused(outcome, allowances.MODE_UNKNOWN, why) if other_form else outcome
        try:
            return _no_grad(
                Comparison(task, sample), replace(sample, detail=f"{sample.detail}, under no_grad")
            )
        except ReferenceRefuses as refusal:
            return Outcome("skipped", f"the reference refuses it: {refusal}")


def _same_reference(base: Comparison) -> bool:
    try:
        return controls.alike(
            base.task.oracle.evaluate(base.call, base.arrays).outputs, base.evaluation.outputs, 1e-12
        )
    except Exception:
        return False


def _trained(sample: Sample) -> list[int]:
    """What an optimizer would update. A frozen table may rightly be cached."""
    call = sample.call
    return [at for at in call.wrt or free_positions(call) if 0 not in call.arrays[at].strides]


def _updated(base: Comparison, sample: Sample) -> Outcome:
    task, positions = base.task, _trained(sample)
    other = other_values(task, sample.call, positions)
    there, back = (
        torch_contexts.calling(task, torch_contexts.after_update(each, positions))
        for each in (other, sample.call)
    )
    outcome = judging.ask_again(base, sample, judging.observe(there, sample))
    if outcome.status != "passed" or other is sample.call:
        return outcome
    # A cache that goes by address may hold the example's values from an earlier tensor, and be right by luck.
    reverse = replace(sample, call=other)
    seen = judging.observe(back, reverse)
    if seen.error or seen.repeats(judging.observe(task, reverse)):
        return outcome
    try:
        plain = Comparison(task, reverse)
        return judging.ask_again(plain, reverse, seen) if plain.once(judging.is_sound) else outcome
    except ReferenceRefuses:
        return outcome


def _autocast(base: Comparison, sample: Sample) -> Outcome:
    task = torch_contexts.calling(base.task, torch_contexts.autocast)
    seen = judging.observe(task, sample)
    if seen.error is not None:
        return Outcome("unsupported", one_line(seen.error))
    ours, before = (
        [*each.outputs, *(g for g in each.gradients or () if g is not None)] for each in (seen, base.seen)
    )
    if controls.alike(ours, before, _GROSS):
        return Outcome("passed")
    settings = replace(task.settings, precision="bfloat16", slack=task.settings.slack * _AUTOCAST_SLACK)
    outcome = judging.ask(replace(task, settings=settings), sample)
    if outcome.finding and all(np.mean(each.wrong) < 0.5 for each in outcome.finding.mismatches):
        return judging.excused(outcome, allowances.AUTOCAST_CHOICE, "only a minority of elements differ")
    return Outcome("passed") if outcome.status == "passed" else outcome


def _mappable(sample: Sample) -> list[int]:
    return [at for at in free_positions(sample.call) if at not in sample.call.mutates]


def _vmap(base: Comparison, sample: Sample) -> Outcome:
    every = _mappable(sample)
    other, outcome = (
        other_values(base.task, sample.call, every),
        Outcome("skipped", "no input can be mapped over"),
    )
    # A batching rule must heed which inputs have the batch, and where.
    for positions, last in [(every, False), (every[:1], True), *[(every[-1:], False)] * (len(every) > 1)]:
        names = names_of(sample.call, positions)
        named = replace(sample, detail=f"under vmap over the {'last' if last else 'first'} axis of {names}")
        # An entry whose slope is infinite puts NaN into a shared input's gradient, even with no cotangent.
        for beside in (other, sample.call):
            task = torch_contexts.calling(base.task, torch_contexts.mapped(beside, positions, last))
            answer = judging.ask_again(base, named, judging.observe(task, named))
            if not controls.gave_no_value(answer.finding, "gradient"):
                break
        if answer.status == "failed" or (answer.status != "passed" and outcome.status != "passed"):
            return answer
        outcome = answer if answer.status == "passed" else outcome
    return outcome


def _frozen(base: Comparison) -> list[list[int]]:
    """Each frozen input, and a module's frozen parameters together.

    A mask or a table is no weight, and the gradient to a rotation is open in the directions that leave it.
    """
    call, contract = base.call, contract_of(base.task.call)
    frozen = [
        at
        for at, each in enumerate(call.arrays)
        if at not in (*call.wrt, *call.mutates)
        and not base.task.settings.waives(gradient_name(call, at))
        and 0 < dtype_of(each).roundoff < 0.01
        and each.size
        and all(isinstance(trait, Range) for trait in contract.traits[at])
        and not contract.is_related(at)
        and np.isfinite(widen(each)).all()
    ]
    parameters = [at for at in frozen if at in call.pinned]
    inputs = groups_of([at for at in frozen if at not in call.pinned and base.task.treatment.looks_inside])
    return inputs + [parameters] * bool(parameters)


def _unfrozen(base: Comparison, sample: Sample) -> Outcome:
    """A kernel need not offer the gradient, but one that it gives must be right."""
    withheld: list[str] = []
    seen = judging.observe(
        torch_contexts.calling(base.task, torch_contexts.watching_backwards(withheld)), sample
    )
    absent = {
        at for at, each in zip(sample.call.wrt, seen.gradients or ()) if each is None or not widen(each).any()
    }
    if seen.error is not None or withheld or absent - set(base.call.wrt):
        return Outcome("unsupported", one_line(seen.error) if seen.error else "it gives no gradient for that")
    outcome = judging.ask(base.task, sample)
    if outcome.finding and not any(each.expected.any() for each in outcome.finding.mismatches):
        return judging.excused(outcome, allowances.MODE_UNKNOWN, "the reference gives no gradient for that")
    return outcome


def _registered_calls(task: Task, sample: Sample) -> dict[Any, tuple[Any, Any]]:
    registered = torch_contexts.RegisteredOps()
    judging.observe(torch_contexts.inside(task, registered, forward=True), sample)
    return registered.calls


def _opcheck(base: Comparison, sample: Sample) -> Outcome:
    """The schema and the fake kernel of each registered op, on which torch.compile relies."""
    outcome = Outcome("skipped", "the function calls no registered op")
    for (op, arguments), test in itertools.product(
        _registered_calls(base.task, sample).items(), ("test_schema", "test_faketensor")
    ):
        found = torch.library.opcheck(op, *arguments, test_utils=test, raise_exception=False)[test]
        if not isinstance(found, BaseException):
            outcome = Outcome("passed")
        elif not re.search("mismatch|mutat|alias", f"{type(found).__name__} {found}", re.IGNORECASE):
            # An op need not have a fake kernel.
            return Outcome("unsupported", f"{op}: {one_line(found)}")
        else:
            what = "schema" if test == "test_schema" else "fake kernel"
            return verdicts.failure(
                sample, f"the {what} of {op} does not match what it does", one_line(found)
            )
    return outcome


_QUESTIONS: dict[str, Question] = {
    "no-grad": _no_grad,
    "eval": _eval,
    "updated": _updated,
    "unused-output": lambda base, sample: judging.ask(base.task, sample),
    "unfrozen": _unfrozen,
    "autocast": _autocast,
    "vmap": _vmap,
    "opcheck": _opcheck,
}
_DETAILS = {
    "no-grad": "under no_grad",
    "eval": "in eval mode",
    "updated": "after its inputs were updated in place",
    "autocast": "under autocast",
    "vmap": "under vmap",
    "opcheck": "",
}
VARIANTS = tuple(_QUESTIONS)
