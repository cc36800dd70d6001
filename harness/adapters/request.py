"""What a caller of `harness.check` asked for, whichever framework their function is written in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from harness.helpers.saving import PathLike
from harness.model.op import Op
from harness.model.settings import Settings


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
