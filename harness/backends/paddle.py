"""Paddle as two backends, the dynamic graph and the static one, over one table of bindings."""

import faulthandler
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

# On import, Paddle warns about tools that only its extension builder needs.
with warnings.catch_warnings(action="ignore"):
    import paddle

from harness.backends.built_in import BuiltInBackend, map_present, present, with_gaps
from harness.backends.protocol import Arrays, Run
from harness.model.call import Call
from harness.model.dtypes import ALL_DTYPES, DTYPES, Array
from harness.model.layouts import is_plain, storage_of

_BFLOAT16 = DTYPES["bfloat16"].numpy
_NOT_IMPLEMENTED = re.compile(
    r"\(Unimplemented\)|kernel `\w+` is not registered|doesn't have any grad op"
    r"|does not have '.*' op registered|(data type of .*|tensor's dtype) must be|Check data type error for op"
    # How a static program finds that an op has no kernel for a dtype.
    r"|kernel output args \(0\) defs should equal"
)
# A program falls back to oneDNN for bfloat16, whose refusal arrives as a bare C++ exception.
_NO_ONEDNN_KERNEL = re.compile(r"\Astd::exception\Z|OneDNN works only for inference|Layer Norm supports only")
_BUILD_STACK = re.compile(r"\A\s*In user code:.*?^\s*(?=\w+Error: )", re.DOTALL | re.MULTILINE)


class _Paddle(BuiltInBackend):
    dtypes = ALL_DTYPES
    pinned_errors = ("combinations",)
    _bindings = "harness.backends.paddle_ops"

    def __init__(self) -> None:
        super().__init__()
        # Paddle's handler allocates, so after a kernel has corrupted the heap it hangs instead of dying.
        paddle.disable_signal_handler()
        # That took away the handler which prints a crash's stack, too.
        if faulthandler.is_enabled():
            faulthandler.disable()
            faulthandler.enable(2)

    def seed(self, seed: int, device: str) -> None:
        paddle.seed(seed % 2**63)

    def is_unsupported(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError) or bool(_NOT_IMPLEMENTED.search(str(error)))

    def versions(self) -> dict[str, str]:
        return {"paddle": paddle.__version__}


class PaddleBackend(_Paddle):
    """Paddle's dynamic graph. A subclass that lists `ops` has its own functions checked."""

    _stock_name = "paddle"
    strides = True

    def forward(self, fn: Any, call: Call) -> Run:
        tensors = _tensors(call)
        outputs = call.apply(fn, tensors)
        last_cotangents: list[Any] = []

        def pullback(cotangents: Arrays) -> Arrays:
            last_cotangents[:] = map_present(_tensor, cotangents)
            return _arrays(_differentiate(_eager_grad, outputs, _wanted(call, tensors), last_cotangents))

        def read_back() -> tuple[Arrays, Arrays, Arrays]:
            return _arrays(tensors), _arrays(outputs), _arrays(last_cotangents)

        return Run([_array(output.numpy()) for output in outputs], pullback, read_back)

    def second_order(
        self, fn: Any, call: Call, cotangents: Arrays, tangents: Sequence[Array]
    ) -> tuple[Arrays, Arrays]:
        tensors = _tensors(call)
        inputs = _wanted(call, tensors)
        weights = map_present(lambda cotangent: _tensor(cotangent, tracked=True), cotangents)
        gradients = _differentiate(_eager_grad, call.apply(fn, tensors), inputs, weights, create_graph=True)
        if all(gradient.stop_gradient for gradient in present(gradients)):
            raise NotImplementedError("the gradients are not differentiable: they carry no graph")
        directions = list(map(_tensor, tangents))
        second = _arrays(_differentiate(_eager_grad, gradients, inputs + present(weights), directions))
        return second[: len(inputs)], with_gaps(second[len(inputs) :], weights)

    @contextmanager
    def session(self, device: str) -> Iterator[None]:
        with _graph_mode(dynamic=True), paddle.set_grad_enabled(True):
            yield


class StaticPaddleBackend(_Paddle):
    """Paddle's static graph: each forward and each pullback is a program, run by an executor."""

    _stock_name = "paddle-static"

    def __init__(self) -> None:
        super().__init__()
        # The checks repeat a call with other values, and building a program costs far more than running it.
        self._programs: dict[tuple[Any, ...], _Program] = {}

    def forward(self, fn: Any, call: Call) -> Run:
        draws = paddle.get_rng_state("cpu")

        def pullback(cotangents: Arrays) -> Arrays:
            # This program holds the forward too, which must draw the same random numbers again.
            with _random_state(draws):
                return self._run(fn, call, cotangents)

        return Run(self._run(fn, call, None), pullback)

    def _run(self, fn: Any, call: Call, cotangents: Arrays | None) -> list[Any]:
        arrays = [*call.arrays, *(cotangents or ())]
        types = map_present(lambda array: (array.shape, array.dtype), arrays)
        key = (fn, repr((call.args, call.kwargs)), call.wrt, *types)
        if key not in self._programs:
            self._programs[key] = _Program(fn, call, cotangents)
        return self._programs[key].run(arrays)

    @contextmanager
    def session(self, device: str) -> Iterator[None]:
        with _graph_mode(dynamic=False):
            try:
                yield
            finally:
                self._programs.clear()


