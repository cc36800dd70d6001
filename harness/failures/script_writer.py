"""What the script of a failure says in any framework. A subclass spells tensors and derivatives."""

import keyword
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from harness.backends.torch_arrays import to_array
from harness.failures.record import Record
from harness.failures.source import definition_of, kernel_source, names_defined
from harness.failures.wording import literal
from harness.judge.finite_differences.directional import tangents_for
from harness.judge.task import Task
from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.model.finding import Sample
from harness.model.ragged import Ragged
from harness.model.tree import Slot
from harness.oracles.catalogue import OpOracle

# A larger tensor is loaded from the saved file, not written out.
_LARGEST_LITERAL = 300
# Of a larger result, only the worst element is printed.
_LARGEST_PRINTED = 16
_OWN_NAMES = re.compile(
    r"torch|jax|jnp|np|mx|backend|form|kernel|run|saved|inputs|result|got|expected|inf|nan|grads|forward"
    r"|gradients|compute|[gt]\d*"
)


class Writer:
    # The package whose version the script names.
    framework: str
    # Statement to the modules that it imports, by the names that it gives them.
    imports: Mapping[str, Mapping[str, ModuleType]]

    def __init__(self, task: Task, sample: Sample, part: Record) -> None:
        self.task, self.sample, self.call, self.part = task, sample, sample.call, part
        self.device = task.call.device
        self.loads = False
        self.definitions, self.kernel = self.source()
        self.names = _identifiers(self.call.names, names_defined(self.definitions))
        self.wanted = [self.names[index] for index in self.call.wrt]
        self.outputs = self._output_expressions()
        self.pulled = [at for at, cotangent in enumerate(sample.cotangents or ()) if cotangent is not None]
        first: tuple[str, int] = next(iter(part["compared"]), ("", 0))
        self.kind, self.position = first

    def source(self) -> tuple[list[str], str]:
        """Top-level statements, and the expression for the kernel."""
        namespaces = {name: module for modules in self.imports.values() for name, module in modules.items()}
        statements, kernel = kernel_source(self.task.backend, self.call.op, namespaces)
        ragged = "Ragged(" in self.invocation(self.call.names)
        return [*(definition_of(Ragged) if ragged else ()), *statements], kernel

    def set_up(self) -> list[str]:
        """The framework's settings, as the backend had them."""
        return []

    def tensor(self, array: Array, key: str = "", index: int = 0) -> str:
        """An expression for the array, which is `key[index]` of the saved file if a key is given."""
        raise NotImplementedError

    def body(self) -> Iterator[str]:
        raise NotImplementedError

    def stored(self, array: Array, key: str, index: int) -> str | None:
        """The torch tensor in the saved file, for an array that is too large to write out."""
        if array.size <= _LARGEST_LITERAL or not key:
            return None
        self.loads = True
        return f"saved[{key!r}][{index}]"

    def _output_expressions(self) -> list[str]:
        assert isinstance(self.task.oracle, OpOracle)
        try:
            args, kwargs = self.call.bind([widen(array) for array in self.call.arrays])
            with np.errstate(all="ignore"):
                return list(_leaves(self.task.oracle.op.forward(*args, **kwargs), "result"))
        except Exception:
            # The case is invalid, so there is no telling what comes back.
            return ["result"]

    def tensors(self) -> dict[str, str]:
        """By name: the inputs, then the cotangents `g` and the tangents `t` that the failure needs."""
        found = {
            name: self.tensor(array, "inputs", index)
            for index, (name, array) in enumerate(zip(self.names, self.call.arrays))
        }
        for index, cotangent in enumerate(self.sample.cotangents or ()):
            if cotangent is not None and self.kind not in ("output", "tangent"):
                found[f"g{index}"] = self.tensor(cotangent, "cotangents", index)
        if self.kind in ("tangent", "second derivative"):
            for index, tangent in zip(self.call.wrt, tangents_for(self.call, self.task.settings.seed)):
                found[f"t{index}"] = self.tensor(tangent)
        return found

    def invocation(self, tensors: Sequence[str]) -> str:
        words = [_source(arg, tensors) for arg in self.call.args]
        for key, value in self.call.kwargs.items():
            text = _source(value, tensors)
            words.append(f"{key}={text}" if _is_name(key) else f"**{{{key!r}: {text}}}")
        return f"kernel({', '.join(words)})"

    def leaf(self) -> str:
        """The input or cotangent in which a second derivative is wrong."""
        count = len(self.names)
        return self.names[self.position] if self.position < count else f"g{self.position - count}"

    def comparing(self) -> Iterator[str]:
        """Statements that print `got` and what it should be."""
        expected = to_array(self.part["expected"][0])
        if expected.size <= _LARGEST_PRINTED:
            yield "print('got:     ', got.tolist())"
            yield f"print('expected:', {literal(_readable(expected))})"
            return
        actual, bound = (to_array(self.part[key][0]) for key in ("actual", "bound"))
        with np.errstate(all="ignore"):
            errors = np.abs(actual * 1.0 - expected) - bound
        same = (np.isnan(expected) & np.isnan(actual)) | (actual == expected)
        worst = np.unravel_index(np.argmax(np.where(same, -np.inf, errors)), expected.shape)
        index = [int(at) for at in worst]
        yield f"print('got:     ', got{index}.item(), 'at {index}')"
        yield f"print('expected:', {literal(_readable(np.asarray(expected[worst])))})"


def _readable(expected: Array) -> Array:
    """With the reference's own rounding left out, so that 2 does not read 1.9999999999999996."""
    if expected.dtype.kind != "f":
        return expected
    rounded = [float(f"{value:.13g}") for value in expected.flat]
    return round_to(np.reshape(rounded, expected.shape), dtype_of(expected))


def _is_name(text: Any) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)


def _identifiers(names: Sequence[str], taken: Collection[str]) -> list[str]:
    chosen: list[str] = []
    for name in names:
        word = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
        word = word if _is_name(word) else f"x_{word}"
        while word in chosen or word in taken or _OWN_NAMES.fullmatch(word):
            word += "_"
        chosen.append(word)
    return chosen


def _leaves(value: Any, expression: str) -> Iterator[str]:
    """An expression for each output, in the order of `flatten_outputs`."""
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{expression}[{index}]")
    elif isinstance(value, Ragged):
        yield f"{expression}.data"
        yield from (f"{expression}.lod()[{level}]" for level in range(len(value.lod())))
    elif value is not None:
        yield expression


def _source(value: Any, tensors: Sequence[str]) -> str:
    match value:
        case Slot():
            return tensors[value.index]
        case Ragged():
            return f"Ragged({_source(value.data, tensors)}, {value.recursive_sequence_lengths()})"
        case list():
            return f"[{', '.join(_source(item, tensors) for item in value)}]"
        case tuple():
            return f"({', '.join(_source(item, tensors) for item in value)}{',' if len(value) == 1 else ''})"
        case Mapping():
            return f"{{{', '.join(f'{key!r}: {_source(item, tensors)}' for key, item in value.items())}}}"
        case np.generic():
            return repr(value.item())
        case complex() if not math.isfinite(abs(value)):
            return f"complex({value.real}, {value.imag})"
    return repr(value)
