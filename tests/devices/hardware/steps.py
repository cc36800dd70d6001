"""What is run, in which order, and how each step's verdict is read from the files that it left."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

# The seconds after which a test or an item counts as hung. It is well below those of a part.
HUNG = 180
# The machine's own pytest plugins are left out, as they may not load, or may reorder tests.
_PLUGINS = ("--disable-plugin-autoload", "-pgradient_harness_plugin", "-pxdist", "-ptimeout")
_GRAVITY = ("passed", "skipped", "failed")


@dataclass(frozen=True)
class Settings:
    device: str
    workers: int
    # Further arguments of `harness run`.
    selection: tuple[str, ...] = ()


@dataclass
class Outcome:
    # passed, failed, unproved (it ended, and something did not run) or unfinished
    status: str
    is_finished: bool
    counts: Counter[str] = field(default_factory=Counter)
    # Markdown for the report.
    details: str = ""


def read_journal(path: Path) -> tuple[set[str], dict[str, dict[str, str]]]:
    """The ids that were collected, and the gravest entry of each test that has one."""
    collected: set[str] = set()
    entries: dict[str, dict[str, str]] = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        with suppress(json.JSONDecodeError):
            entry = json.loads(line)
            collected.update(entry.get("collected", ()))
            if "id" in entry:
                earlier = entries.get(entry["id"], entry)
                entries[entry["id"]] = max(earlier, entry, key=lambda e: _GRAVITY.index(e["outcome"]))
    return collected, entries


def _shortened(text: str) -> str:
    return text if len(text) <= 4000 else f"{text[:3000]}\n... (the log has all of it) ...\n{text[-1000:]}"


@dataclass(frozen=True)
class Tests:
    name: str
    arguments: tuple[str, ...]
    # Whether it holds tests that only the stand-in can run.
    may_skip: bool = False
    # Workers beyond the number of its tests would only import torch.
    most_workers: int = 64

    def start(self, folder: Path, settings: Settings) -> list[str]:
        """The interpreter's arguments."""
        return [
            *("-m", "pytest", *_PLUGINS, "-pno:cacheprovider", "-ptests.devices.hardware.journal"),
            *(f"--journal={folder / 'journal.jsonl'}", f"-n{min(settings.workers, self.most_workers)}"),
            *("--max-worker-restart=1000", f"--timeout={HUNG}", "--timeout-method=thread"),
            # The stack of a hung test reaches the log before its worker is ended.
            *(f"-ofaulthandler_timeout={HUNG - 10}", "-q", "--tb=short", *self.arguments),
        ]

    def outcome(self, folder: Path, code: int | None) -> Outcome:
        collected, entries = read_journal(folder / "journal.jsonl")
        counts = Counter(entry["outcome"] for entry in entries.values())
        counts += Counter({"not run": len(collected - entries.keys())})
        # 5 is for no tests, as when the last part was cut off after its last one.
        is_finished = code in (0, 1, 5) and bool(entries) and not counts["not run"]
        if counts["failed"]:
            status = "failed"
        elif not is_finished:
            status = "unfinished"
        else:
            status = "passed" if counts["passed"] and (self.may_skip or not counts["skipped"]) else "unproved"
        reasons = Counter(entry["text"] for entry in entries.values() if entry["outcome"] == "skipped")
        details = [f"- {count} skipped: {why.removeprefix('Skipped: ')}" for why, count in reasons.items()]
        for id, entry in entries.items():
            if entry["outcome"] == "failed":
                details.append(f"\n`{id}` failed:\n\n```\n{_shortened(entry['text'])}\n```")
        return Outcome(status, is_finished, counts, "\n".join(details))


@dataclass(frozen=True)
class Catalogue:
    name: str
    level: str
    pytest_arguments: tuple[str, ...] = ()

    def start(self, folder: Path, settings: Settings) -> list[str]:
        # A resumed run drafts from all its results, and would add to the narrower entries of the last part.
        (draft := folder / "known.toml").unlink(missing_ok=True)
        is_stand_in = settings.device.startswith("toy") and "--backend" not in settings.selection
        return [
            *("-m", "harness", "run", "--device", settings.device, "--level", self.level, "--resume"),
            *(("--backend", "tests/devices/backends.py:Stock") if is_stand_in else ()),
            *("-n", str(settings.workers), "--timeout", str(HUNG), "--out", str(folder)),
            *("--draft-known", str(draft), *settings.selection),
            *(
                ("--", *_PLUGINS, "-pno:cacheprovider", *self.pytest_arguments)
                if self.pytest_arguments
                else ()
            ),
        ]

    def outcome(self, folder: Path, code: int | None) -> Outcome:
        if not (folder / "results.json").exists() or not (folder / "summary.md").exists():
            return Outcome("unfinished", is_finished=False)
        record = json.loads((folder / "results.json").read_text())
        counts = Counter(result["status"] for result in record["results"])
        is_finished = code in (0, 1, 2) and not record["partial"]
        if counts["failed"] or counts["crashed"] or code == 1:
            status = "failed"
        else:
            status = "unfinished" if not is_finished else "passed" if code == 0 else "unproved"
        summary = f"\n{(folder / 'summary.md').read_text()}".replace("\n#", "\n###")
        return Outcome(status, is_finished, counts, summary.strip())


Step = Tests | Catalogue

_ON_DEVICE = "tests/devices/on_device"
# The most telling come first. The two long ones are last, so that they cannot crowd those out.
STEPS: tuple[Step, ...] = (
    Tests("device-tests", (_ON_DEVICE, f"--ignore={_ON_DEVICE}/test_zoo.py"), may_skip=True),
    Catalogue("every-op", "quick", ("-ptests.devices.hardware.first_cases", "-mfirst_case")),
    Tests("entry-points", ("tests/devices/hardware/entry_points.py",), most_workers=8),
    Tests("zoo", (f"{_ON_DEVICE}/test_zoo.py",)),
    Catalogue("catalogue", "standard"),
)
