"""Keeping a torch function in float64, whatever dtypes it names or takes by default.

Modes belong to a thread, so the rest of the process sees none of this.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from harness import torch_private
from harness.oracles.op_log import WIDER, is_inexact, is_stock, op_name, tensors_in
from harness.torch_private import Mode, schema_of

_INTEGER_FACTORIES = ("randint", "randperm", "tril_indices", "triu_indices")
_LITERALS = (torch.tensor, torch.as_tensor, torch.asarray)


class Widening(Mode):
    """Turns narrow casts, narrow tensors that the function holds, and the default dtype into float64."""

    def __init__(self) -> None:
        super().__init__()
        self.needed = False

    @contextmanager
    def with_literals(self) -> Iterator[None]:
        with _WideLiterals(self), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_stock(func) or not hasattr(func, "is_view"):
            self.needed |= torch.get_default_dtype() != torch.float64
            with _float64_by_default():
                return self._run(func, args, kwargs)
        return self._run(func, args, kwargs)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if getattr(op, "is_view", True):
            return op(*args, **kwargs)
        if schema_of(op).is_mutable:
            if "out" in kwargs or any(target.dtype in WIDER for target in tensors_in(args[:1])):
                return op(*args, **kwargs)
            return op(args[0], *map(self._widened, args[1:]), **kwargs)
        if op_name(op) == "_to_copy" and _is_float8(dtype := kwargs.get("dtype")):
            self.needed = True
            return _quantised(op(self._widened(args[0]), **kwargs | {"dtype": torch.float64}), dtype)
        if is_stock(op) and kwargs.get("dtype") is None and not any(map(is_inexact, tensors_in(args))):
            args, kwargs = self._without_default(op, args, kwargs)
        return op(*map(self._widened, args), **{key: self._widened(value) for key, value in kwargs.items()})

    def _without_default(self, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """For a factory, and for arithmetic that makes floats of integers."""
        if next(tensors_in(args), None) is None:
            return args, kwargs | ({"dtype": dtype} if (dtype := _made_by_default(op, args)) else {})
        kinds: Any = tuple(arg.dtype if torch.is_tensor(arg) else type(arg) for arg in args)
        if torch.Tag.pointwise not in op.tags or not _promotes(op, kinds, kwargs.get("rounding_mode")):
            return args, kwargs
        self.needed = True
        # The function has no such cast, so the other modes must not see one.
        with torch_private.disable_current_modes():
            return [arg.double() if torch.is_tensor(arg) else arg for arg in args], kwargs

    def _widened(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._widened(item) for item in value]
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not isinstance(dtype, torch.dtype) or not (dtype in WIDER or _is_float8(dtype)):
            return value
        self.needed, wide = True, WIDER.get(dtype, torch.float64)
        return wide if value is dtype else value.to(wide)


class _WideLiterals(TorchFunctionMode):
    """`torch.tensor([0.1])` rounds to the default dtype before any op is dispatched."""

    def __init__(self, widening: Widening) -> None:
        self._widening = widening

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        untyped = func in _LITERALS and kwargs.get("dtype") is None and len(args) == 1
        if untyped and result.dtype in WIDER and not isinstance(args[0], torch.Tensor | np.ndarray):
            self._widening.needed = True
            return func(*args, **kwargs | {"dtype": WIDER[result.dtype]})
        return result


def _made_by_default(op: Any, args: Any) -> torch.dtype | None:
    """The floating dtype that a factory gives when it is told none."""
    kinds, name = set(map(type, args)), op_name(op)
    whole = name in _INTEGER_FACTORIES or (name in ("arange", "full") and kinds.isdisjoint([float, complex]))
    if whole or all(argument.name != "dtype" for argument in schema_of(op).arguments):
        return None
    return torch.get_default_dtype().to_complex() if complex in kinds else torch.get_default_dtype()


@cache
def _promotes(op: Any, kinds: tuple[Any, ...], rounding_mode: str | None) -> bool:
    """Whether a pointwise op gives floats for these integer dtypes and Python types, tried on ones."""
    with torch_private.disable_current_modes():
        ones = list(map(_one, kinds))
        try:
            result = op(*ones, **({"rounding_mode": rounding_mode} if rounding_mode else {}))
        except RuntimeError:
            return False
    return any(map(is_inexact, tensors_in(result)))


def _one(kind: Any) -> Any:
    if isinstance(kind, torch.dtype):
        return torch.ones(1, dtype=kind, device="cpu")
    return kind(1) if kind in (bool, int, float, complex) else None


@contextmanager
def _float64_by_default() -> Iterator[None]:
    """No mode sees inside a registered or higher-order op, so only there is the process's default changed."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _is_float8(dtype: Any) -> bool:
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize == 1


def _quantised(values: torch.Tensor, dtype: Any) -> torch.Tensor:
    """A cast to 8 bits is part of what the function means. Whether it saturates is left open."""
    return torch.where(values.abs() > torch.finfo(dtype).max, values, values.to(dtype).double())
