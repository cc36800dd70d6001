"""`state`: mutation, repeated and interleaved calls, frozen and aliased inputs, and unwritten memory."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from harness.judge import verdicts
from harness.judge.comparison import Comparison, ReferenceRefuses
from harness.judge.observing import Observation
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import as_array, dtype_of
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome
from harness.model.tree import Slot, map_leaves
from harness.oracles.heap import release_free_memory
from harness.variants import judging
from harness.variants.contract import contract_of
from harness.variants.edits import other_values
from harness.variants.grouping import groups_of, names_of

_MOST_PAIRS = 8
_NO_REFUSAL = Policy(forward_may_refuse=False, backward_may_refuse=False)
_POLICIES = {"repeat": _NO_REFUSAL, "frozen": _NO_REFUSAL, "aliased": Policy(extreme=True)}


def run(example: Comparison) -> Outcome:
    tally = judging.Tally(example.task)
    tally.ask(_sample(example, "mutation", ""), partial(_mutation, example))
    _run_again(example, tally)
    release_free_memory(example.arrays)
    if list(filter(tally.wants, ("poisoned-memory", "interleaved", "frozen", "aliased"))):
        base = example.once(judging.reduced)
        for sample in _samples(base, tally):
            tally.ask(sample, partial(_QUESTIONS[sample.variant], base))
    return tally.outcome()


def _run_again(example: Comparison, tally: judging.Tally) -> None:
    """At full size, where there are threads to race."""
    second = _sample(example, "second-backward", "in a second backward")
    repeat, live = _sample(example, "repeat", "when run again"), example.seen.is_live
    again = cache(lambda: judging.observe(example.task, repeat))
    if live and second.cotangents:
        tally.ask(second, partial(_second_backward, example))
    status = tally.ask(repeat, lambda sample: judging.ask_again(example, sample, again()))
    # A large example has let go of its graph, so the repeated run lends its own.
    if not live and second.cotangents and status != "failed":
        release_free_memory(example.arrays)
        tally.ask(second, lambda sample: _second_backward(example, sample, again()))


def recheck(task: Task, sample: Sample) -> Outcome:
    sample = replace(sample, policy=_POLICIES.get(sample.variant, Policy()))
    if sample.variant in ("aliased", "frozen"):
        return judging.ask(task, sample, controlled=sample.variant == "aliased")
    try:
        base = Comparison(task, sample)
    except ReferenceRefuses as refusal:
        return Outcome("skipped", str(refusal))
    if base.broken or (base.seen.error and sample.variant != "mutation"):
        return judging.judge(base)
    return _QUESTIONS[sample.variant](base, base.sample)


def _sample(base: Comparison, variant: str, detail: str, call: Call | None = None) -> Sample:
    cotangents = None if base.seen.gradients is None else base.seen.cotangents
    return Sample("state", call or base.call, cotangents, variant, detail, _POLICIES.get(variant, Policy()))


def _samples(base: Comparison, tally: judging.Tally) -> Iterator[Sample]:
    call = base.call
    yield _sample(base, "poisoned-memory", "when fresh memory holds NaN")
    yield _sample(base, "interleaved", "after another forward")
    if base.seen.gradients is None:
        return
    yield replace(_sample(base, "frozen", "when no gradient is wanted", call.with_wrt(())), cotangents=None)
    for group in groups_of(call.wrt) if len(call.wrt) > 1 else ():
        others, names = [at for at in call.wrt if at not in group], names_of(call, group)
        yield _sample(base, "frozen", f"with {names} frozen", call.with_wrt(others))
        if len(others) > 1:
            yield _sample(base, "frozen", f"with all but {names} frozen", call.with_wrt(group))
    free = [index for index in call.wrt if index not in call.pinned and index not in call.mutates]
    # Neighbours come first, so that every input is in some pair before any is in many.
    candidates = (pair for gap in range(1, len(free)) for pair in zip(free, free[gap:]))
    pairs = (pair for pair in candidates if _alike(base.task, call, *pair))
    for kept, dropped in itertools.islice(pairs, _MOST_PAIRS):
        detail = f"with {call.names[kept]} passed as {call.names[dropped]} too"
        yield replace(_sample(base, "aliased", detail, _aliased(call, kept, dropped)), cotangents=None)
    if next(pairs, None):
        tally.leave_out("aliased (further pairs)", f"only {_MOST_PAIRS} pairs are tried")


def _alike(task: Task, call: Call, kept: int, dropped: int) -> bool:
    a, b = call.arrays[kept], call.arrays[dropped]
    if a.shape != b.shape or a.dtype != b.dtype or not a.size:
        return False
    contract = contract_of(task.call)
    return not contract.is_related(dropped) and contract.holds(call.with_array(dropped, a))


def _aliased(call: Call, kept: int, dropped: int) -> Call:
    args, kwargs = map_leaves(
        lambda leaf, _: Slot(kept) if type(leaf) is Slot and leaf.index == dropped else leaf,
        (call.args, call.kwargs),
    )
    return replace(call, args=args, kwargs=kwargs, wrt=tuple(each for each in call.wrt if each != dropped))


def _mutation(base: Comparison, sample: Sample) -> Outcome:
    if base.overwritten_by_forward:
        advice = "if that is meant, say so with `mutates`"
        return verdicts.failure(sample, f"the forward overwrote {base.overwritten_by_forward}", advice)
    # Other forwards have run since the example's, and what they overwrite is for `interleaved` to say.
    if base.seen.overwritten() and (victim := judging.observe(base.task, sample).overwritten()):
        return verdicts.failure(sample, f"the backward overwrote {victim}")
    return Outcome("passed")


def _second_backward(base: Comparison, sample: Sample, first: Observation | None = None) -> Outcome:
    """For the opposite cotangent, so that handing back the first answer does not do."""
    assert sample.cotangents is not None
    if (first := first or base.seen).error is not None:
        return Outcome("skipped", "the first backward could not be run again")
    again = copy.copy(first).pull([None if each is None else as_array(-each) for each in sample.cotangents])
    if again.gradients is not None:
        if victim := first.overwritten_gradient():
            return verdicts.failure(sample, f"{victim} was overwritten")
        again.cotangents = sample.cotangents
        again.gradients = [None if each is None else np.negative(each, out=each) for each in again.gradients]
    return judging.ask_again(base, sample, again)


def _poisoned_memory(base: Comparison, sample: Sample) -> Outcome:
    try:
        with base.task.backend.poisoned_memory():
            seen = judging.observe(base.task, sample)
    except NotImplementedError as error:
        return Outcome("skipped", str(error))
    return judging.ask_again(base, sample, seen)


def _interleaved(base: Comparison, sample: Sample) -> Outcome:
    task, call = base.task, sample.call
    seen = Observation(task, call)
    if seen.error is None:
        # Other values of the same shapes, which would land in the same workspace.
        floating = [at for at, each in enumerate(call.arrays) if dtype_of(each).inexact and each.size]
        other = other_values(task, call, floating)
        if other is call:
            # The parameters may be what cannot change.
            other = other_values(task, call, [at for at in floating if at not in call.pinned])
        Observation(task, other)
        if (victim := seen.overwritten()) and not base.overwritten_by_forward:
            return verdicts.failure(sample, f"{victim} was overwritten")
        if sample.cotangents is not None:
            seen.pull(sample.cotangents)
    return judging.ask_again(base, sample, seen)


_QUESTIONS: dict[str, Callable[[Comparison, Sample], Outcome]] = {
    "mutation": _mutation,
    "second-backward": _second_backward,
    "repeat": judging.ask_again,
    "poisoned-memory": _poisoned_memory,
    "interleaved": _interleaved,
    "frozen": judging.ask_again,
    "aliased": lambda base, sample: judging.ask(base.task, sample),
}
VARIANTS = tuple(_QUESTIONS)
