"""One Result for a whole audit."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from harness.auditing.call_sites import PHASES
from harness.auditing.nonfinite import Origin
from harness.auditing.recorded import NAME
from harness.auditing.references import BY_PROPERTIES
from harness.auditing.scheduler import Scheduler
from harness.auditing.tally import Entry, total
from harness.auditing.verdicts import NOT_FINITE
from harness.auditing.watchers import Watchers
from harness.model.errors import listed
from harness.model.result import Outcome, Result

_ALSO_WRONG = 8
# A reader expects a pass to rule out an error of this size.
_PLAIN_ERROR = 0.01


def result_of(watchers: Watchers, cut_short: str | None) -> Result:
    """Its warnings are what keeps it from being a pass."""
    scheduler, origin, remarks = watchers.scheduler, watchers.origins.first, watchers.parameters.remarks()
    entries = list(scheduler.entries.values())
    counts = _counts(whole := total(entries))
    result = Result(NAME, "", "", "", NAME, "", "passed", message=counts)
    if scheduler.failures:
        message = "\n".join([*_failure(scheduler, origin), counts, *remarks])
        result = replace(scheduler.failures[0], id=NAME, message=message)
    elif cut_short:
        result.status, result.message = (
            "inconclusive",
            "\n".join([f"{cut_short}; until then, {counts}", *remarks]),
        )
    elif not whole.passed:
        result.status = "inconclusive"
        result.message = f"no call could be judged: {counts}" if entries else "no op was called"
    else:
        result.message = "\n".join([counts, *remarks, *_limits_of_a_pass(scheduler, entries)])
    result.checks, finding = {}, result.finding
    for phase in PHASES:
        if (part := total([entry for entry in entries if entry.phase == phase])).calls:
            result.checks[phase] = Outcome(part.status, _counts(part), part.margin)
            result.checks[phase].finding = finding if part.failed else None
    result.warnings = [*scheduler.ledger.shortfalls(), *scheduler.choices.unused_references()]
    result.notes = [counts, *_not_judged(entries), *scheduler.choices.unused_skips()]
    if origin and origin.harmful:
        result.warnings.insert(0, f"{origin}; mend that, or {scheduler.choices.leniency}")
    elif origin:
        result.notes.append(str(origin))
    return result


def _counts(whole: Entry) -> str:
    rest = "".join(f", {part}" for part in whole.others)
    return f"{whole.judged:,} of {whole.calls:,} calls judged{rest}"


def _failure(scheduler: Scheduler, origin: Origin | None) -> list[str]:
    others = scheduler.wrong[1:]
    lines = [scheduler.failures[0].message]
    lines += [f"also wrong: {entry.heading}" for entry in others[:_ALSO_WRONG]]
    if len(others) > _ALSO_WRONG:
        lines.append(f"and {len(others) - _ALSO_WRONG} more")
    return [*lines, str(origin)] if origin and origin.harmful else lines


def _limits_of_a_pass(scheduler: Scheduler, entries: Sequence[Entry]) -> list[str]:
    lines = []
    if alone := list(dict.fromkeys(entry.op for entry in entries if entry.lacks_reference)):
        lines.append(
            f"the forward of {listed(alone)} had no reference, so the most that is known is that the "
            f"backward is its derivative; {scheduler.choices.supply(alone[0])}"
        )
    # One generator serves all calls of an op, so its largest draw says the most.
    sharpest: dict[str, float] = {}
    for entry in entries:
        if BY_PROPERTIES in entry.references and entry.sensitivity:
            sharpest[entry.op] = min(entry.sensitivity, sharpest.get(entry.op, entry.sensitivity))
    for op, error in sharpest.items():
        if error >= 1:
            lines.append(f"{op} drew too few numbers to show more than that they are in range")
        elif error > _PLAIN_ERROR:
            lines.append(f"{op} drew enough numbers to catch an error of {error:.0%}, and no smaller one")
    return lines


def _not_judged(entries: Sequence[Entry]) -> list[str]:
    reasons = Counter[tuple[str, str]]()
    for entry in entries:
        for why, count in entry.not_judged.items():
            # One NaN soon reaches every op.
            what = "ops after a NaN or an infinity" if why == NOT_FINITE else f"{entry.op}, {entry.phase}"
            reasons[what, f"not judged, as {why}"] += count
        if entry.inconclusive and not entry.failed:
            reasons[f"{entry.op}, {entry.phase}", f"inconclusive, as {entry.message}"] += entry.inconclusive
    return [
        f"{what}: {count:,} call{'s' if count > 1 else ''} {why}" for (what, why), count in reasons.items()
    ]
