"""One Result for a whole audit."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from harness.auditing.judge import Judge
from harness.auditing.nonfinite import Origin
from harness.auditing.places import PHASES
from harness.auditing.recorded import NAME
from harness.auditing.references import BY_PROPERTIES
from harness.auditing.tally import Entry, largest
from harness.auditing.verdicts import NOT_FINITE
from harness.model.errors import listed
from harness.model.result import Outcome, Result

_ALSO_WRONG = 8
# A reader expects a pass to rule out an error of this size.
_PLAIN_ERROR = 0.01


def result_of(judge: Judge, origin: Origin | None, cut_short: str | None) -> Result:
    """Its warnings are what keeps it from being a pass."""
    entries = list(judge.tally.values())
    result = Result(NAME, "", "", "", NAME, "", "passed", message=counts(entries))
    if judge.failures:
        result = replace(
            judge.failures[0], id=NAME, message=_failure(judge, origin, result.message), notes=[]
        )
    elif cut_short:
        result.status, result.message = "inconclusive", f"{cut_short}; until then, {result.message}"
    elif not any(each.passed for each in entries):
        result.status = "inconclusive"
        result.message = f"no call could be judged: {result.message}" if entries else "no op was called"
    else:
        result.message = "\n".join([result.message, *_limits_of_a_pass(judge, entries)])
    phases = {phase: [each for each in entries if each.phase == phase] for phase in PHASES}
    result.checks = {phase: _outcome(own, result) for phase, own in phases.items() if own}
    result.warnings = [*judge.ledger.shortfalls(), *judge.choices.unused_references()]
    result.notes = [counts(entries), *_not_judged(entries), *judge.choices.unused_skips()]
    if origin and origin.harmful:
        result.warnings.insert(0, f"{origin}; mend that, or {judge.choices.leniency}")
    elif origin:
        result.notes.append(str(origin))
    return result


def counts(entries: Sequence[Entry]) -> str:
    calls, judged = sum(each.calls for each in entries), sum(each.judged for each in entries)
    left_out = sum(each.not_judged.total() for each in entries)
    parts = {
        "failed": sum(each.failed for each in entries),
        "inconclusive": sum(each.inconclusive for each in entries),
        "not judged": left_out,
        "repeated a signature": calls - judged - left_out,
    }
    rest = "".join(f", {count:,} {what}" for what, count in parts.items() if count > 0)
    return f"{judged:,} of {calls:,} calls judged{rest}"


def _failure(judge: Judge, origin: Origin | None, total: str) -> str:
    lines = [judge.failures[0].message]
    others = judge.wrong[1:]
    lines += [f"also wrong: {each.heading}" for each in others[:_ALSO_WRONG]]
    lines += [f"and {len(others) - _ALSO_WRONG} more"] * (len(others) > _ALSO_WRONG)
    return "\n".join([*lines, *([str(origin)] if origin and origin.harmful else []), total])


def _limits_of_a_pass(judge: Judge, entries: Sequence[Entry]) -> list[str]:
    lines = []
    if alone := list(dict.fromkeys(each.op for each in entries if each.lacks_reference)):
        lines.append(
            f"the forward of {listed(alone)} had no reference, so the most that is known is that the "
            f"backward is its derivative; {judge.choices.supply(alone[0])}"
        )
    # One generator serves all calls of an op, so its largest draw says the most.
    sharpest: dict[str, float] = {}
    for each in entries:
        if BY_PROPERTIES in each.references and each.sensitivity:
            sharpest[each.op] = min(each.sensitivity, sharpest.get(each.op, each.sensitivity))
    for op, error in sharpest.items():
        if error >= 1:
            lines.append(f"{op} drew too few numbers to show more than that they are in range")
        elif error > _PLAIN_ERROR:
            lines.append(f"{op} drew enough numbers to catch an error of {error:.0%}, and no smaller one")
    return lines


def _outcome(entries: Sequence[Entry], result: Result) -> Outcome:
    statuses = {each.status for each in entries}
    status = next(each for each in ("failed", "passed", "inconclusive", "skipped") if each in statuses)
    outcome = Outcome(status, counts(entries), largest(*(each.margin for each in entries)))
    outcome.finding = result.finding if status == "failed" else None
    return outcome


def _not_judged(entries: Sequence[Entry]) -> list[str]:
    reasons = Counter[tuple[str, str]]()
    for each in entries:
        for why, count in each.not_judged.items():
            # One NaN soon reaches every op.
            what = "ops after a NaN or an infinity" if why == NOT_FINITE else f"{each.op}, {each.phase}"
            reasons[what, f"not judged, as {why}"] += count
        if each.inconclusive and not each.failed:
            reasons[f"{each.op}, {each.phase}", f"inconclusive, as {each.message}"] += each.inconclusive
    return [f"{what}: {count:,} call{'s' * (count > 1)} {why}" for (what, why), count in reasons.items()]
