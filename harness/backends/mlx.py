"""MLX as a backend. It keeps no graph, so each pullback traces the forward again."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np

from harness.backends.built_in import BuiltInBackend, map_present, present, with_gaps
from harness.backends.declarations import Conventions
from harness.backends.protocol import Arrays, Run
from harness.model.call import Call
from harness.model.dtypes import BOOL, FLOATS, INTEGERS, Array
from harness.model.errors import one_line
from harness.model.layouts import is_plain, storage_of

Tensors = list[Any]

_NO_KERNEL = re.compile(
    r"not (yet )?(implemented|supported)|NYI|unsupported (d|data )?type|must (have type|promote to)"
    r"|only (supported|implemented|supports)|does not (currently |yet )?support|types are supported"
    r"|Can only handle|Cannot calculate VJP",
    re.IGNORECASE,
)


class MlxBackend(BuiltInBackend):
    """The built-in backend `mlx`. A subclass that lists `ops` has its own functions checked."""

    _stock_name, _bindings = "mlx", "harness.backends.mlx_ops"
    dtypes = (*FLOATS, "complex64", *INTEGERS, *BOOL)
    devices: Sequence[str] = ("cpu", "gpu")
    strides = True
    conventions = Conventions(
        index_dtype="uint32",
        scalar_axis=False,
        empty_inputs=False,
        bounds_checks=False,
        causal="bottom-right",
    )

    def forward(self, fn: Any, call: Call) -> Run:
        function = _Function(fn, call)
        outputs = function.outputs(function.wanted)

        def pullback(cotangents: Arrays) -> Arrays:
            return map_present(to_array, function.pull(function.wanted, map_present(to_tensor, cotangents)))

        return Run([to_array(output) for output in outputs], pullback if call.wrt else None)

    def jvp(self, fn: Any, call: Call, tangents: Sequence[Array]) -> Arrays:
        function = _Function(fn, call)
        outputs = function.outputs(function.wanted)
        floating = [at for at, output in enumerate(outputs) if _inexact(output)]
        pushed = mx.jvp(function.selecting(floating), function.wanted, map_present(to_tensor, tangents))[1]
        by_position = dict(zip(floating, pushed))
        return map_present(to_array, [by_position.get(at) for at in range(len(outputs))])

    def second_order(
        self, fn: Any, call: Call, cotangents: Arrays, tangents: Sequence[Array]
    ) -> tuple[Arrays, Arrays]:
        function, count = _Function(fn, call), len(call.wrt)
        given = map_present(to_tensor, present(cotangents))

        def gradients(*point: Any) -> Tensors:
            weights = with_gaps(point[count:], cotangents)
            # A new array for each: of an array that is returned twice, mx.vjp drops one cotangent.
            return [gradient * 1 for gradient in function.pull(list(point[:count]), weights)]

        pulled = mx.vjp(gradients, [*function.wanted, *given], map_present(to_tensor, tangents))[1]
        second = map_present(to_array, pulled)
        return second[:count], with_gaps(second[count:], cotangents)

    def is_unsupported(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError) or bool(_NO_KERNEL.search(str(error)))

    def device_problem(self, device: str) -> str | None:
        try:
            available = mx.is_available(_device(device))
        except (KeyError, ValueError) as error:
            return f"MLX has the devices cpu and gpu ({one_line(error)})"
        return None if available else f"MLX finds no device {device}"

    def is_eager(self, device: str) -> bool:
        """Most of mlx.nn's activations are compiled, which on the CPU runs a C++ compiler for each dtype."""
        return self._is_stock and device == "cpu"

    @contextmanager
    def session(self, device: str) -> Iterator[None]:
        eager = self.is_eager(device)
        with mx.stream(_device(device)):
            if eager:
                mx.disable_compile()
            try:
                yield
            finally:
                if eager:
                    mx.enable_compile()

    def seed(self, seed: int, device: str) -> None:
        mx.random.seed(seed % 2**63)

    def versions(self) -> dict[str, str]:
        return {"mlx": mx.__version__}


class _Function:
    """An op as a function of the inputs that want a gradient."""

    def __init__(self, fn: Any, call: Call) -> None:
        self._fn, self._call, self._tensors = fn, call, map_present(to_tensor, call.arrays)
        self.wanted = [self._tensors[index] for index in call.wrt]
        # Drawn once, so that a random op does the same each time that it is traced.
        self._seed = mx.random.randint(0, 2**31 - 1).item()

    def outputs(self, wanted: Sequence[Any]) -> Tensors:
        varied = dict(zip(self._call.wrt, wanted))
        tensors = [varied.get(index, tensor) for index, tensor in enumerate(self._tensors)]
        mx.random.seed(self._seed)
        return self._call.apply(self._fn, tensors)

    def selecting(self, positions: Sequence[int]) -> Callable[..., Tensors]:
        def selected(*wanted: Any) -> Tensors:
            outputs = self.outputs(wanted)
            return [outputs[at] for at in positions]

        return selected

    def pull(self, wanted: Tensors, cotangents: Tensors) -> Tensors:
        given = {at: cotangent for at, cotangent in enumerate(cotangents) if cotangent is not None}
        return list(mx.vjp(self.selecting(list(given)), wanted, list(given.values()))[1])


def _inexact(tensor: Any) -> bool:
    return isinstance(tensor, mx.array) and mx.issubdtype(tensor.dtype, mx.inexact)


def _device(name: str) -> Any:
    kind, _, index = name.partition(":")
    return mx.Device({"cpu": mx.cpu, "gpu": mx.gpu}[kind], int(index or 0))


def to_tensor(array: Array) -> Any:
    if array.size and not is_plain(array):
        storage, strides, offset = storage_of(array)
        return mx.as_strided(to_tensor(storage), array.shape, strides, offset)
    if array.dtype == ml_dtypes.bfloat16:
        return mx.array(array.astype(np.float32)).astype(mx.bfloat16)
    if not hasattr(mx, name := array.dtype.name.replace("bool", "bool_")):
        raise NotImplementedError(f"MLX has no {name}")
    # Without `dtype`, float64 silently becomes float32.
    return mx.array(array, dtype=getattr(mx, name))


def to_array(tensor: Any) -> Array:
    if isinstance(tensor, mx.array):
        # An error in a kernel must be raised here: inside NumPy's conversion it ends the process.
        mx.eval(tensor)
        if tensor.dtype == mx.bfloat16:
            return np.array(tensor.astype(mx.float32)).astype(ml_dtypes.bfloat16)
    return np.array(tensor)
