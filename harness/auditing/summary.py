"""One Result for a whole audit."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from harness.auditing.judge import SKIPPED, Judge
from harness.auditing.nonfinite import NOT_FINITE, Origin
from harness.auditing.places import PHASES
from harness.auditing.recorded import NAME
from harness.auditing.tally import Entry, largest
from harness.auditing.units import NO_REFERENCE
from harness.model.result import Outcome, Result

_ALSO_WRONG = 8


def result_of(judge: Judge, origin: Origin | None, cut_short: str | None) -> Result:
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
    elif origin and origin.spread and _hidden_by_nan(entries):
        result.status, result.message = "inconclusive", f"{origin}\nno call was found wrong: {result.message}"
    phases = {phase: [each for each in entries if each.phase == phase] for phase in PHASES}
    result.checks = {phase: _outcome(own, result) for phase, own in phases.items() if own}
    result.warnings, result.notes = _gaps(entries)
    result.warnings += judge.choices.unused()
    result.notes.insert(0, counts(entries))
    if origin:
        if origin.spread:
            result.warnings.insert(0, str(origin))
        else:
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
    return "\n".join([*lines, *([str(origin)] if origin and origin.spread else []), total])


def _outcome(entries: Sequence[Entry], result: Result) -> Outcome:
    statuses = {each.status for each in entries}
    status = next(each for each in ("failed", "passed", "inconclusive", "skipped") if each in statuses)
    outcome = Outcome(status, counts(entries), largest(*(each.margin for each in entries)))
    outcome.finding = result.finding if status == "failed" else None
    return outcome


def _gaps(entries: Sequence[Entry]) -> tuple[list[str], list[str]]:
    """Warnings for the ops of which nothing is known in a phase, and notes for the other calls left open."""
    reasons: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for each in entries:
        own = reasons[each.op, each.phase]
        own.update(
            {f"not judged, as {why}": count for why, count in each.not_judged.items() if why != NOT_FINITE}
        )
        if each.inconclusive and not each.failed:
            own[f"inconclusive, as {each.message}"] += each.inconclusive
    known = _known(entries)
    warnings: list[str] = []
    notes: list[str] = []
    for (op, phase), own in reasons.items():
        for why, count in own.items():
            # Without a reference, all that can be asked of a unit is that its backward fits its forward.
            expected = why.endswith(SKIPPED) or (why.endswith(NO_REFERENCE) and (op, "backward") in known)
            text = f"{op}, {phase}: {_calls(count)} {why}"
            (notes if expected or (op, phase) in known else warnings).append(text)
    # One NaN soon reaches every op.
    if spoilt := {each.op for each in entries if each.not_judged[NOT_FINITE]}:
        count = sum(each.not_judged[NOT_FINITE] for each in entries)
        ops = spoilt.pop() if len(spoilt) == 1 else f"{len(spoilt)} ops"
        text = f"{ops}: {_calls(count)} not judged, as {NOT_FINITE}"
        (warnings if _hidden_by_nan(entries) else notes).append(text)
    return warnings, notes


def _known(entries: Sequence[Entry]) -> set[tuple[str, str]]:
    return {(each.op, each.phase) for each in entries if each.passed or each.failed}


def _hidden_by_nan(entries: Sequence[Entry]) -> bool:
    """Whether nothing is known of some op in some phase, because its inputs were not finite."""
    known = _known(entries)
    return any(each.not_judged[NOT_FINITE] and (each.op, each.phase) not in known for each in entries)


def _calls(count: int) -> str:
    return f"{count:,} call{'s' * (count > 1)}"
