"""Runs the harness's tests and catalogue on a device, offline, with this interpreter's torch.

Each call is one part, and goes on where the last one stopped. Other arguments go to `harness run`.
Exits 0 once every step has passed, 1 if anything has failed, and otherwise 2.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from tests.devices.hardware.driver import Run, code_digest, describe
from tests.devices.hardware.environment import CannotStart, prepare, requirements
from tests.devices.hardware.steps import STEPS, Settings


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        "python -m tests.devices.hardware", description=__doc__, allow_abbrev=False
    )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    add = made.add_argument
    add("--device", default="cuda", help="a torch device, or toy for the stand-in (default: cuda)")
    add("--minutes", type=float, default=8.5, help="when to cut this part off (default: 8.5)")
    add("-n", "--workers", type=int, default=min(cores, 16), help="(default: one a core, up to 16)")
    add("--step", action="append", default=[], choices=[step.name for step in STEPS], help="only this one")
    add("--fresh", action="store_true", help="discard the results of earlier parts")
    add("--out", type=Path, help="for the report and the state (default: reports/DEVICE)")
    add("--wheels", type=Path, default=Path("wheels"), help="of missing dependencies (default: wheels)")
    add("--venv", type=Path, default=Path("build/offline"), help="made if need be (default: build/offline)")
    return made


def main(arguments: list[str]) -> int:
    options, selection = parser().parse_known_args(arguments)
    deadline, signals = time.monotonic() + 60 * options.minutes, []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    try:
        if options.workers < 1:
            raise CannotStart("it needs one worker at least")
        python = prepare(options.venv, options.wheels, requirements())
        subject = {"machine": describe(python, options.device), "device": options.device}
        subject |= {"code": code_digest(selection), "arguments": " ".join(selection)}
        print(subject["machine"], flush=True)
        out = (options.out or Path("reports", options.device.partition(":")[0])).resolve()
        run = Run(python, out, Settings(options.device, options.workers, tuple(selection)), STEPS, subject)
        return run.part(lambda: bool(signals) or time.monotonic() > deadline, options.step, options.fresh)
    except CannotStart as error:
        print(f"Cannot start: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
