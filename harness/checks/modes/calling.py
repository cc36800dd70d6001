"""One call in another context: without gradients, under autocast or vmap, or with other inputs frozen."""

import itertools
import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.observing import Observation, gradient_name, observe
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import dtype_of, widen
from harness.model.errors import Refusal, listed, one_line
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome
from harness.oracles.op_log import OpLog, is_stock
from harness.torch_private import tree_map_only
from harness.variants import excuses, torch_contexts
from harness.variants.contract import example_contract
from harness.variants.controls import compare
from harness.variants.edits import free_positions, other_values
from harness.variants.grouping import groups_of, names_of
from harness.variants.judging import compare_again, is_sound
from harness.variants.torch_contexts import calling
from harness.variants.traits import Range
from harness.variants.validity import alike
from harness.variants.variant import EXTREME, Trial, Trials, rerun_variant, variant

# Autocast rounds in places that the reference does not show, so only a gross change is looked into.
_GROSS, _AUTOCAST_SLACK = 0.1, 4.0


@rerun_variant("no-grad", "under no_grad", policy=Policy(forward_may_refuse=False))
def no_grad(base: Comparison, sample: Sample) -> Outcome:
    """A call under `torch.no_grad()`. The function may neither refuse it nor overwrite its input or
    an earlier output."""
    serving = calling(base.task, torch_contexts.without_grad)
    seen = Observation(serving, sample.call)
    # A function that differentiates inside itself, as a force field does, cannot do without.
    if seen.error is not None and "require grad" in str(seen.error):
        return Outcome("unsupported", one_line(seen.error))
    watches_writes = "state" in base.task.settings.checks and "mutation" not in base.task.settings.skip
    if (
        watches_writes
        and seen.error is None
        and not base.overwritten_by_forward
        and (victim := seen.overwritten())
    ):
        return verdicts.failure(
            sample, f"the forward overwrote {victim}", "if that is meant, say so with `mutates`"
        )
    interleaves = watches_writes and "interleaved" not in base.task.settings.skip
    if interleaves and (victim := _overwritten_by_the_next(serving, sample.call.with_wrt(()))):
        return verdicts.failure(sample, f"the next call overwrote {victim}")
    return compare_again(base, replace(sample, cotangents=None), seen)


def _overwritten_by_the_next(task: Task, call: Call) -> str | None:
    if (seen := Observation(task, call)).error or seen.overwritten():
        return None
    Observation(task, other_values(task, call, free_positions(call)))
    return seen.overwritten()


def _trained(call: Call) -> list[int]:
    """What an optimizer would update. A frozen table may rightly be cached."""
    return [at for at in call.wrt or free_positions(call) if 0 not in call.arrays[at].strides]


@rerun_variant("updated", "after its inputs were updated in place", lambda base: _trained(base.call))
def updated(base: Comparison, sample: Sample) -> Outcome:
    """A second call after an in-place update of the inputs, which finds stale caches."""
    task, positions = base.task, _trained(sample.call)
    other = other_values(task, sample.call, positions)
    there, back = (calling(task, torch_contexts.after_update(c, positions)) for c in (other, sample.call))
    outcome = compare_again(base, sample, observe(there, sample))
    if outcome.status != "passed" or other is sample.call:
        return outcome
    # A cache that goes by address may hold the example's values from an earlier tensor, and be right by luck.
    reverse = replace(sample, call=other)
    seen = observe(back, reverse)
    if seen.error or seen.repeats(observe(task, reverse)):
        return outcome
    try:
        plain = Comparison(task, reverse)
        return compare_again(plain, reverse, seen) if plain.once(is_sound) else outcome
    except Refusal:
        return outcome


def _with_given_cotangents(task: Task, sample: Sample) -> Outcome:
    if not sample.cotangents:
        return Outcome("skipped", "there are no cotangents to leave out")
    return compare(task, sample)


@variant("unused-output", Policy(backward_may_refuse=False), judge=_with_given_cotangents)
def unused_output(base: Comparison) -> Trials:
    """Only one of several outputs gets a cotangent."""
    cotangents = Trial.like(base, "").cotangents or ()
    used = [at for at, cotangent in enumerate(cotangents) if cotangent is not None]
    for kept in groups_of(used) if len(used) > 1 else ():
        alone = [cotangent if at in kept else None for at, cotangent in enumerate(cotangents)]
        yield Trial(base.call, f"when only output {listed(kept)} is used", alone)


def _unfrozen(base: Comparison, sample: Sample) -> Outcome:
    """A kernel need not offer the gradient, but one that it gives must be right."""
    withheld: list[str] = []
    seen = observe(calling(base.task, torch_contexts.watching_backwards(withheld)), sample)
    absent = {at for at, g in zip(sample.call.wrt, seen.gradients or ()) if g is None or not widen(g).any()}
    if seen.error is not None or withheld or absent - set(base.call.wrt):
        return Outcome("unsupported", one_line(seen.error) if seen.error else "it gives no gradient for that")
    return compare(base.task, sample)