class _Program:
    """A call's outputs or, given cotangents, its gradients, for any arrays of the same shapes and dtypes."""

    def __init__(self, fn: Any, call: Call, cotangents: Arrays | None) -> None:
        self._program = paddle.static.Program()
        self._executor = paddle.static.Executor(paddle.CPUPlace())
        # A scope of its own, so that no variable outlives the program.
        self._scope = paddle.static.Scope()
        with paddle.static.program_guard(self._program, paddle.static.Program()):
            inputs = [_placeholder(place, array, array.shape) for place, array in enumerate(call.arrays)]
            for value in _wanted(call, inputs):
                value.stop_gradient = False
            self._results: Sequence[Any] = call.apply(fn, inputs)
            if cotangents is not None:
                weights = [
                    None if cotangent is None else _placeholder(place, cotangent, output.shape)
                    for place, (output, cotangent) in enumerate(zip(self._results, cotangents), len(inputs))
                ]
                wanted = _wanted(call, inputs)
                self._results = _differentiate(paddle.static.gradients, self._results, wanted, weights)

    def run(self, arrays: Arrays) -> list[Any]:
        feed = {
            f"fed_{place}": _carried(array).copy() for place, array in enumerate(arrays) if array is not None
        }
        try:
            fetched = self._executor.run(self._program, feed, present(self._results), scope=self._scope)
        except Exception as error:
            has_bfloat16 = any(array.dtype == np.uint16 for array in feed.values())
            if has_bfloat16 and _NO_ONEDNN_KERNEL.search(str(error)):
                raise NotImplementedError("oneDNN has no such bfloat16 kernel on this CPU") from error
            # Reports show an error's first line, and an executor puts the cause after a Python stack.
            error.args = (_BUILD_STACK.sub("", str(error)),)
            raise
        return with_gaps(map(_array, fetched), self._results)


def _placeholder(place: int, array: Array, shape: Sequence[int]) -> Any:
    return paddle.static.data(f"fed_{place}", list(shape), array.dtype.name)


@contextmanager
def _graph_mode(*, dynamic: bool) -> Iterator[None]:
    """Paddle's mode and device are global: set them, and put back what the caller had."""
    was_dynamic, device = paddle.in_dynamic_mode(), paddle.get_device()
    switch = {True: paddle.disable_static, False: paddle.enable_static}
    switch[dynamic]()
    paddle.set_device("cpu")
    try:
        yield
    finally:
        switch[was_dynamic]()
        paddle.set_device(device)


@contextmanager
def _random_state(state: Any) -> Iterator[None]:
    before = paddle.get_rng_state("cpu")
    paddle.set_rng_state(state, "cpu")
    try:
        yield
    finally:
        paddle.set_rng_state(before, "cpu")


def _differentiate(
    grad: Callable[..., Any],
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    cotangents: Sequence[Any],
    **options: bool,
) -> Sequence[Any]:
    """`grad` over those outputs that have both a graph and a cotangent."""
    pairs = [
        (output, cotangent)
        for output, cotangent in zip(outputs, cotangents)
        if output is not None and cotangent is not None and not output.stop_gradient
    ]
    if not pairs or not inputs:
        return [None] * len(inputs)
    return grad([output for output, _ in pairs], inputs, [cotangent for _, cotangent in pairs], **options)


def _eager_grad(*arguments: Any, create_graph: bool = False) -> Any:
    # A backward that raises leaves gradients turned off, and the next check would be blamed.
    with paddle.set_grad_enabled(True):
        return paddle.grad(*arguments, retain_graph=True, create_graph=create_graph, allow_unused=True)


def _wanted(call: Call, tensors: Sequence[Any]) -> list[Any]:
    return [tensors[index] for index in call.wrt]


def _tensors(call: Call) -> list[Any]:
    return [_tensor(array, tracked=index in call.wrt) for index, array in enumerate(call.arrays)]


def _tensor(array: Array, tracked: bool = False) -> Any:
    """A copy of the array, with its strides and offset."""
    if is_plain(array) or not array.size:
        tensor = paddle.to_tensor(_carried(array))
    else:
        storage, strides, offset = storage_of(array)
        tensor = paddle.as_strided(_tensor(storage), array.shape, strides, offset * array.itemsize).detach()
    tensor.stop_gradient = not tracked
    return tensor


def _carried(array: Array) -> Array:
    """Paddle exchanges bfloat16 with NumPy as uint16."""
    return array.view(np.uint16) if array.dtype == _BFLOAT16 else array


def _array(carried: Array) -> Array:
    return carried.view(_BFLOAT16) if carried.dtype == np.uint16 else carried


def _arrays(tensors: Sequence[Any]) -> Arrays:
    return map_present(lambda tensor: _array(tensor.numpy()), tensors)
