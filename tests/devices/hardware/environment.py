"""A virtual environment that sees this interpreter's packages, and is made without a network.

Only the standard library is imported here, since any dependency may be the missing one.
"""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PROJECT = ROOT / "pyproject.toml"


class CannotStart(Exception):
    pass


def requirements() -> list[str]:
    project = tomllib.loads(PROJECT.read_text())
    return [*project["project"]["dependencies"], *project["build-system"]["requires"]]


def unmet(wanted: list[str], folders: list[str]) -> dict[str, str]:
    """Each `name>=version` that the packages in `folders` do not satisfy, with what is there instead."""
    lacking = {}
    for requirement in wanted:
        name, lowest = requirement.split(">=")
        found = next(iter(metadata.distributions(name=name, path=folders)), None)
        if found is None:
            lacking[requirement] = "not installed"
        elif _release(found.version) < _release(lowest):
            lacking[requirement] = f"{found.version} is installed"
    return lacking


def _release(version: str) -> list[int]:
    """So 2.11.0+cu130 and 2.11.0a0, a build from source, both count as 2.11."""
    numbers = re.split(r"[^\d.]", version)[0].strip(".").split(".")
    return [*map(int, numbers), 0, 0, 0][:4]


def prepare(folder: Path, wheels: Path, wanted: list[str]) -> Path:
    """The interpreter of an environment in `folder` that has this checkout, and all that is `wanted`."""
    folder = folder.resolve()
    python, stamp = folder / "bin" / "python", folder / "made-from.json"
    own = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
    inherited = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    origin = json.dumps([sys.executable, sys.version, inherited, str(ROOT), PROJECT.read_text()])
    is_current = stamp.is_file() and stamp.read_text() == origin
    if not is_current:
        if folder.exists() and any(folder.iterdir()) and not (folder / "pyvenv.cfg").exists():
            raise CannotStart(f"{folder} is not a virtual environment, so it is not replaced by one")
        venv.create(folder, clear=True, symlinks=True)
        # `system_site_packages` would skip the packages of the virtual environment that this one runs in.
        lines = [f"import site; site.addsitedir({path!r})\n" for path in inherited]
        Path(own, "inherited.pth").write_text("".join(lines))
    if lacking := unmet(wanted, [own, *inherited]):
        listed = "".join(f"  {requirement} ({why})\n" for requirement, why in lacking.items())
        advice = (
            f"{sys.executable} lacks:\n{listed}"
            f"Put their wheels in {wheels}, or name another folder with WHEELS=. To get them, run this on a "
            f"machine that is online and has the same platform and Python:\n"
            f"  python -m pip download --only-binary :all: -d {wheels} {' '.join(map(repr, lacking))}"
        )
        if not any(wheels.glob("*.whl")):
            raise CannotStart(advice)
        _install(python, ["--find-links", str(wheels), *lacking], advice)
    if not is_current:
        editable = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--editable", str(ROOT)]
        _install(python, editable, "pip could not install the harness")
        stamp.write_text(origin)
    return python


def _install(python: Path, arguments: list[str], problem: str) -> None:
    # pip's configuration may name links that are not local, which --no-index would still follow.
    command = [str(python), "-m", "pip", "--isolated", "install", "--quiet", "--no-index", "--no-compile"]
    command += ["--disable-pip-version-check", "--no-warn-conflicts", *arguments]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PIP_CONFIG_FILE": os.devnull}
    )
    if done.returncode:
        raise CannotStart(f"{done.stderr.strip()}\n{problem}")
