"""Runs the quick tests of on_device/ in a process that has the stand-in. `make stand-in` runs the rest."""

import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).with_name("on_device")


def test_on_the_stand_in_device():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "-m", "not slow", FOLDER],
        env=environment | {"HARNESS_TEST_DEVICE": "toy:0"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
