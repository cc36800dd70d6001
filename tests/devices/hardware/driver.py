"""One part of a run: the unfinished steps in order, until the time is up. Then the report."""

import hashlib
import json
import os
import resource
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.devices.hardware.environment import ROOT, CannotStart
from tests.devices.hardware.steps import Outcome, Settings, Step

# How long a step that is cut off may take to save its state.
GRACE_SECONDS = 30
_SOURCES = ("harness", "cases", "gradient_harness_plugin", "tests", "examples")
_DESCRIBE = """
import platform, sys, torch

if sys.argv[1].startswith("toy"):
    import tests.devices.toy
device = torch.device(sys.argv[1])
if device.type == "cuda" and not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no CUDA device")
torch.ones(1, device=device).item()
name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
print(f"{name}, torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}")
"""


def describe(python: Path, device: str) -> str:
    """The hardware and the versions."""
    done = subprocess.run([python, "-c", _DESCRIBE, device], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise CannotStart(done.stderr.strip() or f"the first use of {device} crashed")
    return done.stdout.strip().splitlines()[-1]


def code_digest(selection: Sequence[str]) -> str:
    """Of the checkout, and of any file that an argument names, such as known issues."""
    files = [path for name in _SOURCES for end in ("py", "toml") for path in (ROOT / name).rglob(f"*.{end}")]
    named = [ROOT / word.rpartition("=")[2].partition(":")[0] for word in selection]
    digest = hashlib.sha256()
    for path in [*sorted(files), *filter(Path.is_file, named)]:
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:12]


