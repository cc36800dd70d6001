"""A bench run, from its options to its exit code."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from harness.backends.loading import load_backend
from harness.backends.protocol import Backend
from harness.backends.self_check import self_check
from harness.bench import output
from harness.bench.jobs import Bench
from harness.bench.passes import keeps_tensors
from harness.bench.selection import select
from harness.bench.timing import run_steps
from harness.model.dtypes import dtype_named
from harness.model.errors import UsageError
from harness.report.files import require_writable
from harness.report.results_file import platform_versions
from harness.report.text import counted

INTERRUPTED = 130


def run_bench(
    spec: str,
    ops: Sequence[str],
    dtypes: Sequence[str],
    device: str | None,
    case_file: Path | None,
    everything: bool,
    out: Path,
) -> int:
    dtypes = [dtype_named(name).name for name in dtypes]
    backend = load_backend(spec)
    device = _usable_device(backend, device)
    replay_options = ["--backend", spec, *(["--cases", str(case_file)] if case_file else [])]
    bench = Bench(backend, load_backend("torch"), device, out / "failures", replay_options)
    jobs, remarks = select(bench, ops, dtypes, case_file, everything)
    self_check(backend, device, {job.dtype for job in jobs})
    require_writable(out, f"cannot write in {out}")

    table, environment = output.Table(jobs), _environment(bench)
    threads = counted(environment["torch_threads"], "thread")
    table.say(f"{backend.name} on {device}, beside eager torch {torch.__version__} with {threads}")
    if environment["transfers_timed"]:
        remarks.append("Both sides are timed from NumPy inputs to NumPy outputs, conversions included.")
    table.header()
    interrupted = False
    try:
        run_steps([step for job in jobs for step in job.steps(table.start, table.add)])
    except KeyboardInterrupt:
        interrupted = True
        table.say(" interrupted")
    table.close(remarks)
    output.write(environment, table.rows, interrupted, out)
    table.say(f"Written to {out / output.NAME}")
    if interrupted:
        return INTERRUPTED
    statuses = {row.result.status for row in table.rows}
    return 1 if "failed" in statuses else 0 if "passed" in statuses else 2


def _usable_device(backend: Backend, asked: str | None) -> str:
    candidates = [asked] if asked else sorted(backend.devices, key=lambda device: device == "cpu")
    problem: str | None = "the backend lists no device"
    for device in candidates:
        if not (problem := backend.device_problem(device)):
            return device
    raise UsageError(f"cannot run on {' or '.join(candidates)}: {problem}")


def _environment(bench: Bench) -> dict[str, Any]:
    return platform_versions() | {
        "cpus": os.cpu_count(),
        "versions": bench.eager.versions() | bench.backend.versions(),
        "torch_threads": torch.get_num_threads(),
        "transfers_timed": not keeps_tensors(bench.backend),
    }
