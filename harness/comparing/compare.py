"""`harness.compare`. docs/compare.md describes it."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.comparing import page
from harness.comparing.explaining import explain
from harness.comparing.findings import CHECKS, Findings
from harness.comparing.following import Follower
from harness.comparing.recording import Recording
from harness.comparing.running import Script, progress, record, run
from harness.helpers.saving import PathLike
from harness.model.errors import Refusal, UsageError, listed, users_code
from harness.model.result import Outcome, Result
from harness.model.settings import PRECISIONS
from harness.model.strictness import delivered
from harness.report.files import os_errors_as, require_writable, write_text
from harness.report.text import counted

Train = Callable[[], Any]
REPORT = "report.html"


def compare(train: Train, reference_train: Train, steps: int = 3, *, out: PathLike | None = None) -> Result:
    """Check that two functions train alike: the same gradients, updates and buffers at each of `steps` steps.

    Raises VerificationError if the runs part, and Unproved if they cannot be compared. With `out`, a report is
    written in that folder. docs/compare.md says what a function may do.
    """
    __tracebackhide__ = True
    for name, given in (("train", train), ("reference_train", reference_train)):
        if not callable(given) or isinstance(given, torch.nn.Module):
            raise UsageError(
                f"{name} must be a function that builds a model and trains it, not a {type(given).__name__}"
            )
    if type(steps) is not int or steps < 1:
        raise UsageError(f"steps must be a whole number, 1 or more, not {steps!r}")
    return delivered(verdict(train, reference_train, steps, None if out is None else Path(out)), strict=True)


def verdict(train: Train, reference: Train, steps: int, out: Path | None) -> Result:
    started, report = time.monotonic(), out and out.absolute() / REPORT
    if report:
        require_writable(report.parent, f"cannot write in {out}")
        # If a run crashes, an earlier report must not pass for this one's.
        with os_errors_as(f"cannot write in {out}"):
            report.unlink(missing_ok=True)
    names = [str(x) if isinstance(x, Script) else getattr(x, "__name__", "train") for x in (train, reference)]
    result = Result(" against ".join(names), "compare", "", "", "torch", "", "passed")
    with tempfile.TemporaryDirectory(prefix="harness-compare-") as folder:
        findings = _compared(train, reference, steps, Path(folder), result)
    result.seconds = time.monotonic() - started
    if report:
        write_text(report, page.render(result, findings))
    return result


def _compared(train: Train, reference: Train, steps: int, folder: Path, result: Result) -> Findings:
    control = None
    if not isinstance(train, Script):
        # Fused attention hides the intermediate results whose rounding is to be imitated.
        with sdpa_kernel(SDPBackend.MATH):
            control = record(
                reference, folder / "control", 1, "trying the reference", last=0, keeps="gradients"
            )
    recording = record(train, folder / "run", steps, "recording the run")
    with progress("comparing with the reference", steps) as on_step, sdpa_kernel(SDPBackend.MATH):
        follower = Follower(recording, control, steps, on_step)
        if recording.rounds:
            run(reference, follower, eager=True)

    def traced() -> Recording | None:
        """The verdict stands even if the run cannot be had again."""
        try:
            with users_code():
                again = record(
                    train, folder / "trace", steps, "locating", last=follower.round, keeps="modules"
                )
        except Refusal:
            return None
        return again if len(again.rounds) > follower.round else None

    findings = follower.findings
    _summarise(findings, result)
    explained = explain(follower, recording, traced) if findings.parting else findings.incomparable
    if isinstance(explained, str):
        findings.incomparable = explained
    if explained and not isinstance(explained, str):
        result.fail(explained)
    elif (
        why := findings.incomparable
        or _too_few(recording, follower, steps)
        or "\n".join(findings.shortfalls())
    ):
        result.status, result.message = "inconclusive", why
        result.checks = {name: check for name, check in result.checks.items() if check.status == "passed"}
    else:
        counts = {kind: findings.unproved(kind)[1] for kind in ("update", "value")}  # type: ignore[arg-type]
        what = " and ".join(
            counted(n, noun) for n, noun in zip(counts.values(), ("parameter", "buffer")) if n
        )
        result.message = (
            f"the runs agree for {counted(steps, 'step')}, in {what}, to the rounding of {result.dtype}"
        )
        idle = [pair for pair in follower.pairs if pair.entry.active and pair.entry.own.requires_grad]
        measured = {measure.pair for measure in findings.measures}
        if names := [pair.name for pair in idle if pair not in measured]:
            result.notes.append(f"neither run updated {listed(names)}")
    return findings


def _too_few(recording: Recording, follower: Follower, steps: int) -> str | None:
    for side, taken in (("the run", recording.steps), ("the reference", follower.step)):
        if not taken:
            return f"{side} took no step: no optimizer stepped, and no op wrote a parameter after a backward"
        if taken < steps:
            return (
                f"{side} took only {taken} of the {steps} steps asked for; train for longer, or ask for fewer"
            )
    if follower.round != len(recording.rounds):
        return f"the run makes {len(recording.rounds)} updates in these steps, and the reference {follower.round}"
    return None


def _summarise(findings: Findings, result: Result) -> None:
    result.dtype = next(name for name, roundoff in PRECISIONS.items() if roundoff == findings.roundoff)
    for kind, check in CHECKS.items():
        if not (measures := [measure for measure in findings.measures if measure.kind == kind]):
            continue
        margin = max(measure.margin for measure in measures)
        used = findings.allowances.union(*(measure.stats.allowances for measure in measures))
        telling = [
            measure.stats.sensitivity or 0.0 for measure in measures if measure.stats.could_have_failed
        ]
        failed = findings.parting and CHECKS.get(findings.parting.kind, "updates") == check
        sensitivity = max(telling, default=0.0) or None
        result.checks[check] = Outcome(
            "failed" if failed else "passed", "", margin, sensitivity, allowances=sorted(used)
        )
        if not findings.parting and (names := findings.unproved(kind)[0]):  # type: ignore[arg-type]
            result.notes.append(f"zero, or below the bound, at every step: the {kind} of {listed(names)}")
    if findings.unseen:
        names = list(findings.unseen)
        result.notes.append(
            f"a run leaves no `.grad` on {listed(names)}, so only the updates show those gradients"
        )
    if findings.only_in_run:
        result.notes.append(f"not compared, as only the run has it: {listed(list(findings.only_in_run))}")
