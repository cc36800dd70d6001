"""From evidence to an Outcome, and to the words of a failure."""

from collections.abc import Sequence

import numpy as np

from harness.backends.protocol import Backend
from harness.judge.elements import Proof
from harness.model.errors import Fault, one_line
from harness.model.finding import Finding, Mismatch, Sample
from harness.model.result import Outcome


def failure(
    sample: Sample, headline: str, mismatches: Sequence[Mismatch] = (), lines: Sequence[str] = ()
) -> Outcome:
    sample, mismatches = sample.on_host(), [each.on_host() for each in mismatches]
    text = [f"{headline} {sample.detail}".rstrip(), *lines]
    if sample.variant:
        text.append(f'found by the {sample.check} check, in its variant "{sample.variant}"')
    return Outcome("failed", "\n  ".join(text), finding=Finding(sample, headline, mismatches, lines))


def wrong_values(sample: Sample, mismatches: Sequence[Mismatch], more: Sequence[str] = ()) -> Outcome:
    mismatches = [each.on_host() for each in mismatches]
    first = mismatches[0]
    lines = [f"{np.count_nonzero(first.wrong)} of {first.wrong.size} elements", worst_element(first), *more]
    if mismatches[1:]:
        lines.append(f"also wrong: {', '.join(each.subject for each in mismatches[1:7])}")
    return failure(sample, f"{first.subject} is wrong", mismatches, lines)


def worst_element(mismatch: Mismatch) -> str:
    places = np.flatnonzero(mismatch.wrong)
    actual, expected, bound = (
        np.ravel(each)[places] for each in (mismatch.actual, mismatch.expected, mismatch.bound)
    )
    shares = np.abs(actual * 1.0 - expected) / np.where(bound > 0, bound, 1.0)
    worst = int(np.argmax(np.where(np.isnan(shares), np.inf, shares)))
    index = [int(each) for each in np.unravel_index(places[worst], np.shape(mismatch.wrong))]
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
        return failure(sample, headline, lines=lines)
    policy = sample.policy
    may_refuse = policy.forward_may_refuse if stage == "forward" else policy.backward_may_refuse
    if (sample.variant and may_refuse) or (policy.may_be_unimplemented and backend.is_unsupported(error)):
        return Outcome("unsupported", one_line(error))
    return failure(sample, f"the {stage} raised {one_line(error)}")


def proven(proofs: dict[str, Proof]) -> Outcome:
    """The outcome for tensors, by name, that are all within their bounds."""
    outcome = Outcome("passed", margin=max((each.margin for each in proofs.values()), default=0.0))
    if nonzero := sum(each.nonzero for each in proofs.values()):
        outcome.sensitivity = max(each.sensitivity or 0.0 for each in proofs.values())
        outcome.blind_share = sum(each.blind for each in proofs.values()) / nonzero
    outcome.allowances = sorted({name for each in proofs.values() for name in each.allowances})
    if doubts := [each.doubt.replace("{}", name) for name, each in proofs.items() if each.doubt]:
        outcome.status, outcome.message = "inconclusive", doubts[0]
    return outcome
