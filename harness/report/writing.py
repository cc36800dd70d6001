"""Writing a run's four reports as one set."""

import shutil
from contextlib import suppress
from operator import methodcaller
from pathlib import Path

from filelock import FileLock

from harness.helpers.saving import write_atomically
from harness.report import junit, markdown, page, results_file
from harness.report.files import os_errors_as
from harness.report.overview import Overview

NAMES = ("junit.xml", "summary.md", "report.html", results_file.NAME)
_SET_ASIDE = ".previous.{}"


def set_aside(folder: Path) -> None:
    """Hide the last run's reports until new ones replace them. Renaming works on a full disk too."""
    for name in NAMES:
        if (folder / name).is_file():
            with suppress(OSError):
                (folder / name).replace(folder / _SET_ASIDE.format(name))


def write_reports(overview: Overview, folder: Path, started_in: Path | None = None) -> None:
    """Replace results.json, junit.xml, summary.md and report.html: all four, or none if the disk is full."""
    texts = {
        "junit.xml": junit.render(overview),
        "summary.md": markdown.render(overview),
        "report.html": page.render(overview, str(started_in or Path.cwd())),
        results_file.NAME: results_file.render(overview.record),
    }
    with os_errors_as(f"cannot write the reports in {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".reports.lock"):
            _replace_together(folder, texts)


def _replace_together(folder: Path, texts: dict[str, str]) -> None:
    # Only the lock's holder uses this folder, so one that a killed run left behind is taken over.
    staging = folder / ".reports.tmp"
    staging.mkdir(exist_ok=True)
    try:
        for name, text in texts.items():
            if (folder / name).is_dir():
                raise OSError(f"{name} is a folder")
            write_atomically(staging / name, methodcaller("write", text.encode(errors="backslashreplace")))
        for name in texts:
            (staging / name).replace(folder / name)
            (folder / _SET_ASIDE.format(name)).unlink(missing_ok=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
