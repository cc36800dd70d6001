"""tinygrad as a backend, on its CPU device, which compiles each kernel with clang."""

import functools
import importlib.metadata
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import ml_dtypes
import numpy as np
from tinygrad import Context, Device, Tensor, dtypes

from harness.backends.built_in import BuiltInBackend, map_present, present, with_gaps
from harness.backends.declarations import Conventions
from harness.backends.protocol import Arrays, Run
from harness.backends.tinygrad_ops._arguments import lacking
from harness.model.call import Call
from harness.model.dtypes import BOOL, FLOATS, INTEGERS, Array
from harness.model.errors import one_line

Tensors = Sequence[Any]


class TinygradBackend(BuiltInBackend):
    """The built-in backend `tinygrad`. A subclass that lists `ops` has its own functions checked."""

    _stock_name, _bindings = "tinygrad", "harness.backends.tinygrad_ops"
    dtypes = (*FLOATS, *INTEGERS, "uint8", *BOOL)
    level = "quick"
    conventions = Conventions(index_dtype="int32", scalar_axis=False, bounds_checks=False)

    def __init__(self) -> None:
        super().__init__()
        self._seeds = np.random.default_rng(0)

    def forward(self, fn: Any, call: Call) -> Run:
        tensors, seed = map_present(to_tensor, call.arrays), int(self._seeds.integers(2**32))

        def outputs() -> Tensors:
            # Realizing a tensor discards its graph, so each pullback builds it again, with the same draws.
            Tensor.manual_seed(seed)
            return call.apply(fn, tensors)

        def pullback(cotangents: Arrays) -> Arrays:
            wanted = [tensors[index] for index in call.wrt]
            return to_arrays(_gradients(outputs(), wanted, map_present(to_tensor, cotangents)))

        return Run(to_arrays(outputs()), pullback)

    def second_order(
        self, fn: Any, call: Call, cotangents: Arrays, tangents: Sequence[Array]
    ) -> tuple[Arrays, Arrays]:
        tensors, weights = map_present(to_tensor, call.arrays), map_present(to_tensor, cotangents)
        wanted, directions = [tensors[index] for index in call.wrt], map_present(to_tensor, tangents)
        gradients = _gradients(call.apply(fn, tensors), wanted, weights)
        second = to_arrays(_gradients(gradients, wanted + present(weights), directions))
        return second[: len(wanted)], with_gaps(second[len(wanted) :], weights)

    def device_problem(self, device: str) -> str | None:
        if device in self.devices and (error := _compiler_error()):
            return f"its kernels need clang: install that, or name it in CC ({error})"
        return super().device_problem(device)

    def session(self, device: str) -> AbstractContextManager[Any]:
        # Neither of the last two changes a kernel: no pool of compiling processes, and no names for profiles.
        return Context(DEV="CPU", PARALLEL=0, TRACEMETA=0)

    def seed(self, seed: int, device: str) -> None:
        self._seeds = np.random.default_rng(seed)

    def versions(self) -> dict[str, str]:
        return {"tinygrad": importlib.metadata.version("tinygrad")}


@functools.cache
def _compiler_error(source: str = "") -> str | None:
    """Compiles past the disk cache, which would hide a missing compiler until the first new kernel."""
    try:
        with Context(DEV="CPU"):
            Device["CPU"].compiler.compile(source)
    except OSError as error:
        return one_line(error)
    except subprocess.CalledProcessError as error:
        return f"{error.cmd[0]} exits with {error.returncode}"
    return None


def _require_compiler_for(dtype: Any) -> None:
    lacking(dtype == dtypes.bfloat16 and _compiler_error("__bf16 x;"), "bfloat16 with a clang older than 15")


def _gradients(outputs: Tensors, wanted: Tensors, cotangents: Tensors) -> Tensors:
    """`Tensor.gradient` takes one output at a time."""
    pairs = [(y, cotangent) for y, cotangent in zip(outputs, cotangents) if cotangent is not None]
    by_output = [y.gradient(*wanted, gradient=cotangent) for y, cotangent in pairs]
    return [sum(parts[1:], parts[0]) for parts in zip(*by_output)]


def to_tensor(array: Array) -> Any:
    """In a buffer of its own. From NumPy, a 0-dim array would be a constant, which takes no gradient."""
    lacking(not hasattr(dtypes, array.dtype.name), array.dtype.name)
    _require_compiler_for(getattr(dtypes, array.dtype.name))
    if not array.size:
        return Tensor.empty(array.shape, dtype=array.dtype.name)
    return Tensor(array.tobytes(), dtype=array.dtype.name).realize().reshape(array.shape)


def to_arrays(tensors: Tensors) -> list[Array]:
    """Realized together, so that they share kernels as the gradients of a training step do."""
    for tensor in tensors:
        _require_compiler_for(tensor.dtype)
    stored = [tensor.contiguous() for tensor in tensors]
    if stored:
        Tensor.realize(*stored)
    # `numpy` gives bfloat16 as float32.
    return [
        tensor.numpy().astype(ml_dtypes.bfloat16) if tensor.dtype == dtypes.bfloat16 else tensor.numpy()
        for tensor in stored
    ]
