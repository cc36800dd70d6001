"""A variant: one way to make other inputs from the example, or to call the function on the same ones."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.backends.protocol import Arrays
from harness.judge.comparison import Comparison
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.errors import Refusal
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome, Reason
from harness.variants import excuses
from harness.variants.controls import compare
from harness.variants.excuses import Excuse, excused
from harness.variants.generic import generic
from harness.variants.judging import compare_again

_ORDINARY, EXTREME, RARE = Policy(), Policy(extreme=True), Policy(extreme=True, rare=True)
Rerun = Callable[[Comparison, Sample], Outcome]


@dataclass(eq=False)
class Trial:
    """One input of a variant."""

    # None if it could not be made.
    call: Call | None
    # How it differs from the example: "with x transposed".
    detail: str = ""
    # If None, they are drawn.
    cotangents: Arrays | None = None
    # The plain run of the same values, for a variant's `rerun`.
    base: Comparison | None = None
    # For one of several tries at one thing: what a result lists that as. A try that is skipped is not listed.
    label: str | None = None
    # In place of the variant's own.
    policy: Policy | None = None
    rerun: Rerun | None = None
    # Whether it takes so long that it is not run once the check has failed anyway.
    is_costly: Callable[[], bool] = bool
    # The loop fills this in, for a variant whose next trial depends on it.
    outcome: Outcome | None = None

    @classmethod
    def like(cls, base: Comparison, detail: str, call: Call | None = None) -> "Trial":
        """With the values and the cotangents of `base`."""
        cotangents = None if base.seen.gradients is None else base.seen.cotangents
        return cls(call or base.call, detail, cotangents, base)


class LeftOut(NamedTuple):
    """A trial that was not made. The result lists it, with the reason."""

    label: str
    why: str | Outcome


Trials = Iterable[Trial | LeftOut]


@dataclass(frozen=True)
class Variant:
    # As `skip` takes it.
    name: str
    # It is given `view(start(example))`, which variants share. With no `start`, the example is at full size.
    make: Callable[[Any], Trials]
    policy: Policy = _ORDINARY
    start: Callable[[Comparison], Comparison] | None = generic
    view: Callable[[Comparison], object] | None = None
    # Why no trial may be made for a task.
    skip_reason: Callable[[Task], str | None] = lambda _: None
    # The verdict on a sample by itself, as a replay needs it. If None, `rerun` gives it after a plain run.
    judge: Callable[[Task, Sample], Outcome] | None = compare
    # The verdict beside a plain run of the same values, whose reference and bound it can reuse.
    rerun: Rerun = compare_again
    # Whether an input is outside the example's contract. There, NaN or infinity is a refusal.
    is_outside: Callable[[Task, Call], bool] = lambda *_: False
    # Why else a failure may be no fault.
    excuses: Sequence[Excuse] = ()
    # What it tries. The manual has the first paragraph.
    doc: str | None = None

    def trials(self, example: Comparison) -> Trials:
        if why := self.skip_reason(example.task):
            return [LeftOut(self.name, why)]
        base = example.once(self.start) if self.start else example
        return self.make(base.once(self.view) if self.view else base)

    def verdict(self, task: Task, sample: Sample, base: Comparison | None = None) -> Outcome:
        rules = (excuses.NO_ANSWER, *self.excuses) if self.is_outside(task, sample.call) else self.excuses
        try:
            if base is not None:
                outcome = self.rerun(base, sample)
            elif self.judge:
                outcome = self.judge(task, sample)
            else:
                base = Comparison(task, sample)
                outcome = base.broken or self.rerun(base, base.sample)
        except Refusal as refusal:
            return Outcome("skipped", f"{Reason.REFUSED}: {refusal}")
        return excused(task, outcome, rules)


def variant(name: str, policy: Policy = _ORDINARY, **parts: Any) -> Callable[[Any], Variant]:
    """Makes a Variant of the function that yields its trials."""
    return lambda make: Variant(name, make, policy, doc=make.__doc__, **parts)


def rerun_variant(
    name: str, detail: str, when: Callable[[Comparison], object] = bool, **parts: Any
) -> Callable[[Rerun], Variant]:
    """Makes a Variant of its `rerun`. It has one trial, with the same values, `when` that applies."""

    def make(base: Comparison) -> Trials:
        return [Trial.like(base, detail)] if when(base) else []

    return lambda rerun: Variant(name, make, judge=None, rerun=rerun, doc=rerun.__doc__, **parts)


def by_name(*variants: Variant) -> dict[str, Variant]:
    """A check's VARIANTS. The first failure is the one reported, so the most ordinary come first."""
    return {variant.name: variant for variant in variants}


def always(task: Task, call: Call) -> bool:
    return True