@variant("unfrozen", judge=None, rerun=_unfrozen, excuses=[excuses.NO_SUCH_GRADIENT])
def unfrozen(base: Comparison) -> Trials:
    """A weight that the example freezes requires grad. No gradient is demanded, but a wrong one fails.

    Each frozen input, and a module's frozen parameters together. A mask or a table is no weight, and the
    gradient to a rotation is open in the directions that leave it.
    """
    task, call, contract = base.task, base.call, example_contract(base.task)
    frozen = [
        at
        for at, array in enumerate(call.arrays if base.seen.gradients is not None else ())
        if at not in (*call.wrt, *call.mutates)
        and not task.settings.waives(gradient_name(call, at))
        and 0 < dtype_of(array).roundoff < 0.01
        and array.size
        and all(isinstance(trait, Range) for trait in contract.traits[at])
        and not contract.is_related(at)
        and np.isfinite(widen(array)).all()
    ]
    inputs = groups_of([at for at in frozen if at not in call.pinned and task.treatment.looks_inside])
    for thawed in filter(None, [*inputs, [at for at in frozen if at in call.pinned]]):
        detail = f"once {names_of(call, thawed)} takes a gradient"
        yield Trial.like(base, detail, call.with_wrt(sorted([*call.wrt, *thawed])))


def _is_float32(base: Comparison) -> bool:
    has_halves = any(dtype_of(array).half for array in (*base.call.arrays, *base.seen.outputs))
    return any(array.dtype == np.float32 for array in base.call.arrays) and not has_halves


@rerun_variant("autocast", "under autocast", _is_float32, policy=EXTREME, excuses=[excuses.AUTOCAST_CHOICE])
def autocast(base: Comparison, sample: Sample) -> Outcome:
    """A call under bfloat16 autocast."""
    task = calling(base.task, torch_contexts.autocast)
    seen = observe(task, sample)
    if seen.error is not None:
        return Outcome("unsupported", one_line(seen.error))
    now, before = ([*r.outputs, *(g for g in r.gradients or () if g is not None)] for r in (seen, base.seen))
    if alike(now, before, _GROSS):
        return Outcome("passed")
    settings = replace(task.settings, precision="bfloat16", slack=task.settings.slack * _AUTOCAST_SLACK)
    outcome = compare(replace(task, settings=settings), sample)
    return Outcome("passed") if outcome.status == "passed" else outcome


def _mappable(call: Call) -> list[int]:
    return [at for at in free_positions(call) if at not in call.mutates]


@rerun_variant("vmap", "under vmap", lambda base: _mappable(base.call), policy=Policy(rare=True))
def vmap(base: Comparison, sample: Sample) -> Outcome:
    """A call under `torch.vmap`."""
    every, outcome = _mappable(sample.call), Outcome("skipped", "no input can be mapped over")
    other = other_values(base.task, sample.call, every)
    # A batching rule must heed which inputs have the batch, and where.
    batchings = [(every, False), (every[:1], True), (every[1:][-1:], False)]
    for positions, last in batchings[: 1 + len(every)]:
        names = names_of(sample.call, positions)
        named = replace(sample, detail=f"under vmap over the {'last' if last else 'first'} axis of {names}")
        # An entry whose slope is infinite puts NaN into a shared input's gradient, even with no cotangent.
        for beside in (other, sample.call):
            task = calling(base.task, torch_contexts.mapped(beside, positions, last))
            verdict = compare_again(base, named, observe(task, named))
            if not (verdict.finding and verdict.finding.has_no_value("gradient")):
                break
        if verdict.status == "failed" or (verdict.status != "passed" and outcome.status != "passed"):
            return verdict
        outcome = verdict if verdict.status == "passed" else outcome
    return outcome


def _registered_calls(task: Task, sample: Sample) -> dict[Any, Any]:
    """The arguments of the first call of each op that is not PyTorch's own."""
    calls: dict[Any, Any] = {}

    def keep(op: Any, *arguments: Any) -> None:
        if not is_stock(op) and op not in calls:
            calls[op] = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), arguments)

    observe(torch_contexts.inside(task, OpLog(keep), forward=True), sample)
    return calls


def _calls_registered_ops(base: Comparison) -> bool:
    return base.task.treatment.looks_inside and bool(_registered_calls(base.task, base.sample))


@rerun_variant("opcheck", "", _calls_registered_ops)
def opcheck(base: Comparison, sample: Sample) -> Outcome:
    """`torch.library.opcheck` on each registered op, for the schema and fake kernel that compile needs."""
    outcome = Outcome("skipped", "the function calls no registered op")
    tests = {"test_schema": "schema", "test_faketensor": "fake kernel"}
    for (op, arguments), test in itertools.product(_registered_calls(base.task, sample).items(), tests):
        found = torch.library.opcheck(op, *arguments, test_utils=test, raise_exception=False)[test]
        if not isinstance(found, BaseException):
            outcome = Outcome("passed")
        elif not re.search("mismatch|mutat|alias", f"{type(found).__name__} {found}", re.IGNORECASE):
            # An op need not have a fake kernel.
            return Outcome("unsupported", f"{op}: {one_line(found)}")
        else:
            headline = f"the {tests[test]} of {op} does not match what it does"
            return verdicts.failure(sample, headline, one_line(found))
    return outcome
