"""From evidence to an Outcome, and to the words of a failure."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.backends.protocol import Backend
from harness.judge.elements import ErrorStats
from harness.model.errors import Fault, one_line
from harness.model.failure import Failure
from harness.model.finding import Finding, Mismatch, Sample
from harness.model.result import Outcome


def failed(finding: Finding) -> Outcome:
    """The one place in which evidence becomes a Failure."""
    sample, mismatches = finding.sample.on_host(), [wrong.on_host() for wrong in finding.mismatches]
    extent, evidence = [], list(finding.lines)
    if mismatches and finding.complete:
        extent = [f"{np.count_nonzero(mismatches[0].wrong)} of {mismatches[0].wrong.size} elements"]
        evidence.insert(0, worst_element(mismatches[0]))
    if mismatches[1:]:
        evidence.append(f"also wrong: {', '.join(mismatch.subject for mismatch in mismatches[1:7])}")
    if sample.variant:
        evidence.append(f'found by the {sample.check} check, in its variant "{sample.variant}"')
    parts = Failure(f"{finding.headline} {sample.detail}".rstrip(), evidence, extent=extent)
    return Outcome.failed(parts, replace(finding, sample=sample, mismatches=mismatches))


def failure(sample: Sample, headline: str, *lines: str) -> Outcome:
    """Where no values were compared."""
    return failed(Finding(sample, headline, lines=lines))


def wrong_values(sample: Sample, mismatches: Sequence[Mismatch], more: Sequence[str] = ()) -> Outcome:
    return failed(Finding(sample, f"{mismatches[0].subject} is wrong", mismatches, more))


def worst_element(mismatch: Mismatch) -> str:
    places = np.flatnonzero(mismatch.wrong)
    arrays = mismatch.actual, mismatch.expected, mismatch.bound
    actual, expected, bound = (np.ravel(array)[places] for array in arrays)
    shares = np.abs(actual * 1.0 - expected) / np.where(bound > 0, bound, 1.0)
    worst = int(np.argmax(np.where(np.isnan(shares), np.inf, shares)))
    index = [int(at) for at in np.unravel_index(places[worst], np.shape(mismatch.wrong))]
    got, wanted = _told_apart(actual[worst], expected[worst])
    room = f" +- {bound[worst]:.1g}" if bound[worst] else ""
    return f"{f'worst at {index}: ' if index else ''}got {got}, expected {wanted}{room}"


def _told_apart(first: np.generic, second: np.generic) -> tuple[str, str]:
    """Both numbers, with enough digits to differ."""
    if first.dtype.kind not in "fc":
        return str(first), str(second)
    digits = next((count for count in range(3, 17) if f"{first:.{count}g}" != f"{second:.{count}g}"), 16) + 1
    return f"{first:.{digits}g}", f"{second:.{digits}g}"


def raised(backend: Backend, sample: Sample, error: Exception, stage: str) -> Outcome:
    """An exception fails, unless it means "not implemented" or the variant may be declined."""
    if isinstance(error, Fault):
        headline, *lines = str(error).splitlines()
        return failed(Finding(sample, headline, lines=lines, raised=one_line(error)))
    policy = sample.policy
    may_refuse = policy.forward_may_refuse if stage == "forward" else policy.backward_may_refuse
    if (sample.variant and may_refuse) or (policy.may_be_unimplemented and backend.is_unsupported(error)):
        return Outcome("unsupported", one_line(error))
    return failed(Finding(sample, f"the {stage} raised {one_line(error)}", raised=one_line(error)))


def proven(by_tensor: dict[str, ErrorStats]) -> Outcome:
    """The outcome for tensors, by name, that are all within their bounds."""
    tensors = by_tensor.values()
    outcome = Outcome("passed", margin=max((stats.margin for stats in tensors), default=0.0))
    if nonzero := sum(stats.nonzero for stats in tensors):
        outcome.sensitivity = max(stats.sensitivity or 0.0 for stats in tensors)
        outcome.blind_share = sum(stats.blind for stats in tensors) / nonzero
    outcome.allowances = sorted({name for stats in tensors for name in stats.allowances})
    if doubts := [stats.doubt.replace("{}", name) for name, stats in by_tensor.items() if stats.doubt]:
        outcome.status, outcome.message = "inconclusive", doubts[0]
    return outcome
