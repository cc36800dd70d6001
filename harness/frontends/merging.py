"""One Result for `harness.check`, from one for each dtype and device."""

from collections.abc import Sequence
from dataclasses import replace

from harness.model.result import Outcome, Result

_WORST_FIRST = ("failed", "inconclusive", "passed", "unsupported", "skipped")


def merged(results: Sequence[Result]) -> Result:
    """Its status is "failed", "inconclusive" or "passed". A refused dtype gets a warning."""
    worst = min(results, key=lambda each: _WORST_FIRST.index(each.status))
    status = worst.status if worst.status in ("failed", "passed") else "inconclusive"
    if len(results) == 1 or status == "failed":
        return replace(worst, status=status)
    labelled = {f"{each.dtype} on {each.device}": each for each in results}
    notes = [note for each in results for note in each.notes]
    warnings = [warning for each in results for warning in each.warnings]
    warnings += [
        f"{label} is {each.status}: {each.message}; leave it out of dtypes or devices"
        for label, each in labelled.items()
        if each.status != "passed" and each is not worst
    ]
    names = dict.fromkeys(name for each in results for name in each.checks)
    checks = {
        name: _outcome({label: each.checks[name] for label, each in labelled.items() if name in each.checks})
        for name in names
    }
    dtype, device = (
        ",".join(dict.fromkeys(getattr(each, key) for each in results)) for key in ("dtype", "device")
    )
    return replace(
        worst,
        id=f"{worst.op}-{dtype}-{device}",
        dtype=dtype,
        device=device,
        status=status,
        checks=checks,
        notes=list(dict.fromkeys(notes)),
        warnings=list(dict.fromkeys(warnings)),
    )


def _outcome(outcomes: dict[str, Outcome]) -> Outcome:
    worst = min(outcomes.values(), key=lambda each: _WORST_FIRST.index(each.status))
    total = Outcome(worst.status, worst.message)
    total.allowances = sorted({name for each in outcomes.values() for name in each.allowances})
    for label, outcome in outcomes.items():
        for figure in ("margin", "sensitivity", "blind_share"):
            figures = [getattr(each, figure) for each in (total, outcome)]
            setattr(total, figure, max((each for each in figures if each is not None), default=None))
        total.refused |= {f"{name}, in {label}": why for name, why in outcome.refused.items()}
        total.not_checked |= {f"{name}, in {label}": why for name, why in outcome.not_checked.items()}
        total.excused |= {f"{name}, in {label}": why for name, why in outcome.excused.items()}
        if outcome.status != worst.status and outcome.status in ("unsupported", "skipped"):
            (total.refused if outcome.status == "unsupported" else total.not_checked)[label] = outcome.message
    return total
