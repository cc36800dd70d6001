"""`harness.audit`. docs/audit.md describes it."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch

from harness.auditing import page, summary
from harness.auditing.call_sites import CallSites
from harness.auditing.choices import Choices
from harness.auditing.reach import forget_addresses
from harness.auditing.recorder import Recorder
from harness.auditing.scheduler import Scheduler
from harness.auditing.tally import Entry
from harness.helpers.saving import PathLike
from harness.model import strictness
from harness.model.errors import UsageError
from harness.model.result import Result
from harness.reference import catalogue_ops
from harness.report.files import write_text


def audit(
    model: torch.nn.Module | None = None,
    *,
    references: Mapping[Any, Any] | None = None,
    skip: Iterable[Any] = (),
    error_dir: PathLike | None = None,
    calls: int | str | None = None,
    strict: bool = True,
) -> "Audit":
    """Judge every op that runs in the `with` block, on its own inputs, and leave the step as it would be.

    Leaving the block raises VerificationError if a call was wrong, and Unproved if one could not be
    compared.

    Args:
        model: Gives modules their names. Without it they are named from the outermost module that runs.
        references: From an `autograd.Function`, a custom op, or the name of one or of a Triton kernel, to
            a plain torch function of the same arguments or a catalogue op.
        skip: Ops, Functions and modules to leave out, or their names, or a name that Unproved gives. A
            module takes its submodules with it.
        error_dir: Where to save failures. By default nothing is written.
        calls: How many calls of each signature to judge in each module and phase: a number or `"all"`. By
            default 3 of an ATen op, and all of custom code, compiled regions and collectives.
        strict: False gives a warning in place of Unproved.
    """
    if not isinstance(model, torch.nn.Module | None):
        raise UsageError(f"the first argument must be the model, an nn.Module, not a {type(model).__name__}")
    return Audit(Choices(references, skip, calls), model, error_dir, strict)


class Audit:
    """What `harness.audit` returns: a context manager that holds the findings."""

    _running = False

    def __init__(
        self, choices: Choices, model: torch.nn.Module | None, error_dir: PathLike | None, strict: bool
    ) -> None:
        self._scheduler, self._strict = Scheduler(choices, CallSites(model), error_dir), strict
        self.recorder = Recorder(self._scheduler)
        self._stack: ExitStack | None = None
        # Why the step did not run to its end.
        self.cut_short: str | None = None

    def __enter__(self) -> Self:
        return self.start(from_first_op=False)

    def start(self, from_first_op: bool) -> Self:
        if Audit._running or self._stack is not None:
            raise UsageError("another audit is running" if Audit._running else "an audit can be entered once")
        # The step may be in the middle of an import when its first op is judged.
        catalogue_ops()
        forget_addresses()
        with ExitStack() as stack:
            for context in (closing(self._scheduler), self.recorder.interceptor.patches, self.recorder):
                stack.enter_context(context)
            self.recorder.watchers.watch_steps(stack)
            if not from_first_op:
                self.recorder.interceptor.patch_torch()
            self._stack = stack.pop_all()
        Audit._running = True
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        __tracebackhide__ = True
        self.stop(finished=error is None)
        self.cut_short = None if error is None else f"the block raised {type(error).__name__}"
        result = self._findings
        if error is not None and not (isinstance(error, Exception) and result.status == "failed"):
            if (origin := self.recorder.watchers.origins.first) and origin.harmful:
                error.add_note(f"harness.audit: {origin}")
            return
        if self._scheduler.usage_error and result.status != "failed":
            raise self._scheduler.usage_error
        for unused in self._scheduler.choices.unused_skips():
            warnings.warn(f"audit: {unused}", stacklevel=2)
        strictness.delivered(result, self._strict)

    def stop(self, finished: bool = True) -> None:
        """Stop recording, and raise nothing."""
        assert self._stack is not None
        Audit._running = False
        with self._stack:
            self.recorder.watchers.close(finished)

    @property
    def _findings(self) -> Result:
        return summary.result_of(self.recorder.watchers, self.cut_short)

    @property
    def result(self) -> Result:
        """The verdict on the calls so far. Its checks are the phases."""
        result = self._findings
        if result.status == "passed" and result.warnings and (self._strict or strictness.everywhere):
            result.status, result.message = "inconclusive", "\n".join([*result.warnings, result.message])
        return result

    @property
    def entries(self) -> list[Entry]:
        """One for each `module`, `phase` and `op`, with its `status`, `calls`, `judged`, `references`,
        `margin` and `sensitivity`."""
        return list(self._scheduler.entries.values())

    def save_report(self, path: PathLike) -> None:
        """Write the module tree, with what was judged and how close it came, as one HTML file."""
        remarks = self.recorder.watchers.parameters.remarks(in_full=True)
        write_text(Path(path), page.render(self.result, remarks, self._scheduler))

    def save_cases(self, path: PathLike) -> None:
        """Write the signatures that were seen as a case file for `harness run`."""
        write_text(Path(path), self.recorder.watchers.signatures.render())
