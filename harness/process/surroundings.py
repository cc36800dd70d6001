"""Letting another process find the files and modules that this one does."""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def loaded_modules() -> dict[str, dict[str, Any]]:
    """The globals of each. Not by getattr, which would wake a lazily imported module."""
    modules = [(name, module) for name, module in list(sys.modules.items()) if isinstance(module, ModuleType)]
    return {name: object.__getattribute__(module, "__dict__") for name, module in modules}


class Surroundings:
    """Made in this process, and adopted in the other."""

    def __init__(self) -> None:
        self._directory, self._path = os.getcwd(), list(map(str, sys.path))
        files = {name: found.get("__file__") for name, found in loaded_modules().items()}
        self.files = {name: file for name, file in files.items() if type(file) is str and name != "__main__"}

    def adopt(self) -> None:
        os.chdir(self._directory)
        sys.path[:] = self._path
        sys.meta_path[:] = [*(old for old in sys.meta_path if not isinstance(old, Surroundings)), self]
        importlib.invalidate_caches()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        """Finds what was loaded from a file that is not on the path, as pytest may load a test."""
        if name in self.files:
            return importlib.util.spec_from_file_location(name, self.files[name])
        is_package = any(module.startswith(f"{name}.") for module in self.files)
        return ModuleSpec(name, None, is_package=True) if is_package else None
