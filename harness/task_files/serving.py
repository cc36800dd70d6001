"""The solution's process. It is given inputs and parameters, and never the task's results."""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness import engine
from harness.backends import torch_flags
from harness.backends.liveness import why_dead
from harness.backends.torch import TorchBackend
from harness.model.dtypes import Array
from harness.model.errors import Fault
from harness.process.isolation import Child
from harness.task_files import loading, namespace, origins
from harness.task_files.options import Options
from harness.task_files.origins import Origin
from harness.task_files.solution import Solution


class Raised(NamedTuple):
    """What comes back in place of a value."""

    error: str
    # Whether it is wrong on any input, and whether nothing more can be run.
    fault: bool = False
    device_lost: bool = False


@dataclass(frozen=True)
class Setup:
    path: Path
    # The task's folder, the names that the solution takes from the task, and the task's default dtype.
    folder: Path
    names: dict[str, bytes]
    default_dtype: torch.dtype
    arguments: Sequence[Any]
    options: Options
    device: str


class Server:
    """It holds the model as it was first built, and the last that was rebuilt with other parameters."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        # Entered once and never left, so that each flag stays as the solution sets it, whenever it does.
        self._session = ExitStack()
        self._session.enter_context(engine.session(TorchBackend(), setup.device))
        torch_flags.inherit_precision()
        torch.set_default_dtype(setup.default_dtype)
        # The solution's own modules come before the task's.
        sys.path += [str(setup.path.resolve().parent), str(setup.folder)]
        names, constants = namespace.restore(setup.names), setup.options.constants
        self._kind = loading.load(setup.path, "solution", ["ModelNew"], constants, names).ModelNew
        self._defaults = torch.get_default_dtype(), torch.get_default_device()
        self.solutions: dict[bool, Solution] = {}

    def _build(self, construct: Callable[..., Any]) -> Solution:
        setup, (dtype, device) = self.setup, self._defaults
        # An earlier constructor may have changed what this one's parameters are made with.
        torch.set_default_dtype(dtype)
        if torch.get_default_device() != device:
            torch.set_default_device(device)
        model = loading.build(construct, copy.deepcopy(setup.arguments), setup.options)
        return Solution(model.to(setup.device), setup.device)

    def build(self) -> None:
        self.solutions[False] = self._build(self._kind)

    def find_origins(self, initial: Mapping[int, Array]) -> dict[int, list[Origin]]:
        found: dict[int, list[Origin]] = {}

        def construct(*arguments: Any) -> Any:
            model, by_position = origins.find_origins(self._kind, arguments, initial)
            found.update(by_position)
            return model

        self._build(construct)
        return found

    def rebuild(self, changes: Sequence[tuple[Origin, Array]]) -> None:
        self.solutions.pop(True, None)
        self.solutions[True] = self._build(lambda *given: origins.construct_with(self._kind, given, changes))

    def lowered_precision(self) -> list[str]:
        autocast = torch.is_autocast_enabled(torch.device(self.setup.device).type)
        return [*torch_flags.lowered_precision(), *(["autocast"] if autocast else [])]

    def ask(self, rebuilt: bool, released: Sequence[int], method: str, *args: Any) -> Any:
        solution = self.solutions[rebuilt]
        solution.release(released)
        return getattr(solution, method)(*args)


def start(child: Child, setup: Setup) -> None:
    child.state = Server(setup)


def serve(child: Child, method: str, *args: Any) -> Any:
    server: Server = child.state
    try:
        return getattr(server, method)(*args)
    except Exception as error:
        if dead := why_dead(TorchBackend(), server.setup.device, str(error)):
            return Raised(dead, device_lost=True)
        fault = isinstance(error, Fault)
        return Raised(str(error) if fault else loading.located(error, server.setup.path), fault)