@dataclass
class Run:
    python: Path
    out: Path
    settings: Settings
    steps: Sequence[Step]
    # What was tested. Results of anything else are never mixed in.
    subject: dict[str, str]

    def __post_init__(self) -> None:
        self._file = self.out / "state.json"
        stored = json.loads(self._file.read_text()) if self._file.exists() else {"steps": {}}
        self._stored_subject = stored.get("subject")
        # By step: its last exit code, or None if it was cut off; and its seconds so far.
        self._records = stored["steps"]

    def part(self, is_over: Callable[[], bool], only: Sequence[str] = (), fresh: bool = False) -> int:
        """Returns 0 if every step has passed, 1 if anything has failed, and otherwise 2."""
        if fresh or self._stored_subject != self.subject:
            self._start_afresh()
        self._save()
        for step in self.steps:
            if step.name in (only or [step.name]) and not self._outcome(step).is_finished and not is_over():
                print(
                    f"{step.name}: running; its output goes to {self.out / step.name / 'log.txt'}", flush=True
                )
                self._run(step, is_over)
                self._save()
                print(self._line(step), flush=True)
        code, verdict = self._verdict()
        print("", *map(self._line, self.steps), verdict, f"The report is {self.out / 'report.md'}", sep="\n")
        return code

    def _start_afresh(self) -> None:
        if before := self._stored_subject:
            changed = [key for key, value in self.subject.items() if before.get(key) != value]
            print(f"Starting afresh{': changed are the ' * bool(changed)}{', '.join(changed)}.", flush=True)
        for step in self.steps:
            if (folder := self.out / step.name).exists():
                if not before:
                    raise CannotStart(f"{folder} is not from a run with this folder's state.json: remove it")
                shutil.rmtree(folder)
        self._stored_subject, self._records = self.subject, {}

    def _run(self, step: Step, is_over: Callable[[], bool]) -> None:
        (folder := self.out / step.name).mkdir(exist_ok=True)
        record = self._records.setdefault(step.name, {"seconds": 0, "cpu_seconds": 0})
        record["code"] = None
        self._save()
        started, cpu_before = time.monotonic(), _cpu_seconds()
        with (folder / "log.txt").open("a") as log:
            process = subprocess.Popen(
                [self.python, *step.start(folder, self.settings)],
                cwd=ROOT,
                env=_variables(self.settings.device),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        record["code"] = _wait(process, is_over)
        record["seconds"] += time.monotonic() - started
        record["cpu_seconds"] += _cpu_seconds() - cpu_before

    def _outcome(self, step: Step) -> Outcome:
        code, log = self._records.get(step.name, {}).get("code"), self.out / step.name / "log.txt"
        outcome = step.outcome(self.out / step.name, code)
        if code is not None and not outcome.is_finished and log.exists():
            ending = log.read_text(errors="replace")[-3000:].strip()
            outcome.details = f"It stopped with exit code {code}:\n\n```\n{ending}\n```\n\n{outcome.details}"
            outcome.status = "failed" if outcome.status == "failed" else "broke down"
        return outcome

    def _line(self, step: Step) -> str:
        outcome = self._outcome(step)
        return f"{step.name}: {_status(outcome)}; {_counts(outcome)}"

    def _verdict(self) -> tuple[int, str]:
        outcomes = {step.name: self._outcome(step) for step in self.steps}
        failed = [name for name, outcome in outcomes.items() if outcome.status == "failed"]
        unproved = [
            name for name, outcome in outcomes.items() if outcome.status in ("unproved", "broke down")
        ]
        left = [name for name, outcome in outcomes.items() if not outcome.is_finished]
        sentences = [
            f"{words}: {', '.join(names)}."
            for words, names in (("FAILED", failed), ("UNPROVED", unproved), ("UNFINISHED", left))
            if names
        ]
        sentences += ["Run the same command again to go on."] * bool(left)
        return (1 if failed else 2, " ".join(sentences)) if sentences else (0, "PASSED: every step.")

    def _save(self) -> None:
        self.out.mkdir(parents=True, exist_ok=True)
        _replace(self._file, json.dumps({"subject": self.subject, "steps": self._records}))
        lines = [f"# The harness on {self.settings.device}", "", self._verdict()[1], ""]
        lines += [f"- {key}: {value}" for key, value in self.subject.items() if value]
        lines += ["", "| step | status | counts | seconds | CPU seconds |", "|---|---|---|---|---|"]
        sections = []
        for step in self.steps:
            outcome, record = self._outcome(step), self._records.get(step.name, {})
            seconds = f"{record.get('seconds', 0):.0f} | {record.get('cpu_seconds', 0):.0f}"
            lines.append(f"| {step.name} | {_status(outcome)} | {_counts(outcome)} | {seconds} |")
            sections += ["", f"## {step.name}", "", outcome.details] if outcome.details else []
        _replace(self.out / "report.md", "\n".join([*lines, *sections, ""]))
        self._gather_drafts()

    def _gather_drafts(self) -> None:
        """A later step has the items of an earlier one too, so once it is finished its draft is enough."""
        drafts: list[str] = []
        for step in self.steps:
            if (draft := self.out / step.name / "known.toml").exists():
                header, _, entries = draft.read_text().partition("\n")
                drafts = [header, *([] if self._outcome(step).is_finished else drafts[1:]), entries]
        if drafts:
            _replace(self.out / "draft-known.toml", "\n".join(drafts))
        else:
            (self.out / "draft-known.toml").unlink(missing_ok=True)


def _status(outcome: Outcome) -> str:
    return "failed so far" if outcome.status == "failed" and not outcome.is_finished else outcome.status


def _counts(outcome: Outcome) -> str:
    return ", ".join(f"{count} {status}" for status, count in outcome.counts.most_common()) or "no results"


def _replace(path: Path, text: str) -> None:
    (draft := path.with_name(f".{path.name}.tmp")).write_text(text)
    draft.replace(path)


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _variables(device: str) -> dict[str, str]:
    # The first would select tests, and the second keep Triton off the GPU.
    kept = {
        key: value for key, value in os.environ.items() if key not in ("PYTEST_ADDOPTS", "TRITON_INTERPRET")
    }
    # One thread each, or the workers fight over the cores.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    indexed = device if device == "cpu" or ":" in device else f"{device}:0"
    interpreted = {"TRITON_INTERPRET": "1"} if device == "cpu" else {}
    return kept | threads | interpreted | {"HARNESS_TEST_DEVICE": indexed, "PYTHONUNBUFFERED": "1"}


def _wait(process: subprocess.Popen[bytes], is_over: Callable[[], bool]) -> int | None:
    """Its exit code, or None if it was cut off. None of its workers is left to hold the device."""
    try:
        while not is_over():
            with suppress(subprocess.TimeoutExpired):
                return process.wait(0.2)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return None
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
