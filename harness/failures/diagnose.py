"""The likely cause of a failure, where the evidence shows one. A wrong hint is worse than none."""

from collections.abc import Callable

import numpy as np

from harness.failures.conditions import block_clue, dtype_clue, layout_clue, values_clue
from harness.failures.edits import like, with_tensors
from harness.failures.heatmap import severity
from harness.failures.linearity import accumulation_clue, cotangent_clue
from harness.failures.patterns import Clue, tail_of, value_pattern
from harness.failures.shrink import HANDY_SIZE
from harness.failures.trials import Budget, Trials, element_count
from harness.model.finding import Finding

BUDGET = Budget(calls=80, elements=2_000_000, seconds=5.0)
# An error nearer to its bound than this may come and go with any change, so experiments prove nothing.
_CLEAR_OF_BOUND = 3.0
_REPEATS = 3

Experiment = Callable[[Trials, Finding], Clue | None]


def diagnose(trials: Trials, finding: Finding, handy: Finding) -> list[Clue]:
    """At most one clue on how the values are wrong, then one on when.

    Patterns are read from `finding`. Experiments are run on `handy`, the same failure cut down.
    """
    first = finding.mismatches[0] if finding.mismatches else None
    pattern = first and value_pattern(first)
    mismatch = trials.mismatch_in(handy)
    if finding.probe.check == "state" or (mismatch and severity(mismatch).max() < _CLEAR_OF_BOUND):
        return [pattern] if pattern else []
    if unstable := _unstable_clue(trials, handy):
        return [unstable]
    layout = _first_clue(trials, handy, layout_clue)
    # Misread memory can look like anything, and the layout is then all that there is to say.
    if layout:
        return [layout]
    how = pattern or _first_clue(trials, handy, cotangent_clue, accumulation_clue)
    how = how or _first_clue(trials, finding, _tail_clue)
    when = _first_clue(trials, handy, values_clue, *(() if how else (block_clue,)), dtype_clue)
    return [clue for clue in (how, when) if clue]


def _first_clue(trials: Trials, finding: Finding, *experiments: Experiment) -> Clue | None:
    for experiment in experiments:
        try:
            if clue := experiment(trials, finding):
                return clue
        except Exception:
            # The implementation may refuse what an experiment asks of it. That proves nothing.
            continue
    return None


def _unstable_clue(trials: Trials, finding: Finding) -> Clue | None:
    before = trials.mismatch_in(finding)
    for _ in range(_REPEATS if element_count(finding.probe.call) <= HANDY_SIZE else 0):
        outcome = trials.ask(finding.probe)
        if outcome.status == "passed":
            return Clue("unstable", "it differs between runs: the same inputs passed when run again")
        after = trials.mismatch_in(outcome.finding)
        if (
            before
            and after
            and np.any(np.abs(after.actual * 1.0 - before.actual) > _CLEAR_OF_BOUND * before.bound)
        ):
            return Clue(
                "unstable", "it differs between runs on the same inputs (a race, or unwritten memory?)"
            )
    return None


def _tail_clue(trials: Trials, finding: Finding) -> Clue | None:
    """Errors that belong to a place stay there when the values are reversed. Others move with them."""
    tail = tail_of(finding.mismatches[0].wrong) if finding.mismatches else None
    if tail is None:
        return None
    reversed_probe = with_tensors(finding.probe, lambda _, tensor: like(np.flip(tensor), tensor))
    again = trials.mismatch_in(trials.fails(reversed_probe))
    return tail.clue() if again and tail.holds(again.wrong) else None
