"""Writing a run's four reports as one set."""

import shutil
from operator import methodcaller
from pathlib import Path

from filelock import FileLock

from harness.helpers.saving import write_atomically
from harness.model.errors import UsageError
from harness.report import junit, markdown, page, results_file
from harness.report.overview import Overview
from harness.report.results_file import RunRecord


def write_reports(record: RunRecord, out_dir: Path | str, baseline: RunRecord | None = None) -> None:
    """Replace results.json, junit.xml, summary.md and report.html: all four, or none if the disk is full."""
    overview = Overview(record, baseline)
    texts = {
        "junit.xml": junit.render(overview),
        "summary.md": markdown.render(overview),
        "report.html": page.render(overview),
        results_file.NAME: results_file.render(record),
    }
    folder = Path(out_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".reports.lock"):
            _replace_together(folder, texts)
    except OSError as error:
        raise UsageError(f"cannot write the reports in {folder}: {error.strerror or error}") from None


def _replace_together(folder: Path, texts: dict[str, str]) -> None:
    # Only the lock's holder uses this folder, so one that a killed run left behind is taken over.
    staging = folder / ".reports.tmp"
    staging.mkdir(exist_ok=True)
    try:
        for name, text in texts.items():
            if (folder / name).is_dir():
                raise OSError(f"{name} is a folder")
            write_atomically(staging / name, methodcaller("write", text.encode()))
        for name in texts:
            (staging / name).replace(folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
