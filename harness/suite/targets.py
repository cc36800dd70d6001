"""The backends of a run, each loaded once, with its devices, its level and its known issues."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from harness.backends.declarations import Conventions, Limits
from harness.backends.known_issues import KnownIssues
from harness.backends.loading import backend_classes, blaming, create_backend, implementation, load_backend
from harness.backends.protocol import Backend
from harness.model.dtypes import dtype_named
from harness.model.errors import UsageError, unknown_name
from harness.model.settings import LEVELS, Settings
from harness.suite.options import Options

# From a backend's name and this host's problem with each device, to the devices that no host can use.
Agreement = Callable[[str, dict[str, str | None]], dict[str, str]]


@dataclass(frozen=True, eq=False)
class Target:
    # As `--backend` takes it.
    spec: str
    backend: Backend
    level: str
    settings: Settings
    known: KnownIssues
    # The devices that some host has, each with the reason if this host does not.
    devices: dict[str, str | None]

    @property
    def own_ops(self) -> set[str]:
        """Those that the user listed, as against a framework's stock ops that a built-in class fills in."""
        kind = type(self.backend)
        own_classes = [base for base in kind.__mro__[:-1] if not base.__module__.startswith("harness.")]
        if isinstance(kind.ops, Mapping) and not any("__init__" in vars(base) for base in own_classes):
            return set(kind.ops)
        return set(self.backend.ops)


class Targets:
    def __init__(self, options: Options, agree: Agreement) -> None:
        self.options = options
        self.loaded: dict[str, Target] = {}
        # What is left out, and why.
        self.not_run: dict[str, str] = {}
        self._agree = agree
        # Otherwise the first worker to use a GPU with JAX takes three quarters of its memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def requested(self) -> list[Target]:
        return [self._target(spec) for spec in self.options.backend]

    def for_op(self, op_name: str, module: ModuleType) -> list[Target]:
        """The backends that run an op: those asked for, or else those in its file, or else stock torch."""
        if self.options.backend:
            return _implementing(self.requested(), op_name)
        return _implementing(self._defined_in(module), op_name) or [self._target("torch")]

    def _defined_in(self, module: ModuleType) -> Iterable[Target]:
        for name, kind in backend_classes(module).items():
            if not name.startswith("_") and not kind.__module__.startswith("harness."):
                spec = f"{os.path.relpath(str(module.__file__))}:{name}"
                same = (target for target in self.loaded.values() if type(target.backend) is kind)
                yield next(same, None) or self._target(spec, kind)

    def _target(self, spec: str, kind: type | None = None) -> Target:
        if spec not in self.loaded:
            backend = create_backend(kind, spec) if kind else load_backend(spec)
            with blaming(f"backend {spec}"):
                _check_declarations(backend)
            for other in self.loaded.values():
                if other.backend.name == backend.name:
                    raise UsageError(
                        f"backends {other.spec} and {spec} are both called {backend.name}, so their results "
                        "could not be told apart: give one a `name`"
                    )
            with blaming(f"backend {spec} cannot say which versions and devices it has"):
                backend.versions()
                wanted = self.options.device or backend.devices
                problems = {device: backend.device_problem(device) for device in wanted}
            level = self._level(backend)
            checks = tuple(self.options.check) or LEVELS[level]
            settings = Settings(checks, named=bool(self.options.check), seed=self.options.seed)
            known = KnownIssues(backend, map(Path, self.options.known))
            devices = self._devices(backend, problems)
            self.loaded[spec] = Target(spec, backend, level, settings, known, devices)
        return self.loaded[spec]

    def _level(self, backend: Backend) -> str:
        if self.options.level is None and backend.level == "quick":
            why = f"{backend.name} is slow to compile, so it defaults to quick; pass --level standard"
            self.not_run[f"standard level on {backend.name}"] = why
        return self.options.level or backend.level

    def _devices(self, backend: Backend, problems: dict[str, str | None]) -> dict[str, str | None]:
        missing = self._agree(backend.name, problems)
        for device, why in missing.items():
            if self.options.device or len(missing) == len(problems):
                raise UsageError(f"device {device} cannot be used with {backend.name}: {why}")
            self.not_run[device if len(self.options.backend) < 2 else f"{device} on {backend.name}"] = why
        return {device: problem for device, problem in problems.items() if device not in missing}


def _check_declarations(backend: Backend) -> None:
    limits, conventions = backend.limits, backend.conventions
    if not (isinstance(limits, Mapping) and all(isinstance(limit, Limits) for limit in limits.values())):
        raise UsageError('`limits` must look like {"softmax": harness.Limits(axis=-1)}')
    if not isinstance(conventions, Conventions):
        raise UsageError('`conventions` must look like harness.Conventions(index_dtype="int32")')
    for name in (*limits, *conventions.forward_only_ops):
        if name not in backend.ops:
            raise UsageError(f"it declares something for an {unknown_name('op', name, backend.ops)}")
    if isinstance(backend.dtypes, str):
        raise UsageError(f"`dtypes` must be several names, as in ({backend.dtypes!r},)")
    for name in backend.dtypes:
        dtype_named(name)


def _implementing(targets: Iterable[Target], op_name: str) -> list[Target]:
    return [target for target in targets if implementation(target.backend, op_name) is not None]
