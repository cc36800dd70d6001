"""`state`: mutation, repeated and interleaved calls, frozen and aliased inputs, and unwritten memory."""

import copy
import itertools
from dataclasses import replace
from functools import partial

import numpy as np

from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.observing import Observation, observe
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import as_array, dtype_of
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome
from harness.model.tree import Slot, map_leaves
from harness.variants.contract import example_contract
from harness.variants.controls import compare
from harness.variants.edits import other_values, with_values
from harness.variants.grouping import groups_of, names_of
from harness.variants.judging import compare_again
from harness.variants.validity import is_valid
from harness.variants.variant import EXTREME, LeftOut, Trial, Trials, by_name, rerun_variant, variant

_MOST_PAIRS = 8
_NO_REFUSAL = Policy(forward_may_refuse=False, backward_may_refuse=False)


@rerun_variant("mutation", "", start=None)
def mutation(base: Comparison, sample: Sample) -> Outcome:
    """Finds an overwritten input, output or cotangent. Declare intended updates with `mutates`."""
    if victim := base.overwritten_by_forward:
        advice = "if that is meant, say so with `mutates`"
        return verdicts.failure(sample, f"the forward overwrote {victim}", advice)
    # Other forwards have run since the example's, and what they overwrite is for `interleaved` to say.
    if base.seen.overwritten() and (victim := observe(base.task, sample).overwritten()):
        return verdicts.failure(sample, f"the backward overwrote {victim}")
    return Outcome("passed")


def _run_again(base: Comparison) -> Observation:
    cotangents = None if base.seen.gradients is None else base.seen.cotangents
    return observe(base.task, replace(base.sample, cotangents=cotangents))


@rerun_variant(
    "second-backward", "in a second backward", lambda base: base.seen.gradients is not None, start=None
)
def second_backward(base: Comparison, sample: Sample) -> Outcome:
    """A second backward through one graph, which finds a backward that spoils what the forward saved.

    For the opposite cotangent, so that handing back the first answer does not do.
    """
    # A large example has let go of its graph.
    first = base.seen if base.seen.is_live else base.once(_run_again)
    # What is wrong in a first backward is for `repeat` to say.
    if sample.cotangents is None or compare_again(base, sample, first).status != "passed":
        return Outcome("skipped", "the first backward could not be run again")
    again = copy.copy(first).pull([None if g is None else as_array(-g) for g in sample.cotangents])
    if again.gradients is not None:
        if victim := first.overwritten_gradient():
            return verdicts.failure(sample, f"{victim} was overwritten")
        again.cotangents = sample.cotangents
        again.gradients = [None if g is None else np.negative(g, out=g) for g in again.gradients]
    return compare_again(base, sample, again)


@rerun_variant("repeat", "when run again", policy=_NO_REFUSAL, start=None)
def repeat(base: Comparison, sample: Sample) -> Outcome:
    """The same call again, at full size, which finds races."""
    return compare_again(base, sample, base.take(_run_again))


@rerun_variant("poisoned-memory", "when fresh memory holds NaN")
def poisoned_memory(base: Comparison, sample: Sample) -> Outcome:
    """`torch.empty` gives NaN, which finds reads of uninitialised memory."""
    try:
        with base.task.backend.poisoned_memory():
            seen = observe(base.task, sample)
    except NotImplementedError as error:
        return Outcome("skipped", str(error))
    return compare_again(base, sample, seen)


@rerun_variant("interleaved", "after another forward")
def interleaved(base: Comparison, sample: Sample) -> Outcome:
    """Another forward runs before the backward, which finds a shared workspace."""
    task, call = base.task, sample.call
    seen = Observation(task, call)
    if seen.error is None:
        # Other values of the same shapes, which would land in the same workspace.
        Observation(task, _with_other_values(task, call))
        if (victim := seen.overwritten()) and not base.overwritten_by_forward:
            return verdicts.failure(sample, f"{victim} was overwritten")
        if sample.cotangents is not None:
            seen.pull(sample.cotangents)
    return compare_again(base, sample, seen)


def _with_other_values(task: Task, call: Call) -> Call:
    floating = [at for at, array in enumerate(call.arrays) if dtype_of(array).inexact and array.size]
    if not task.treatment.infers_contract:
        # An op's definition says what is valid, which is quicker than to read that from the example.
        other = with_values(Sample("state", call), floating, lambda x: 0.75 * np.flip(x)).call
        if is_valid(task, other):
            return other
    other = other_values(task, call, floating)
    # The parameters may be what cannot change.
    return (
        other_values(task, call, [at for at in floating if at not in call.pinned]) if other is call else other
    )


@variant("frozen", _NO_REFUSAL, judge=partial(compare, controlled=False))
def frozen(base: Comparison) -> Trials:
    """Some inputs take no gradient."""
    if base.seen.gradients is None:
        return
    call = base.call
    yield Trial(call.with_wrt(()), "when no gradient is wanted", base=base)
    for group in groups_of(call.wrt) if len(call.wrt) > 1 else ():
        others, names = [at for at in call.wrt if at not in group], names_of(call, group)
        yield Trial.like(base, f"with {names} frozen", call.with_wrt(others))
        if len(others) > 1:
            yield Trial.like(base, f"with all but {names} frozen", call.with_wrt(group))


@variant("aliased", EXTREME)
def aliased(base: Comparison) -> Trials:
    """One tensor is passed for two arguments."""
    call = base.call
    free = [at for at in call.wrt if at not in (*call.pinned, *call.mutates) and base.seen.gradients]
    # Neighbours come first, so that every input is in some pair before any is in many.
    candidates = (pair for gap in range(1, len(free)) for pair in zip(free, free[gap:]))
    pairs = (pair for pair in candidates if _may_alias(base.task, call, *pair))
    for kept, dropped in itertools.islice(pairs, _MOST_PAIRS):
        detail = f"with {call.names[kept]} passed as {call.names[dropped]} too"
        yield Trial(_aliased(call, kept, dropped), detail)
    if next(pairs, None):
        yield LeftOut("aliased (further pairs)", f"only {_MOST_PAIRS} pairs are tried")


def _may_alias(task: Task, call: Call, kept: int, dropped: int) -> bool:
    a, b = call.arrays[kept], call.arrays[dropped]
    if a.shape != b.shape or a.dtype != b.dtype or not a.size:
        return False
    contract = example_contract(task)
    return not contract.is_related(dropped) and contract.holds(call.with_array(dropped, a))


def _aliased(call: Call, kept: int, dropped: int) -> Call:
    args, kwargs = map_leaves(
        lambda leaf, _: Slot(kept) if type(leaf) is Slot and leaf.index == dropped else leaf,
        (call.args, call.kwargs),
    )
    return replace(call, args=args, kwargs=kwargs, wrt=tuple(at for at in call.wrt if at != dropped))


VARIANTS = by_name(mutation, second_backward, repeat, poisoned_memory, interleaved, frozen, aliased)
