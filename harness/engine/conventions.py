"""An op's reference under a backend's conventions, and the cases that these conventions touch."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness.engine.fitting import arguments_of, arrays_in
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_named, dtype_of, widen
from harness.model.errors import Refusal, users_code
from harness.model.op import Op
from harness.model.ragged import Ragged
from harness.oracles.catalogue import OpOracle
from harness.variants.validity import answer

_AXIS_ARGUMENTS = ("dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim", "dimension")
CAUSAL_OPS = ("scaled_dot_product_attention", "softcap_attention", "varlen_attention")


def has_scalar_axis(arguments: dict[str, Any]) -> bool:
    given = any(arguments.get(name) not in (None, (), []) for name in _AXIS_ARGUMENTS)
    return given and any(not array.ndim for array in arrays_in(list(arguments.values()))[:1])


def is_out_of_bounds(op: Op, call: Call) -> bool:
    """Whether only the values of its integer tensors make the call invalid."""

    def accepted_with(indices: Callable[[Array], Array]) -> bool:
        arrays = [indices(array) if array.dtype.kind in "iu" else array for array in call.arrays]
        return answer(OpOracle(op, None), call.with_arrays(arrays)) is not None

    def counting(array: Array) -> Array:
        return np.indices(array.shape, array.dtype)[-1] if array.ndim else array

    return accepted_with(np.zeros_like) or accepted_with(counting)


def index_outputs(op: Op, call: Call, dtype: str) -> list[int]:
    """The outputs that are int64 even when the inputs are floating."""
    # An op that takes no tensor, such as arange, is told its dtype.
    if not call.arrays or not any(dtype_named(name).inexact for name in op.dtypes):
        return []
    working = [at for at, array in enumerate(call.arrays) if dtype_of(array).name == dtype]
    # In an int64 item, the later tensors may be indices themselves.
    for cast in (working, working[:1]):
        floating = [] if dtype_named(dtype).inexact else cast
        arrays = [x * 1.0 if at in floating else widen(x) for at, x in enumerate(call.arrays)]
        args, kwargs = call.bind(arrays)
        try:
            with users_code():
                result = op.forward(*args, **kwargs)
        except Refusal:
            continue
        outputs = result if isinstance(result, tuple | list) else [result]
        return [at for at, output in enumerate(outputs) if getattr(output, "dtype", None) == np.int64]
    return []


def with_index_dtype(op: Op, positions: Sequence[int], dtype: str) -> Op:
    """`op`, giving those outputs in `dtype`. Its rules still see int64."""

    def cast(result: Any, to: str) -> Any:
        if not isinstance(result, tuple | list):
            return result.astype(to) if np.asarray(result).dtype.kind in "iu" else result
        return tuple(np.asarray(x).astype(to) if at in positions else x for at, x in enumerate(result))

    changed, vjp, follow, properties = copy.copy(op), op.vjp_rule, op.follow_rule, op.properties_rule
    changed.forward = functools.wraps(op.forward)(lambda *a, **k: cast(op.forward(*a, **k), dtype))
    if vjp:
        changed.vjp_rule = lambda g, y, *a, **k: vjp(g, cast(y, "int64"), *a, **k)
    if follow:
        changed.follow_rule = lambda y, *a, **k: cast(follow(cast(y, "int64"), *a, **k), dtype)
    if properties:
        changed.properties_rule = lambda y, *a, **k: properties(cast(y, "int64"), *a, **k)
    return changed


def lacks_keys(arguments: dict[str, Any]) -> bool:
    """Whether a mask aligned bottom-right leaves the first queries with nothing to see."""
    queries, keys = (np.diff(_starts(arguments[name])) for name in ("query", "key"))
    return arguments["is_causal"] and queries.shape == keys.shape and bool((queries > keys).any())


def aligned_bottom_right(op: Op) -> Op:
    """The same as top-left, with each sequence's queries padded in front to the number of its keys."""
    vjp = op.vjp_rule
    assert vjp is not None

    def padding(args: Sequence[Any], kwargs: dict[str, Any]) -> "_Padding | None":
        if lacks_keys(arguments := arguments_of(op, args, kwargs)):
            raise ValueError("under a causal mask aligned bottom-right, a query would see no key")
        return _Padding(*args[:2]) if arguments["is_causal"] and _starts(args[0])[-1] else None

    @functools.wraps(op.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if rows := padding(args, kwargs):
            return rows.removed(op.forward(*rows.arguments(args), **kwargs))
        return op.forward(*args, **kwargs)

    def gradients(g: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
        if not (rows := padding(args, kwargs)):
            return vjp(g, y, *args, **kwargs)
        padded = rows.arguments(args)
        to_query, *others = vjp(rows.added(g, 0), op.forward(*padded, **kwargs), *padded, **kwargs)
        return (rows.removed(to_query), *others[:2], *map(rows.removed, others[2:]))

    changed = copy.copy(op)
    changed.forward, changed.vjp_rule = forward, gradients
    return changed


def _starts(x: Array | Ragged) -> list[int]:
    return x.lod()[-1] if isinstance(x, Ragged) else [0, x.shape[-2]]


class _Padding:
    def __init__(self, query: Any, key: Any) -> None:
        self._query, self._key = query, key
        ends, lengths = _starts(key)[1:], np.diff(_starts(query))
        self._kept = np.concatenate([np.arange(end - n, end) for end, n in zip(ends, lengths, strict=True)])
        # The padding repeats the first query.
        self._sources = np.zeros(ends[-1], np.intp)
        self._sources[self._kept] = np.arange(len(self._kept))
        self._real = np.isin(np.arange(ends[-1]), self._kept)

    def arguments(self, args: Sequence[Any]) -> list[Any]:
        """The query, and a mask that has a row for each query, are padded."""
        masks = [self.added(x) if np.ndim(x) > 1 and x.shape[-2] > 1 else x for x in args[3:]]
        return [self.added(args[0]), *args[1:3], *masks]

    def added(self, x: Any, fill: float | None = None) -> Any:
        if isinstance(x, Ragged):
            rows, real = x.data[self._sources], self._real[:, None, None]
            return self._key.with_data(rows if fill is None else np.where(real, rows, fill))
        rows = x[..., self._sources, :]
        return rows if fill is None else np.where(self._real[:, None], rows, fill)

    def removed(self, x: Any) -> Any:
        if isinstance(self._query, Ragged):
            return self._query.with_data((x.data if isinstance(x, Ragged) else x)[self._kept])
        return x[..., self._kept, :]
