"""Cases: named argument lists for an op, from which any host builds the same inputs."""

import copy
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from harness.model.call import Call
from harness.model.dtypes import Array, dtype_named, dtype_of
from harness.model.errors import UsageError
from harness.model.inputs import WORKING_DTYPE, Input, values
from harness.model.op import Op
from harness.model.tree import Slot, map_leaves


class Case:
    """An op's arguments, with an Input wherever a tensor goes."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs
        self.dtypes: tuple[str, ...] | None = None
        self.not_derivative_reason: str | None = None
        self.assumption: Callable[..., Any] | None = None

    def only(self, *dtypes: str) -> Self:
        """This case, in just those of the op's dtypes."""
        return self._with(dtypes=tuple(dtype_named(name).name for name in dtypes))

    def not_derivative(self, reason: str) -> Self:
        """This case, whose gradient is on purpose not the derivative, so finite differences leave it out."""
        return self._with(not_derivative_reason=reason)

    def assuming(self, predicate: Callable[..., Any]) -> Self:
        """This case, with only the variants that satisfy `predicate`, which takes the op's arguments."""
        return self._with(assumption=predicate)

    def _with(self, **attributes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(attributes)
        return changed


class Invalid(Case):
    """Arguments that the reference refuses, and that every backend must refuse too."""


@dataclass(frozen=True)
class CaseSet:
    op: Op
    cases: dict[str, Case]

    def dtypes(self, name: str) -> tuple[str, ...]:
        """The dtypes that a case runs in. A refusal is asked for once, in float32 if the op takes it."""
        case = self.cases[name]
        if case.dtypes is not None:
            return tuple(dtype for dtype in self.op.dtypes if dtype in case.dtypes)
        if isinstance(case, Invalid):
            return ("float32",) if "float32" in self.op.dtypes else self.op.dtypes[:1]
        return self.op.dtypes

    def build(self, name: str, dtype: str, seed: int = 0, device: str = "cpu") -> Call:
        """The case's inputs, which follow from the op, case, dtype and seed alone."""
        case, working = self.cases[name], dtype_named(dtype)
        rng = np.random.default_rng([zlib.crc32(f"{self.op.name}/{name}/{dtype}".encode()), seed])
        arrays: list[Array] = []
        names: list[str] = []
        wrt: list[int] = []

        def draw(leaf: Any, path: str) -> Any:
            if leaf is WORKING_DTYPE:
                return working.name
            if isinstance(leaf, np.ndarray):
                leaf = values(leaf, None if dtype_of(leaf).inexact else leaf.dtype.name)
            if not isinstance(leaf, Input):
                return leaf
            array = leaf.build(rng, working)
            if self.op.differentiable and leaf.differentiable and dtype_of(array).inexact:
                wrt.append(len(arrays))
            arrays.append(array)
            names.append(path)
            return Slot(len(arrays) - 1)

        args, kwargs = self.op.arrange(case.args, case.kwargs)
        args = [map_leaves(draw, arg, path) for arg, path in zip(args, self.op.argument_names(len(args)))]
        kwargs = {key: map_leaves(draw, value, key) for key, value in kwargs.items()}
        mutates = tuple(at for at, path in enumerate(names) if path.partition("[")[0] in self.op.mutates)
        return Call(self.op.name, tuple(args), kwargs, arrays, tuple(names), tuple(wrt), device, (), mutates)


def cases(op: Op, /, **named: Case) -> CaseSet:
    """An op's cases. Assigned to a name in a test file, they are collected by pytest."""
    if not isinstance(op, Op):
        raise UsageError(f"cases() takes an op made with @harness.op, not {op!r}")
    for name, case in named.items():
        if not isinstance(case, Case):
            raise UsageError(f"case {name!r} of {op.name} is a {type(case).__name__}, not a Case")
        try:
            op.arrange(case.args, case.kwargs)
        except TypeError as error:
            raise UsageError(f"case {name!r} does not fit the arguments of {op.name}: {error}") from None
    return CaseSet(op, named)
