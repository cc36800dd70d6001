"""Digests of the code behind a run's verdicts, so that it is not resumed after that code has changed."""

import hashlib
import os
import site
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil

from harness.process.surroundings import loaded_modules
from harness.suite.targets import Target

# These change with their version, which is compared too.
_FRAMEWORKS = {"torch", "jax", "jaxlib", "paddle", "numpy", "scipy", "builtins", "functools", "ctypes"}
_INSTALLED = (
    *{os.path.join(folder, "") for folder in (*site.getsitepackages(), site.getusersitepackages())},
    os.path.dirname(os.__file__) + os.sep,
    os.path.join(sys.base_prefix, "lib", ""),
    os.path.join(sys.prefix, "bin", ""),
    *("/usr/lib", "/lib", "/dev/", "/System/"),
)
_NATIVE_SOURCES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip", ".metal", ".cl", ".rs", ".ptx")
# Of the files below a module, which may lie in a home folder.
_MOST_FILES_SEARCHED = 20_000


class Fingerprint:
    """Covers the harness, the backends' packages, and every module and library that is not installed.

    It also covers the native sources below those modules, since a library may be built only on first use.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: set[str] = set()
        self._searched: set[Path] = set()
        self._module_count = 0

    def news(self, targets: Iterable[Target], libraries: bool = False) -> dict[str, str]:
        """The digest of each file that has been loaded since the last call."""
        if len(sys.modules) == self._module_count and not libraries:
            return {}
        self._module_count = len(sys.modules)
        packages, files = {"harness"}, set()
        for target in targets:
            owners = [type(target.backend), *target.backend.ops.values()]
            packages |= {str(getattr(owner, "__module__", "")).partition(".")[0] for owner in owners}
            files |= {str(file) for file in target.known.files}
        packages -= _FRAMEWORKS
        for name, module_globals in loaded_modules().items():
            file = module_globals.get("__file__")
            if isinstance(file, str) and (name.partition(".")[0] in packages or not _is_installed(file)):
                files.add(file)
                if file.endswith(".py") and name.partition(".")[0] != "harness":
                    files.update(self._native_sources(Path(file).parent))
        if libraries and hasattr(psutil.Process, "memory_maps"):
            mapped = (region.path for region in psutil.Process().memory_maps())
            files |= {path for path in mapped if ".so" in path and not _is_installed(path)}
        files -= self._seen
        self._seen |= files
        digests = {self._name(file): _digest(Path(file)) for file in files}
        return {name: digest for name, digest in digests.items() if digest}

    def _native_sources(self, folder: Path) -> list[str]:
        if not self._searched.isdisjoint([folder, *folder.parents]):
            return []
        self._searched.add(folder)
        files = islice(_files_in(folder), _MOST_FILES_SEARCHED)
        return [file for file in files if file.endswith(_NATIVE_SOURCES)]

    def changed(self, recorded: Mapping[str, str]) -> list[str]:
        """The recorded files that are on this host with other contents."""
        return sorted(
            name for name, was in recorded.items() if _digest(self._folder / name) not in (was, None)
        )

    def _name(self, file: str) -> str:
        path = Path(os.path.abspath(file))
        return str(path.relative_to(self._folder) if path.is_relative_to(self._folder) else path)


def portable(digests: Mapping[str, str]) -> dict[str, str]:
    """The digests that hosts with the same code have in common, under names that they have in common."""
    named = {name.rpartition(f"site-packages{os.sep}")[2]: digest for name, digest in digests.items()}
    # What is built outside the project is built by each host, and builds differ from one time to the next.
    return {name: digest for name, digest in named.items() if not (os.path.isabs(name) and ".so" in name)}


def _is_installed(file: str) -> bool:
    # Another environment's packages may be on the path too, and torch's libraries take seconds to digest.
    return file.startswith(_INSTALLED) or f"{os.sep}site-packages{os.sep}" in file


def _files_in(folder: Path) -> Iterator[str]:
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = sorted(
            name for name in subfolders if name[0] != "." and not Path(parent, name, "pyvenv.cfg").exists()
        )
        yield from (os.path.join(parent, name) for name in names)


def _digest(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None
