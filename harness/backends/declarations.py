"""What a backend may declare: the inputs that a kernel takes, and where it departs from PyTorch."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.model.dtypes import dtype_named
from harness.model.errors import UsageError, unknown_name

ALIGNMENTS = ("top-left", "bottom-right")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The inputs that one kernel takes. It is never given any other."""

    # The values that `dim` may have.
    axis: int | Sequence[int] | None = None
    # The numbers of axes that a tensor may have.
    rank: int | Sequence[int] | None = None
    # What the size of the last axis is a multiple of; or the same by axis, as in {-2: 64, -1: 16}.
    multiple: int | Mapping[int, int] | None = None
    # Whether a tensor may have no elements.
    empty: bool = True
    # The arguments that `rank` and `multiple` speak of. By default it is the first.
    tensors: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        _require_integers("axis", self.axis, self.axes)
        _require_integers("rank", self.rank, self.ranks, least=0)
        _require_integers("multiple", self.multiple, list(self.multiples))
        _require_integers("multiple", self.multiple, list(self.multiples.values()), least=1)
        _require_flag("empty", self.empty)

    @property
    def axes(self) -> tuple[int, ...]:
        return _several(self.axis)

    @property
    def ranks(self) -> tuple[int, ...]:
        return _several(self.rank)

    @property
    def multiples(self) -> Mapping[int, int]:
        if self.multiple is None or isinstance(self.multiple, Mapping):
            return self.multiple or {}
        return {-1: self.multiple}

    @property
    def names(self) -> tuple[str, ...]:
        return _several(self.tensors)

    def __str__(self) -> str:
        given = {key: value for key, value in vars(self).items() if value != getattr(Limits, key)}
        return ", ".join(f"{key}={value!r}" for key, value in given.items())


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """Where a backend departs from PyTorch on purpose. The defaults are PyTorch's."""

    # Of the indices that argmax, sort and the like return.
    index_dtype: str = "int64"
    # False if an op may raise when given an axis of a 0-dim tensor.
    scalar_axis: bool = True
    # False if an op may raise when given a tensor with no elements.
    empty_inputs: bool = True
    # False if an index out of range is undefined behaviour. Such cases are then not run.
    bounds_checks: bool = True
    # The corner of the scores in which the causal mask's diagonal lies. FlashAttention 2 has "bottom-right".
    causal: str = "top-left"
    # True, or the names of the ops that have no backward.
    forward_only: bool | Collection[str] = False

    def __post_init__(self) -> None:
        if dtype_named(self.index_dtype).numpy.kind not in "iu":
            raise UsageError(f"index_dtype must be an integer dtype, not {self.index_dtype}")
        for name in ("scalar_axis", "empty_inputs", "bounds_checks"):
            _require_flag(name, getattr(self, name))
        if self.causal not in ALIGNMENTS:
            raise unknown_name("causal alignment", self.causal, ALIGNMENTS)
        if not all(isinstance(name, str) for name in self.forward_only_ops):
            raise UsageError(f"forward_only must be True, False or names of ops, not {self.forward_only!r}")

    @property
    def forward_only_ops(self) -> tuple[str, ...]:
        return () if isinstance(self.forward_only, bool) else _several(self.forward_only)

    def has_backward(self, op_name: str) -> bool:
        return self.forward_only is not True and op_name not in self.forward_only_ops


def _several(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Collection) and not isinstance(value, str):
        return tuple(value)
    return () if value is None else (value,)


def _require_integers(name: str, given: Any, numbers: Sequence[Any], least: int | None = None) -> None:
    if any(type(number) is not int or (least is not None and number < least) for number in numbers):
        floor = "" if least is None else f", {least} or more"
        raise UsageError(f"{name} takes whole numbers{floor}, not {given!r}")


def _require_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r}")
