"""`harness.compare`. docs/compare.md describes it."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.adapters.torch.flat_function import name_of
from harness.comparing import page
from harness.comparing.explaining import explain
from harness.comparing.following import Follower
from harness.comparing.recording import Recording
from harness.comparing.running import Script, progress, record, run
from harness.comparing.summary import result_of
from harness.helpers.saving import PathLike
from harness.model.errors import Refusal, UsageError, users_code
from harness.model.result import Result
from harness.model.strictness import delivered
from harness.report.files import os_errors_as, require_writable, write_text

Train = Callable[[], Any]
REPORT = "report.html"


def compare(train: Train, reference_train: Train, steps: int = 3, *, out: PathLike | None = None) -> Result:
    """Check that two functions train alike: the same gradients, updates and buffers at each step.

    Raises VerificationError if the runs part, and Unproved if they cannot be compared.

    Args:
        train: Builds a model, its data and an optimizer, and loops. It is called with no arguments, up to
            twice, from the same seed as the reference.
        reference_train: The run that you trust, in the same form.
        steps: Each is stopped after this many optimizer steps.
        out: A folder for `report.html`.
    """
    __tracebackhide__ = True
    for name, given in (("train", train), ("reference_train", reference_train)):
        if not callable(given) or isinstance(given, torch.nn.Module):
            kind = type(given).__name__
            raise UsageError(f"{name} must be a function that builds a model and trains it, not a {kind}")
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
    with tempfile.TemporaryDirectory(prefix="harness-compare-") as name:
        folder = Path(name)
        recording, follower = _followed(train, reference, steps, folder)
        parted = follower.findings.parting
        failure = explain(follower, recording, _traced(train, follower, folder)) if parted else None
    title = " against ".join(str(x) if isinstance(x, Script) else name_of(x) for x in (train, reference))
    result = result_of(title, follower, recording, failure)
    result.seconds = time.monotonic() - started
    if report:
        write_text(report, page.render(result, follower.findings))
    return result


def _followed(train: Train, reference: Train, steps: int, folder: Path) -> tuple[Recording, Follower]:
    """The reference's attention is unfused, or its intermediate results could not be given errors."""
    control = None
    if not isinstance(train, Script):
        with sdpa_kernel(SDPBackend.MATH):
            control = record(
                reference, folder / "control", 1, "trying the reference", last=0, keeps="gradients"
            )
    recording = record(train, folder / "run", steps, "recording the run")
    with progress("comparing with the reference", steps) as on_step, sdpa_kernel(SDPBackend.MATH):
        follower = Follower(recording, control, steps, on_step)
        if recording.rounds:
            run(reference, follower, eager=True)
    return recording, follower


def _traced(train: Train, follower: Follower, folder: Path) -> Callable[[], Recording | None]:
    def run_again() -> Recording | None:
        """The verdict stands even if the run cannot be had again."""
        last = follower.round
        try:
            with users_code():
                again = record(
                    train, folder / "trace", follower.steps, "locating", last=last, keeps="modules"
                )
        except Refusal:
            return None
        return again if len(again.rounds) > last else None

    return run_again
