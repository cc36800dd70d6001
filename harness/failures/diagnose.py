"""The likely cause of a failure, where the evidence shows one. A wrong hint is worse than none."""

from collections.abc import Callable

import numpy as np

from harness.failures.conditions import block_clue, dtype_clue, layout_clue, values_clue
from harness.failures.linearity import accumulation_clue, cotangent_clue
from harness.failures.patterns import Clue, tail_of, value_pattern
from harness.failures.reruns import CLEAR_OF_BOUND, Budget, Reruns, element_count
from harness.failures.shrink import REDUCED_SIZE
from harness.failures.tf32 import tf32_clue
from harness.model.finding import Finding
from harness.variants.edits import like, with_tensors

BUDGET = Budget(calls=80, elements=2_000_000, seconds=5.0)
_REPEATS = 3

Experiment = Callable[[Reruns, Finding], Clue | None]


def diagnose(reruns: Reruns, finding: Finding, reduced: Finding) -> list[Clue]:
    """At most two clues: how the values are wrong, and on which inputs.

    Patterns are read from `finding`. Experiments are run on `reduced`, the same failure cut down.
    """
    first = finding.mismatches[0] if finding.mismatches else None
    pattern = first and value_pattern(first)
    if finding.sample.check == "state" or reruns.is_marginal(reduced):
        return [pattern] if pattern else []
    if unstable := _unstable_clue(reruns, reduced):
        return [unstable]
    # Misread memory can look like anything, and the layout is then all that there is to say.
    if layout := layout_clue(reruns, reduced):
        return [layout]
    how = (
        pattern
        or cotangent_clue(reruns, reduced)
        or _unless_refused(accumulation_clue, reruns, reduced)
        or _unless_refused(tf32_clue, reruns, finding)
        or _tail_clue(reruns, finding, reduced)
    )
    when = values_clue(reruns, reduced) or (None if how else block_clue(reruns, reduced))
    return [clue for clue in (how, when or dtype_clue(reruns, reduced)) if clue]


def _unless_refused(experiment: Experiment, reruns: Reruns, finding: Finding) -> Clue | None:
    """For an experiment that calls the kernel itself. If that raises, nothing is proved."""
    try:
        return experiment(reruns, finding)
    except Exception:
        return None


def _unstable_clue(reruns: Reruns, finding: Finding) -> Clue | None:
    before = reruns.mismatch_in(finding)
    for _ in range(_REPEATS if element_count(finding.sample.call) <= REDUCED_SIZE else 0):
        if reruns.repeats(finding, finding.sample):
            continue
        outcome = reruns.ask(finding.sample)
        if outcome.status == "passed":
            return Clue("unstable", "it differs between runs: the same inputs passed when run again")
        after = reruns.mismatch_in(outcome.finding)
        if not (before and after):
            continue
        if np.any(np.abs(after.actual * 1.0 - before.actual) > CLEAR_OF_BOUND * before.bound):
            return Clue("unstable", "it differs between runs on the same inputs")
    return None


def _tail_clue(reruns: Reruns, finding: Finding, reduced: Finding) -> Clue | None:
    """Errors that belong to a place stay there when the values are reversed. Others move with them."""
    tail = tail_of(finding.mismatches[0].wrong) if finding.mismatches else None
    if tail is None:
        return None
    reversed_sample = with_tensors(finding.sample, lambda _, tensor: like(np.flip(tensor), tensor))
    again = reruns.mismatch_in(reruns.fails(reversed_sample, in_full=True))
    if not (again and tail.holds(again.wrong)):
        return None
    # State that is lost after some chunks spoils a tail too, but then whole blocks do not pass.
    return tail.clue(tail.follows_whole_blocks and block_clue(reruns, reduced) is not None)
