"""Fitting a case to the limits that a kernel declares. The reference says whether the result makes sense."""

import copy
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.backends.declarations import Limits
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.model.errors import UsageError, unknown_name
from harness.model.op import Op
from harness.model.tree import map_leaves
from harness.oracles.catalogue import OpOracle
from harness.variants.resizing import resized, size_groups
from harness.variants.validity import answer

_MOST_ELEMENTS = 1 << 22


def require_applicable(op: Op, limits: Limits) -> None:
    if limits.axes and "dim" not in op.signature.parameters:
        raise UsageError(f"the limits of {op.name} name an axis, but it has no argument `dim`")
    for name in limits.names:
        if name not in (known := op.signature.parameters):
            raise UsageError(f"the limits of {op.name}: {unknown_name('argument', name, known)}")


def arguments_of(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = op.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def arguments_in(op: Op, call: Call) -> dict[str, Any]:
    return arguments_of(op, *call.bind(call.arrays))


def arrays_in(value: Any) -> list[Array]:
    found: list[Array] = []
    map_leaves(lambda leaf, _: found.append(leaf) if isinstance(leaf, np.ndarray) else None, value)
    return found


def _limited_arrays(limits: Limits, arguments: dict[str, Any]) -> list[Array]:
    if limits.names:
        return arrays_in([arguments[name] for name in limits.names])
    return next(filter(None, map(arrays_in, arguments.values())), [])


def violation(limits: Limits, arguments: dict[str, Any]) -> str | None:
    """The first limit that the arguments are outside of."""
    arrays = _limited_arrays(limits, arguments)
    if not limits.empty and not all(array.size for array in arrays_in(list(arguments.values()))):
        return "empty=False"
    if limits.axes and arguments["dim"] not in limits.axes:
        return f"axis={limits.axis}"
    if limits.ranks and any(array.ndim not in limits.ranks for array in arrays):
        return f"rank={limits.rank}"
    if any(next(_unaligned(limits, array), None) for array in arrays):
        return f"multiple={limits.multiple}"
    return None


def _unaligned(limits: Limits, array: Array) -> Iterator[tuple[int, int]]:
    for axis, multiple in limits.multiples.items():
        if not -array.ndim <= axis < array.ndim or array.shape[axis] % multiple:
            yield axis, multiple


def within(op: Op, limits: Limits) -> Op:
    """`op`, refusing what lies outside the limits, so that variants and shrinking stay inside them."""

    @functools.wraps(op.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if broken := violation(limits, arguments_of(op, args, kwargs)):
            raise ValueError(f"it is outside the declared limit {broken}")
        return op.forward(*args, **kwargs)

    limited = copy.copy(op)
    limited.forward = forward
    return limited


def fitted(op: Op, call: Call, limits: Limits) -> Call:
    """The call, changed as little as the limits need. Where that cannot be done, it still violates one."""
    oracle = OpOracle(op, None)

    def accepted(candidates: Iterable[Call]) -> Call | None:
        return next((call for call in candidates if answer(oracle, call) is not None), None)

    def limited(call: Call) -> list[int]:
        arrays = _limited_arrays(limits, arguments_in(op, call))
        return [at for at, array in enumerate(call.arrays) if any(array is other for other in arrays)]

    def dim(call: Call) -> Any:
        return arguments_in(op, call).get("dim")

    for position in limited(call) if limits.ranks or limits.multiples else ():
        own = call.arrays[position].ndim
        rank = min(limits.ranks or [max(own, 1)], key=lambda rank: abs(rank - own))
        if rank != own:
            # Counted from the end, the axis survives whatever happens in front of it.
            last = _along(call, dim(call), -1) if type(dim(call)) is int else call
            call = accepted(_of_rank(last, position, rank)) or call
    if limits.axes and type(dim(call)) is int and dim(call) not in limits.axes:
        call = accepted(_along(call, dim(call), axis) for axis in limits.axes) or call
    for position in limited(call):
        for axis, multiple in _unaligned(limits, call.arrays[position]):
            call = accepted(_aligned(call, position, axis, multiple)) or call
    return call


def _along(call: Call, dim: int, axis: int) -> Call:
    """The same rows, laid along another axis."""
    rank = call.arrays[0].ndim
    movable = -rank <= min(dim, axis) and max(dim, axis) < rank
    arrays = [np.moveaxis(x, dim, axis).copy() if movable and x.ndim == rank else x for x in call.arrays]
    return replace(call, arrays=arrays, kwargs=call.kwargs | {"dim": axis})


def _of_rank(call: Call, position: int, rank: int) -> Iterator[Call]:
    """Leading axes are merged, or new ones put in front: of the tensors that seem to share them."""
    shape = call.arrays[position].shape
    merged = max(len(shape) - rank + 1, 0)

    def reshaped(array: Array) -> Array:
        if merged:
            return array.reshape(math.prod(array.shape[:merged]), *array.shape[merged:])
        return array.reshape((1,) * (rank - len(shape)) + array.shape)

    for shares in (
        lambda at, array: array.ndim == len(shape),
        lambda at, array: array.shape[:merged] == shape[:merged],
        lambda at, array: at == position,
    ):
        yield call.with_arrays([reshaped(x) if shares(at, x) else x for at, x in enumerate(call.arrays)])


def _aligned(call: Call, position: int, axis: int, multiple: int) -> Iterator[Call]:
    shape = call.arrays[position].shape
    if not -len(shape) <= axis < len(shape):
        return
    size = -(-shape[axis] // multiple) * multiple
    for group in (group for group in size_groups(call) if (position, axis % len(shape)) in group.axes):
        grown = [
            array.size * (size / group.size) ** sum(at == owner for owner, _ in group.axes)
            for at, array in enumerate(call.arrays)
        ]
        if max(grown) <= _MOST_ELEMENTS:
            yield from resized(call, group, size)
