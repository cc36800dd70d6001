"""One Result for `harness.check`, from one for each dtype and device."""

from collections.abc import Sequence
from dataclasses import replace

from harness.model.result import Outcome, Result
from harness.model.settings import Settings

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
        f"{label} is {each.status}: {each.message}"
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
        if outcome.status != worst.status and outcome.status in ("unsupported", "skipped"):
            (total.refused if outcome.status == "unsupported" else total.not_checked)[label] = outcome.message
    return total


def accounted_for(result: Result, asked: Settings, has_reference: bool, gradients_marked: bool) -> Result:
    """One dtype's result, with a warning for each check that the caller asked for and that proved nothing."""
    if result.status != "passed":
        return result
    notes, warnings = list(result.notes), list(result.warnings)
    # Of a function that ran, the gradient check is skipped only if nothing is differentiable.
    if (gradient := result.checks.get("gradient")) and gradient.status == "skipped":
        if not has_reference:
            # Outputs that merely agree with the function itself are no verdict.
            return replace(result, status="inconclusive", message=gradient.message)
        if not asked.named:
            (warnings if gradients_marked else notes).append(
                f"only the outputs were checked, as {gradient.message}"
            )
    for name in asked.checks:
        outcome = result.checks.get(name, Outcome("skipped", "it does not apply"))
        if outcome.status != "passed" and (asked.named or name == "second-order"):
            warnings.append(f"{name} was asked for, and is {outcome.status}: {outcome.message}")
    return replace(result, notes=notes, warnings=warnings)
