"""Running a task's or a solution's file, and building its model."""

import ast
import random
import sys
import traceback
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from harness.adapters.memory import TooLarge
from harness.model.errors import UsageError, one_line
from harness.task_files.options import Options


class _Overriding(UserDict[str, Any]):
    """A module's namespace, in which some names take other values than the file gives them."""

    def __init__(self, module: ModuleType, constants: Mapping[str, Any]) -> None:
        self.data, self._constants = vars(module), constants

    def __setitem__(self, name: str, value: Any) -> None:
        self.data[name] = self._constants.get(name, value)


def load(
    path: Path, role: str, names: Sequence[str], options: Options, given: dict[str, bytes]
) -> ModuleType:
    """The file as a module that must define `names`. It starts with the pickled names `given`."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the {role} {path}: {error.strerror}") from None
    module, constants = ModuleType(f"harness_{role}"), options.constants
    for name, pickled in given.items():
        with suppress(Exception):
            setattr(module, name, cloudpickle.loads(pickled))
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    sys.path.append(str(path.resolve().parent))
    with blaming(f"the {role} {path} does not import", path):
        code = compile(source, module.__file__, "exec", dont_inherit=True)
        exec(code, vars(module), _Overriding(module, constants) if constants else None)
    if missing := [name for name in names if not callable(getattr(module, name, None))]:
        raise UsageError(f"the {role} {path} does not define {' or '.join(missing)}")
    return module


def borrowed(task: ModuleType, solution: Path) -> dict[str, bytes]:
    """The task's names that the solution reads, pickled. KernelBench runs both files in one namespace."""
    statements, pickled = _statements(solution), {}
    own = {node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    # By reference, the other process would run the task's file.
    cloudpickle.register_pickle_by_value(task)
    for name in _names_in(statements, ast.Load):
        if name in vars(task) and name not in (*own, "ModelNew") and not name.startswith("__"):
            # If the solution does need one that cannot be sent, it gets a NameError.
            with suppress(Exception):
                pickled[name] = cloudpickle.dumps(vars(task)[name])
    cloudpickle.unregister_pickle_by_value(task)
    return pickled


def constants_of(path: Path) -> list[str]:
    """The names that the file assigns at its top level, without running it."""
    assignments = [node for node in _statements(path) if isinstance(node, ast.Assign | ast.AnnAssign)]
    return _names_in(assignments, ast.Store)


def _statements(path: Path) -> list[ast.stmt]:
    with suppress(OSError, SyntaxError, ValueError):
        return ast.parse(path.read_bytes()).body
    return []


def _names_in(statements: Sequence[ast.stmt], use: type) -> list[str]:
    names = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name))
    return list(dict.fromkeys(node.id for node in names if isinstance(node.ctx, use)))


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


def prepared(model: Any, options: Options) -> torch.nn.Module:
    """A new model, in the dtype and the mode that were asked for."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"it is a {type(model).__name__}, not a torch.nn.Module")
    if options.dtype:
        model.to(getattr(torch, options.dtype))
    if options.eval:
        model.eval()
    return model
