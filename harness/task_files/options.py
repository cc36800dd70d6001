"""What `harness check` was asked for."""

import ast
import math
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from harness.model.dtypes import dtype_named
from harness.model.errors import UsageError
from harness.model.settings import Settings, holds

CHECKS = ("output", "gradient", "layout", "values", "shapes", "state")
# With a tensor's name after it, this is how --skip and the ledger name a gradient.
GRADIENT_TO = "gradient to "


def as_flags(skipped: Iterable[str]) -> str:
    return " ".join(f"--skip {shlex.quote(name)}" for name in dict.fromkeys(skipped))


def waive_it(*skipped: str) -> str:
    return f"waive it with {as_flags(skipped)}"


@dataclass(frozen=True)
class Options:
    # None is the task's own, and CUDA if there is one.
    dtype: str | None = None
    device: str | None = None
    # Each is NAME=VALUE.
    overrides: Sequence[str] = field(default_factory=list)
    require_gradient: bool = False
    forward_only: bool = False
    layouts: bool = False
    shapes: bool = False
    # Variants and tensors to leave out.
    skip: Sequence[str] = field(default_factory=list)
    eval: bool = False
    precision: str | None = None
    slack: float = 1.0
    seed: int = 0
    timeout: float | None = None
    error_dir: str | None = None
    # Whether anything that was not compared keeps the verdict from being a pass.
    strict: bool = True

    @property
    def constants(self) -> dict[str, Any]:
        found = {}
        for override in self.overrides:
            name, _, text = override.partition("=")
            try:
                found[name.strip()] = ast.literal_eval(text.strip())
            except (ValueError, SyntaxError):
                raise UsageError(f"--set takes NAME=VALUE, as in batch_size=4, not {override!r}") from None
        return found

    def overriding_only(self, names: Sequence[str]) -> "Options":
        kept = [override for override in self.overrides if override.partition("=")[0].strip() in names]
        return replace(self, overrides=kept)

    def waives(self, name: str) -> bool:
        """Whether --skip names this tensor or gradient, or a module that holds it."""
        return any(holds(skipped, name) for skipped in self.skip)

    def settings(self, gradient: bool) -> Settings:
        wanted = {"gradient": gradient, "layout": self.layouts, "shapes": self.shapes}
        # A layer may be called "output", and to waive its tensors must not waive that check.
        skip = [name for name in self.skip if name not in CHECKS]
        return Settings(
            tuple(check for check in CHECKS if wanted.get(check, True)),
            skip=frozenset([*skip, *(name for name, on in wanted.items() if not on)]),
            seed=self.seed,
            precision=self.precision,
            slack=self.slack,
            strict=True,
        )

    def validate(self) -> None:
        self.settings(gradient=True)
        _ = self.constants
        if self.dtype is not None and not dtype_named(self.dtype).inexact:
            raise UsageError(f"--dtype takes a floating dtype, not {self.dtype}")
        if self.require_gradient and self.forward_only:
            raise UsageError("--require-gradient and --forward-only contradict each other")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise UsageError(f"--timeout takes a positive number of seconds, not {self.timeout}")
