"""Optional dependencies: a test skips without one, except where CI has promised to install them all."""

import importlib
import importlib.util
import os

import pytest


def require(module_name):
    """Import an optional module, inside a test or at the top of a test file."""
    if importlib.util.find_spec(module_name.partition(".")[0]) is None:
        missing(f"{module_name} is not installed")
    return importlib.import_module(module_name)


def missing(reason):
    """Skip for want of a module or a program, or fail under HARNESS_REQUIRE_EXTRAS=1."""
    if os.environ.get("HARNESS_REQUIRE_EXTRAS") == "1":
        pytest.fail(f"{reason}, and HARNESS_REQUIRE_EXTRAS=1 requires it", pytrace=False)
    pytest.skip(reason, allow_module_level=True)
