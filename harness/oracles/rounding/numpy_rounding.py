"""An array whose arithmetic rounds as a kernel's would, so that a NumPy reference shows its cancellation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from harness.model import allowances
from harness.model.dtypes import FLOAT32_ROUNDOFF, Array
from harness.oracles.rounding import equal_terms
from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.rules import NUMPY_ARITHMETIC, rule_of, terms_of

_NOISE: ContextVar[Noise] = ContextVar("noise")
_METHODS = {"reduce": "sum", "reduceat": "sum", "accumulate": "cumsum"}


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
        """Weights that a kernel computes from coordinates of this size, and so rounds as coarsely."""
        noise = _NOISE.get()
        error = noise.accumulator * size * noise.grants(allowances.COORDINATES)
        return noise.absolute(constants, error * (constants != 0))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        operands = [x.view(np.ndarray) if type(x) is NoisyArray else x for x in inputs]
        targets = options.get("out")
        options = options and {key: plain(value) for key, value in options.items()}
        name, noise = ufunc.__name__, _NOISE.get()
        function = getattr(ufunc, method)
        if (name, method) == ("add", "at") and _is_floating(operands[2]):
            return _add_at(noise, *operands)
        result = function(*operands, **options)
        if not _is_floating(result):
            return noisy(result)
        result = np.asarray(result)
        if rule_of(name) == "exact":
            if (name, method) == ("maximum", "reduce"):
                noise.peak, noise.exponentiated = result, False
        elif "where" in options and method == "__call__":
            result = np.where(options["where"], noise.stored(result), result)
        elif name == "divide":
            result = noise.stored(result, extra=_softmax_error(noise, result))
        else:
            noise.exponentiated |= name == "exp"
            if method == "__call__" and not ufunc.signature:
                result = noise.stored(result)
            else:
                result = _computed(noise, _METHODS.get(method, name), function, operands, options, result)
        if targets:
            options["out"][0][...] = result
            return targets[0]
        return result.view(NoisyArray)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        operands, options = plain(args), {key: plain(value) for key, value in kwargs.items()}
        result = function(*operands, **options)
        name, noise = function.__name__, _NOISE.get()
        rule = rule_of(name)
        if name in ("max", "amax") and _is_floating(result):
            noise.peak, noise.exponentiated = np.asarray(result), False
        elif rule == "factorization" and _is_floating(operands[0]):
            result = function(noise.as_a_whole(operands[0]), *operands[1:], **options)
            rounded = noise.stored if name.endswith("det") else noise.as_a_whole
            result = _map_parts(lambda part: rounded(np.asarray(part)), result)
        elif rule not in ("exact", "once") and _is_floating(result):
            result = _computed(noise, name, function, operands, options, np.asarray(result))
        elif name in NUMPY_ARITHMETIC or function.__module__.startswith(("numpy.linalg", "numpy.fft")):
            result = _map_floating(noise.stored, result)
        return noisy(result)


def noisy(value: Any) -> Any:
    return _map_floating(lambda array: array.view(NoisyArray), value)


def plain(value: Any) -> Any:
    return _map_parts(lambda part: part.view(np.ndarray) if type(part) is NoisyArray else part, value)


def _map_floating(change: Callable[[Array], Array], value: Any) -> Any:
    return _map_parts(lambda part: change(np.asarray(part)) if _is_floating(part) else part, value)


def _map_parts(change: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, (list, tuple)):
        return change(value)
    parts = [_map_parts(change, part) for part in value]
    return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)


def _is_floating(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "fc"


def _add_at(noise: Noise, total: Array, index: Any, values: Array) -> None:
    """Values that a repeated index sends to one place are a sum like any other."""
    counts = np.zeros(total.shape, np.intp)
    np.add.at(counts, index, 1)
    terms = int(counts.max(initial=0))
    if not noise.is_long(terms):
        return np.add.at(total, index, values)
    np.add.at(total, index, noise.summand(np.asarray(values), terms))
    error = noise.summing(terms)
    if terms >= equal_terms.LEAST_REPEATS and total.dtype.kind == "f":
        places = np.arange(total.size).reshape(total.shape)[index]
        longest = np.broadcast_to(values, places.shape)[places == counts.argmax()]
        steps = equal_terms.roundings_of_equal_terms(longest)
        error += equal_terms.relative_drift(noise, steps, noise.roundoff)
    total[...] = noise.relative(total, error * np.sqrt(counts / terms))


def _softmax_error(noise: Noise, quotient: Array) -> Any:
    """A maximum, an exponential and a division, in that order, are taken for a softmax."""
    peak = noise.peak
    if peak is None or not noise.exponentiated or peak.ndim not in (0, quotient.ndim):
        return 0.0
    if any(size not in (1, full) for size, full in zip(peak.shape, quotient.shape)):
        return 0.0
    noise.peak = None
    return noise.rebuilt_softmax(peak)


def _computed(
    noise: Noise, name: str, function: Callable[..., Any], operands: Any, options: Any, result: Array
) -> Array:
    terms, summed = terms_of(name, operands, result) if result.size else (1, None)
    if summed is not None and _is_floating(operands[summed]) and noise.is_long(terms):
        summand = noise.summand(np.asarray(operands[summed]), terms)
        result = np.asarray(function(*operands[:summed], summand, *operands[summed + 1 :], **options))
    if name in ("sum", "mean") and noise.is_long(terms, FLOAT32_ROUNDOFF):
        result = _drifted(noise, name, operands, options, result)
    return noise.stored(result, terms)


def _drifted(noise: Noise, name: str, operands: Any, options: Any, result: Array) -> Array:
    axis = options.get("axis", operands[1] if len(operands) > 1 else None)
    if type(operands[0]) is not np.ndarray or not isinstance(axis, int | tuple | None):
        return result
    args = torch.from_numpy(operands[0].copy()), (axis,) if isinstance(axis, int) else axis
    drift = equal_terms.drift_of_equal_terms(noise, name, args, torch.tensor(result), noise.roundoff)
    return result if drift is None else noise.absolute(result, drift)
