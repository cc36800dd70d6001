"""JAX as a backend: every forward, pullback, JVP and second derivative is jitted."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from harness.backends.built_in import BuiltInBackend, map_present
from harness.backends.protocol import Arrays, Run
from harness.model.call import Call
from harness.model.dtypes import ALL_DTYPES, Array
from harness.model.errors import one_line

Tensors = list[Any]

_NO_KERNEL = (
    "UNIMPLEMENTED",
    "forward-mode autodiff (jvp) to a custom_vjp",
    "does not accept dtype",
    "is not supported, see docstring for supported types",
    "is not supported by dot_general",
)


class JaxBackend(BuiltInBackend):
    """The built-in backend `jax`. A subclass that lists `ops` has its own functions checked."""

    _stock_name, _bindings = "jax", "harness.backends.jax_ops"
    dtypes = ALL_DTYPES
    devices: Sequence[str] = ("cpu", "cuda")
    level = "quick"

    def forward(self, fn: Any, call: Call) -> Run:
        with self._running(fn, call) as program:
            tensors = _to_device(call.arrays, call.device)
            try:
                outputs, transpose = (
                    program.linearized(tensors) if call.wrt else (program.outputs(tensors), None)
                )
            except Exception:
                # The outputs can be judged even where JAX has no derivative. The pullback raises again.
                outputs, transpose = program.outputs(tensors), None

        def pullback(cotangents: Arrays) -> Arrays:
            with self._running(fn, call):
                linear = transpose or program.linearized(tensors)[1]
                gradients = program.pull(linear, _to_device(cotangents, call.device), outputs)
                return map_present(np.array, gradients)

        devices = [str(output.device) for output in outputs]
        return Run([np.array(output) for output in outputs], pullback if call.wrt else None, None, devices)

    def jvp(self, fn: Any, call: Call, tangents: Sequence[Array]) -> Arrays:
        with self._running(fn, call) as program:
            operands = (_to_device(arrays, call.device) for arrays in (call.arrays, tangents))
            return map_present(np.array, program.push(*operands))

    def second_order(
        self, fn: Any, call: Call, cotangents: Arrays, tangents: Sequence[Array]
    ) -> tuple[Arrays, Arrays]:
        with self._running(fn, call) as program:
            operands = (_to_device(arrays, call.device) for arrays in (call.arrays, cotangents, tangents))
            to_inputs, to_cotangents = program.second_order(*operands)
        return map_present(np.array, to_inputs), map_present(np.array, to_cotangents)

    def needs_x64(self, call: Call) -> bool:
        """Without x64, float64 silently becomes float32. The catalogue's indices are int64 in any dtype."""
        return True

    def jit(self, fn: Any) -> Callable[[Any], Any]:
        """What compiles the functions that are made of `fn`."""
        return jax.jit  # type: ignore[no-any-return]

    @contextmanager
    def _running(self, fn: Any, call: Call) -> Iterator["_Program"]:
        needed = getattr(fn, "concrete", ())
        concrete = {
            index: array
            for index, (name, array) in enumerate(zip(call.names, call.arrays))
            if name.partition("[")[0] in needed
        }
        values = [(index, array.shape, array.tolist()) for index, array in concrete.items()]
        key = (id(fn), call.wrt, repr((call.args, call.kwargs, values)))
        if key not in self._programs:
            self._programs[key] = _Program(fn, call, concrete, self.jit(fn))
        with jax.enable_x64(self.needs_x64(call)):
            yield self._programs[key]

    @functools.cached_property
    def _programs(self) -> dict[Any, "_Program"]:
        """An item calls the same op many times with new values. Kept until its session ends."""
        return {}

    def is_unsupported(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError) or any(words in str(error) for words in _NO_KERNEL)

    def device_problem(self, device: str) -> str | None:
        try:
            device_named(device)
        except (RuntimeError, IndexError, ValueError) as error:
            return f"JAX finds no device {device} ({one_line(error)})"
        return None

    @contextmanager
    def session(self, device: str) -> Iterator[None]:
        # Without "highest", a GPU multiplies in TF32.
        with (
            jax.enable_x64(True),
            jax.default_matmul_precision("highest"),
            jax.default_device(device_named(device)),
            _persistent_cache(),
        ):
            try:
                yield
            finally:
                self._programs.clear()

    def echo(self, array: Array, device: str) -> tuple[Array, str | None]:
        (tensor,) = _to_device([array], device)
        return np.array(tensor), str(tensor.device)

    def versions(self) -> dict[str, str]:
        return {"jax": jax.__version__, "jaxlib": jaxlib.__version__}


