"""An array whose arithmetic rounds as a kernel's would, so that a NumPy reference shows its cancellation."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from harness.judge.noise import Noise
from harness.model.dtypes import Array

_NOISE: ContextVar[Noise] = ContextVar("noise")
_EXACT_UFUNCS = frozenset(
    """negative positive conjugate sign floor ceil trunc rint maximum minimum fmax fmin clip
    copysign heaviside absolute fabs""".split()
)
_SUMS = frozenset(["sum", "nansum", "mean", "nanmean", "var", "std", "prod", "trace", "bincount", "norm"])
_FACTORIZING = frozenset(["svd", "eigh", "eigvalsh", "qr", "cholesky", "solve", "inv", "pinv"])
_SCANS = frozenset(["cumsum", "cumprod"])
_CONTRACTIONS = frozenset(
    ["matmul", "vecdot", "einsum", "tensordot", "dot", "vdot", "inner", "convolve", "correlate"]
)
_OTHER_ARITHMETIC = frozenset(
    ["outer", "kron", "cross", "diff", "sinc", "interp", "angle", "i0", "polyval", "trapezoid"]
)


@contextmanager
def rounding(noise: Noise) -> Iterator[None]:
    token = _NOISE.set(noise)
    try:
        yield
    finally:
        _NOISE.reset(token)


class NoisyArray(np.ndarray):
    @staticmethod
    def blurred(constants: Array, size: float) -> Array:
        """Constants that a kernel computes from numbers of this size, with the absolute error that leaves."""
        noise = _NOISE.get()
        errors = noise.draw(constants.shape) * (noise.scale * noise.precision.accumulator * size)
        return np.asarray(constants + errors * (constants != 0))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        operands = [each.view(np.ndarray) if type(each) is NoisyArray else each for each in inputs]
        targets = options.get("out")
        if options:
            options = {key: plain(value) for key, value in options.items()}
        name, noise = ufunc.__name__, _NOISE.get()
        function = getattr(ufunc, method)
        if (name, method) == ("add", "at") and _is_floating(operands[2]):
            operands[2] = _scattered_terms(noise, *operands)
        result = function(*operands, **options)
        if not _is_floating(result):
            return noisy(result)
        result = np.asarray(result)
        if name in _EXACT_UFUNCS:
            if name == "maximum" and method == "reduce":
                noise.saw_maximum(result)
        elif "where" in options and method == "__call__":
            result = np.where(options["where"], noise.stored(result), result)
        elif method != "__call__" or name in _CONTRACTIONS:
            kind = {"reduce": "sum", "accumulate": "cumsum"}.get(method, name)
            result = _summed(noise, kind, function, operands, options, result)
        elif name == "divide":
            result = noise.quotient(result)
        else:
            if name == "exp":
                noise.saw_exponential()
            result = noise.stored(result)
        if targets:
            options["out"][0][...] = result
            return targets[0]
        return result.view(NoisyArray)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        operands, options = plain(args), {key: plain(value) for key, value in kwargs.items()}
        result = function(*operands, **options)
        name, noise = function.__name__, _NOISE.get()
        if name in ("max", "amax") and _is_floating(result):
            noise.saw_maximum(np.asarray(result))
        elif (name in _SUMS or name in _SCANS or name in _CONTRACTIONS) and _is_floating(result):
            result = _summed(noise, name, function, operands, options, np.asarray(result))
        elif name in _FACTORIZING and _is_floating(operands[0]):
            result = function(noise.as_a_whole(operands[0]), *operands[1:], **options)
            result = _each(lambda part: noise.as_a_whole(np.asarray(part)), result)
        elif name in _OTHER_ARITHMETIC or function.__module__.startswith(("numpy.linalg", "numpy.fft")):
            result = _each(
                lambda part: noise.stored(np.asarray(part)) if _is_floating(part) else part, result
            )
        return noisy(result)


def noisy(value: Any) -> Any:
    return _each(lambda part: np.asarray(part).view(NoisyArray) if _is_floating(part) else part, value)


def plain(value: Any) -> Any:
    return _each(lambda part: part.view(np.ndarray) if type(part) is NoisyArray else part, value)


def _each(change: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return change(value)
    parts = [_each(change, part) for part in value]
    return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)


def _is_floating(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc"


def _scattered_terms(noise: Noise, total: Array, index: Any, values: Array) -> Array:
    """Values that a repeated index sends to one place are a sum like any other."""
    counts = np.zeros(total.shape, np.intp)
    np.add.at(counts, index, 1)
    terms = int(counts.max(initial=0))
    return noise.summand(np.asarray(values), terms) if noise.is_long(terms) else values


def _summed(
    noise: Noise, name: str, function: Callable[..., Any], operands: Any, options: Any, result: Array
) -> Array:
    arrays = [each for each in operands if _is_floating(each)]
    if not (arrays and result.size):
        return noise.stored(result)
    if name in _SCANS:
        terms: float = max(result.shape, default=1)
    elif name == "matmul":
        terms = np.shape(operands[0])[-1]
    elif name in _CONTRACTIONS and len(arrays) > 1:
        terms = math.sqrt(arrays[0].size * arrays[1].size / result.size)
    else:
        terms = arrays[0].size / result.size
    if noise.is_long(terms) and name not in ("prod", "cumprod"):
        summand = noise.summand(np.asarray(arrays[0]), terms)
        result = np.asarray(
            function(*(summand if each is arrays[0] else each for each in operands), **options)
        )
    return noise.stored(result, terms)
