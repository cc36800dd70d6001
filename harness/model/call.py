"""One call of an op, with its tensors held apart as NumPy arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.model.dtypes import Array, DType, dtype_of
from harness.model.tree import fill, flatten_outputs

# From a function, a call and its tensors, to the function's tangents or gradients there.
Rule = Callable[[Any, "Call", Sequence[Any]], list[Any]]


@dataclass(frozen=True, eq=False)
class Derivative:
    """Stands where a function does. It needs the flat tensors, to differentiate in those of `wrt`."""

    fn: Any
    rule: Rule
    forward: bool


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments of one call of an op, with its tensors as NumPy arrays."""

    op: str
    # The arguments, with a Slot wherever one of `arrays` goes.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # In the working dtype, and with the strides that the implementation is to see.
    arrays: Sequence[Array]
    names: tuple[str, ...]
    # Positions in `arrays` whose gradients are wanted.
    wrt: tuple[int, ...]
    # Where to run.
    device: str = "cpu"
    # Positions of a module's parameters and buffers, which variants leave as they are.
    pinned: tuple[int, ...] = ()
    # Positions that the implementation is meant to overwrite.
    mutates: tuple[int, ...] = ()
    # (position, device) for the arrays that do not live on `device`, such as lengths on the CPU.
    elsewhere: tuple[tuple[int, str], ...] = ()

    @property
    def dtypes(self) -> list[DType]:
        return list(map(dtype_of, self.arrays))

    @property
    def roundoff(self) -> float:
        """That of the narrowest input, or zero if none is floating."""
        return max((dtype.roundoff for dtype in self.dtypes), default=0.0)

    @property
    def working_dtype(self) -> DType:
        """That of the first input with a gradient."""
        dtypes = [dtype_of(self.arrays[at]) for at in (*self.wrt, *range(len(self.arrays)))]
        return next((dtype for dtype in dtypes if dtype.inexact), dtypes[0])

    @property
    def has_mixed_precision(self) -> bool:
        return len({dtype.roundoff for dtype in self.dtypes} - {0.0}) > 1

    def device_of(self, position: int) -> str:
        """A call that was moved to the CPU takes all of its arrays along."""
        return "cpu" if self.device == "cpu" else dict(self.elsewhere).get(position, self.device)

    def bind(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments, with `tensors` in place of `arrays`."""
        args = [fill(arg, tensors) for arg in self.args]
        return args, {key: fill(value, tensors) for key, value in self.kwargs.items()}

    def apply(self, fn: Callable[..., Any] | Derivative, tensors: Sequence[Any]) -> list[Any]:
        """Call `fn` with `tensors` in place of `arrays`, and return its outputs as a flat list."""
        if isinstance(fn, Derivative):
            return fn.rule(fn.fn, self, tensors)
        args, kwargs = self.bind(tensors)
        return flatten_outputs(fn(*args, **kwargs))

    def with_arrays(self, arrays: Sequence[Array]) -> "Call":
        # For each run of a kernel, and several times as fast as `replace`.
        call = object.__new__(Call)
        vars(call).update(vars(self), arrays=arrays)
        return call

    def with_array(self, position: int, array: Array) -> "Call":
        return self.with_arrays([array if at == position else old for at, old in enumerate(self.arrays)])

    def with_wrt(self, wrt: Sequence[int]) -> "Call":
        return replace(self, wrt=tuple(wrt))