@contextmanager
def _persistent_cache() -> Iterator[None]:
    """Keep compiled code on disk, unless the user has set up JAX's cache their own way."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        yield
        return
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    wanted = {
        "jax_compilation_cache_dir": str(home / "gradient-harness" / "jax"),
        # By default only compilations of over a second are kept, and none of these takes that long.
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {option: jax.config.values[option] for option in wanted}
    _configure_cache(wanted)
    try:
        yield
    finally:
        _configure_cache(before)


def _configure_cache(options: dict[str, Any]) -> None:
    for option, value in options.items():
        jax.config.update(option, value)
    compilation_cache.reset_cache()


class _Program:
    """The jitted functions of one op with one set of plain arguments. Each compiles when first called."""

    def __init__(self, fn: Any, call: Call, concrete: dict[int, Array], jit: Callable[[Any], Any]) -> None:
        self._fn, self._call, self._concrete = fn, call, concrete
        self.outputs = jit(self._outputs)
        self.linearized = jit(self._linearized)
        # JAX keeps compiled code for as long as its function lives, and this one dies with the program.
        self.pull = jit(functools.partial(pull))
        self.push = jit(self._push)
        self.second_order = jit(self._second_order)

    def _outputs(self, tensors: Tensors) -> Tensors:
        given = [self._concrete.get(index, tensor) for index, tensor in enumerate(tensors)]
        return [jnp.asarray(output) for output in self._call.apply(self._fn, given)]

    def _wanted(self, tensors: Tensors) -> Tensors:
        return [tensors[index] for index in self._call.wrt]

    def _of_wanted(self, tensors: Tensors) -> Callable[[Tensors], Tensors]:
        def outputs(wanted: Tensors) -> Tensors:
            varied = dict(zip(self._call.wrt, wanted))
            return self._outputs([varied.get(index, tensor) for index, tensor in enumerate(tensors)])

        return outputs

    def _linearized(self, tensors: Tensors) -> tuple[Tensors, Any]:
        return jax.vjp(self._of_wanted(tensors), self._wanted(tensors))

    def _push(self, tensors: Tensors, tangents: Tensors) -> Tensors:
        outputs, pushed = jax.jvp(self._of_wanted(tensors), [self._wanted(tensors)], [tangents])
        return [tangent if _inexact(output) else None for output, tangent in zip(outputs, pushed)]

    def _second_order(self, tensors: Tensors, cotangents: Tensors, tangents: Tensors) -> Any:
        def gradients(point: tuple[Tensors, Tensors]) -> Tensors:
            outputs, transpose = jax.vjp(self._of_wanted(tensors), point[0])
            return pull(transpose, point[1], outputs)

        first, transpose = jax.vjp(gradients, (self._wanted(tensors), cotangents))
        return pull(transpose, tangents, first)


def pull(transpose: Any, cotangents: Tensors, outputs: Tensors) -> Any:
    """The VJP in the harness's convention. JAX's is the plain transpose, with no conjugates."""
    weights = [_weight(cotangent, output) for cotangent, output in zip(cotangents, outputs, strict=True)]
    return jax.tree.map(jnp.conj, transpose(weights)[0])


def _weight(cotangent: Any, output: Any) -> Any:
    if not _inexact(output):
        return np.zeros(output.shape, jax.dtypes.float0)
    return jnp.zeros_like(output) if cotangent is None else jnp.conj(cotangent)


def _inexact(tensor: Any) -> bool:
    return jnp.issubdtype(tensor.dtype, jnp.inexact)


def device_named(name: str) -> Any:
    platform, _, index = name.partition(":")
    return jax.devices(platform)[int(index or 0)]


def _to_device(arrays: Arrays, device: str) -> Tensors:
    # A copy, since on the CPU JAX may keep the array's own memory, and read it after the call returns.
    return jax.device_put(map_present(np.array, arrays), device_named(device))
