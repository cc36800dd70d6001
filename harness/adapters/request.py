"""What a caller of `harness.check` asked for, whichever framework their function is written in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from harness import engine
from harness.helpers.saving import PathLike
from harness.model.errors import UsageError, unknown_name
from harness.model.op import Op
from harness.model.settings import CHECKS, HIGHEST_ORDER, Settings

_ONLY_IF_NAMED = ("torch-gradcheck", "errors", "forms", "second-order", "higher-order")


@dataclass(frozen=True, eq=False)
class Request:
    fn: Callable[..., Any]
    inputs: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    reference: Callable[..., Any] | Op | None
    # None means the example's own.
    dtypes: list[Any] | None
    devices: list[str] | None
    mutates: list[int | str]
    settings: Settings
    error_dir: PathLike | None
    # A predicate with the signature of `fn`, which every input of the harness's making must satisfy.
    assume: Callable[..., Any] | None = None


def settings_for(checks: list[str] | None, skip: list[str], order: int, **options: Any) -> Settings:
    if order not in range(1, HIGHEST_ORDER + 1):
        raise UsageError(f"order must be a whole number from 1 to {HIGHEST_ORDER}, not {order!r}")
    if checks == []:
        raise UsageError("checks is empty; leave it out to run every check that applies")
    for name in skip:
        known = [*CHECKS, *(variant for check in CHECKS for variant in engine.variants_of(check))]
        # The names of tensors are known only once both sides have run.
        if name not in known and not (isinstance(name, str) and " " in name):
            raise UsageError(f"skip: {unknown_name('check or variant', name, known)}")
    wanted = list(checks or (check for check in CHECKS if check not in _ONLY_IF_NAMED))
    if order > 2 or ((order == 2 or "higher-order" in wanted) and "second-order" not in skip):
        wanted += ["second-order", "higher-order"]
    kept = tuple(check for check in dict.fromkeys(wanted) if check not in skip)
    return Settings(kept, named=checks is not None, skip=frozenset(skip), order=max(order, 2), **options)
