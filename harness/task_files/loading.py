"""Running a task's or a solution's file, and building its model."""

import ast
import random
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from harness.adapters.memory import TooLarge
from harness.model.errors import UsageError, one_line
from harness.task_files.options import Options


class _Overriding(dict[str, Any]):
    """A module's namespace, in which some names take other values than the file gives them."""

    def __init__(self, module: ModuleType, constants: Mapping[str, Any]) -> None:
        self._globals, self._constants = vars(module), constants

    def __getitem__(self, name: str) -> Any:
        return self._globals[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._globals[name] = self._constants.get(name, value)

    def __delitem__(self, name: str) -> None:
        del self._globals[name]


def load(
    path: Path,
    role: str,
    names: Sequence[str],
    constants: Mapping[str, Any],
    given: Mapping[str, Any] | None = None,
) -> ModuleType:
    """The file as a module, which starts with the names `given`. What comes of `constants` follows them."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the {role} {path}: {error.strerror}") from None
    module = ModuleType(f"harness_{role}")
    vars(module).update(given or {})
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    sys.path.append(str(path.resolve().parent))
    with blaming(f"the {role} {path} does not import", path):
        code = compile(source, module.__file__, "exec", dont_inherit=True)
        exec(code, vars(module), _Overriding(module, constants) if constants else None)
    if missing := [name for name in names if not callable(getattr(module, name, None))]:
        raise UsageError(f"the {role} {path} does not define {' or '.join(missing)}")
    return module


def constants_of(path: Path) -> list[str]:
    """The names that the file assigns at its top level, without running it."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []
    assignments = [each for each in statements if isinstance(each, ast.Assign | ast.AnnAssign)]
    names = (node for each in assignments for node in ast.walk(each) if isinstance(node, ast.Name))
    return list(dict.fromkeys(node.id for node in names if isinstance(node.ctx, ast.Store)))


@contextmanager
def blaming(words: str, path: Path) -> Iterator[None]:
    try:
        yield
    except TooLarge:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{words}: {located(error, path)}") from None


def located(error: BaseException, path: Path) -> str:
    """The error, and the last line of the file that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
    return one_line(error) + (f" (line {lines[-1]})" if lines else "")


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed % 2**63)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def build(kind: Any, arguments: Sequence[Any], options: Options) -> torch.nn.Module:
    seed_everything(options.seed)
    model = kind(*arguments)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"it is a {type(model).__name__}, not a torch.nn.Module")
    if options.dtype:
        model.to(getattr(torch, options.dtype))
    if options.eval:
        model.eval()
    return model
