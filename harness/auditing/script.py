"""Running a user's script under an audit, as `python SCRIPT` would run it."""

import importlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from harness.auditing.audit import Audit
from harness.auditing.choices import Choices
from harness.auditing.recorder import Recorder
from harness.backends.loading import blaming, import_file
from harness.model.errors import UsageError
from harness.process.scripts import Enough, run_as_main
from harness.report.text import printable

_REPORT, _CASES = "report.html", "cases.py"


def audit_script(
    script: Path, arguments: Sequence[str], steps: int | None, out: Path, choices: Choices, strict: bool
) -> int:
    """The exit code."""
    # The script may change the working directory.
    folder = out.absolute()
    running = Audit(choices, None, folder / "failures", strict)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # If the script takes the process down, an earlier run's report must not pass for this one's.
        (folder / _REPORT).unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write in {out}: {error.strerror}") from None
    with _stopping_after(steps, running.recorder) as taken:
        running.start(from_first_op=True)
        try:
            trouble = run_as_main(script, arguments)
        finally:
            running.stop()
    running.cut_short = trouble or ("the script took no optimizer step" if steps and not taken else None)
    result = running.result
    lines = [f"{result.status.upper()} {result.message}"]
    lines += [f"warning: {warning}" for warning in result.warnings if warning not in result.message]
    lines += [f"note: {note}" for note in result.notes[1:]]
    print(printable("\n".join(lines)), flush=True)
    running.save_report(folder / _REPORT)
    running.save_cases(folder / _CASES)
    print(f"wrote {out / _REPORT} and {out / _CASES}")
    return {"passed": 0, "failed": 1}.get(result.status, 2)


def parse_reference(option: str) -> tuple[str, Any]:
    op, _, spec = option.partition("=")
    source, _, name = spec.rpartition(":")
    if not (op and name):
        raise UsageError(f"--reference takes OP=REFERENCE, as in FusedNorm=plain.py:norm, not {option!r}")
    if not source:
        return op, name
    with blaming(f"the reference {spec} does not import"):
        module = import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
        return op, attrgetter(name)(module)


@contextmanager
def _stopping_after(steps: int | None, recorder: Recorder) -> Iterator[Counter[int]]:
    """With several optimizers, all take their last step: the script stops as one begins another."""
    taken = Counter[int]()
    if steps is None:
        yield taken
        return
    made: list[int] = []

    def before(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if taken[id(optimizer)] >= steps and not recorder.watchers.is_rerun:
            raise Enough

    def after(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if recorder.watchers.is_rerun:
            return
        taken[id(optimizer)] += 1
        if all(taken[key] >= steps for key in (*made, id(optimizer))):
            recorder.interceptor.interrupt(Enough())

    def noting(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        made.append(id(optimizer))
        initialize(optimizer, *args, **kwargs)

    initialize = torch.optim.Optimizer.__init__
    with (
        patch.object(torch.optim.Optimizer, "__init__", noting),
        register_optimizer_step_pre_hook(before),
        register_optimizer_step_post_hook(after),
    ):
        yield taken
