"""A saved failure as a short script that needs only torch, fit for an upstream report."""

import keyword
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.backends.torch import TorchBackend
from harness.backends.torch_arrays import to_array
from harness.failures import store
from harness.failures.record import Record, SavedFailure
from harness.failures.source import definition_of, kernel_source
from harness.failures.wording import literal
from harness.judge.directional import tangents_for
from harness.judge.task import Task
from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.model.errors import UsageError
from harness.model.finding import Sample
from harness.model.layouts import is_plain, storage_of
from harness.model.ragged import Ragged
from harness.model.tree import Slot
from harness.oracles.catalogue import OpOracle

# A larger tensor is loaded from the saved file, not written out.
_LARGEST_LITERAL = 300
# Of a larger result, only the worst element is printed.
_LARGEST_PRINTED = 16
_OWN_NAMES = re.compile(r"torch|kernel|run|saved|inputs|result|got|expected|inf|nan|grads|[gt]\d*")


def script_for(task: Task, saved: SavedFailure, file: Path) -> str:
    if not isinstance(task.backend, TorchBackend):
        raise UsageError(f"--script writes torch code, and {task.backend.name} is not a torch backend")
    record = store.read(file)
    sample = saved.shrunk or saved.sample or Sample("", saved.call)
    writer = _Writer(task, sample, record["shrunk"] or record)
    body = [*writer.inputs(), *writer.calling(), *writer.showing()]
    statements, kernel = kernel_source(task.backend, task.call.op)
    if "Ragged(" in "".join(body):
        statements = [*definition_of(Ragged), *statements]
    if task.backend.compiles:
        kernel = f"torch.compile({kernel}, fullgraph=True)"
    imports = ["import torch"]
    if re.search(r"\b(inf|nan)\b", "\n".join(body)):
        imports.insert(0, "from math import inf, nan")
    if writer.loads:
        part = '["shrunk"]' * bool(saved.shrunk)
        body.insert(0, f"saved = torch.load({str(file.resolve())!r}, weights_only=True){part}")
    headline = f"{saved.op}: {writer.part['headline']} {sample.detail}".rstrip()
    header = [headline, f"seen with torch {record['environment']['torch']} on {saved.device}"]
    # A future import is of no use here, and would have to come first.
    top = [each for each in dict.fromkeys([*imports, *statements]) if "__future__" not in each]
    spaced = (f"\n{each}\n" if "\n" in each else each for each in top)
    comments = (f"# {''.join(filter(str.isprintable, line))}" for line in header)
    return "\n".join([*comments, *spaced, "", f"kernel = {kernel}", *body]).replace("\n\n\n", "\n\n")


class _Writer:
    def __init__(self, task: Task, sample: Sample, part: Record) -> None:
        self.task, self.sample, self.call, self.part = task, sample, sample.call, part
        self.device = task.call.device
        self.loads = False
        self.names = _identifiers(self.call.names)
        self.wanted = f"[{', '.join(self.names[index] for index in self.call.wrt)}]"
        self.outputs = self._output_expressions()
        self.pulled = [at for at, each in enumerate(sample.cotangents or ()) if each is not None]
        first: tuple[str, int] = next(iter(part["compared"]), ("", 0))
        self.kind, self.position = first

    def _output_expressions(self) -> list[str]:
        assert isinstance(self.task.oracle, OpOracle)
        try:
            args, kwargs = self.call.bind([widen(array) for array in self.call.arrays])
            with np.errstate(all="ignore"):
                return list(_leaves(self.task.oracle.op.forward(*args, **kwargs), "result"))
        except Exception:
            # The case is invalid, so there is no telling what comes back.
            return ["result"]

    def _tensor(self, array: Array, key: str = "", index: int = 0) -> str:
        if array.size > _LARGEST_LITERAL and key:
            self.loads = True
            stored = f"saved[{key!r}][{index}]"
            if self.device == "cpu":
                return stored
            return f"torch.empty(0, dtype={stored}.dtype, device={self.device!r}).set_(" + (
                f"{stored}.untyped_storage().to(device={self.device!r}), {stored}.storage_offset(), "
                f"{stored}.shape, {stored}.stride())"
            )
        options = f"dtype=torch.{dtype_of(array).name}" + f", device={self.device!r}" * (self.device != "cpu")
        if not array.size:
            return f"torch.empty({array.shape}, {options})"
        if is_plain(array):
            return f"torch.tensor({literal(array)}, {options})"
        storage, strides, offset = storage_of(array)
        return f"torch.tensor({literal(storage)}, {options}).as_strided({array.shape}, {strides}, {offset})"

    def inputs(self) -> Iterator[str]:
        for index, (name, array) in enumerate(zip(self.names, self.call.arrays)):
            tracked = ".requires_grad_()" * (index in self.call.wrt)
            yield f"{name} = {self._tensor(array, 'inputs', index)}{tracked}"
        for index in self.pulled if self.kind not in ("output", "tangent") else ():
            cotangent = (self.sample.cotangents or ())[index]
            assert cotangent is not None
            tracked = ".requires_grad_()" * (self.kind == "second derivative")
            yield f"g{index} = {self._tensor(cotangent, 'cotangents', index)}{tracked}"
        if self.kind in ("tangent", "second derivative"):
            for index, tangent in zip(self.call.wrt, tangents_for(self.call, self.task.settings.seed)):
                yield f"t{index} = {self._tensor(tangent)}"

    def _invocation(self, tensors: Sequence[str]) -> str:
        tensors = [f"{name}.clone()" if at in self.call.mutates else name for at, name in enumerate(tensors)]
        words = [_source(each, tensors) for each in self.call.args]
        for key, value in self.call.kwargs.items():
            text = _source(value, tensors)
            words.append(f"{key}={text}" if _is_name(key) else f"**{{{key!r}: {text}}}")
        return f"kernel({', '.join(words)})"

    def _backward(self, sign: str = "", options: str = "") -> str:
        outputs = ", ".join(self.outputs[index] for index in self.pulled)
        cotangents = ", ".join(f"{sign}g{index}" for index in self.pulled)
        arguments = f"[{outputs}], {self.wanted}, [{cotangents}]{options}"
        return f"torch.autograd.grad({arguments}, materialize_grads=True)"

    def calling(self) -> Iterator[str]:
        variant = self.sample.variant
        if variant == "poisoned-memory":
            yield "torch.use_deterministic_algorithms(True, warn_only=True)  # fills fresh memory with NaN"
        if self.kind == "tangent":
            yield "torch.autograd.forward_ad.enter_dual_level()"
            for index in self.call.wrt:
                name = self.names[index]
                yield f"{name} = torch.autograd.forward_ad.make_dual({name}, t{index})"
        if not self.kind:
            yield from self._printing_tensors("before")
        yield f"result = {self._invocation(self.names)}"
        if variant == "interleaved":
            floating = [dtype_of(array).inexact for array in self.call.arrays]
            others = [f"0.75 * {name}" if scaled else name for name, scaled in zip(self.names, floating)]
            yield f"{self._invocation(others)}  # another forward in between"

    def _printing_tensors(self, when: str) -> Iterator[str]:
        if "overw" in self.part["headline"]:
            tensors = [*self.names, *(f"g{index}" for index in self.pulled)]
            yield f"print('{when}:', {', '.join(tensors)})"

    def showing(self) -> Iterator[str]:
        if not self.kind:
            yield f"print('result:', {', '.join(self.outputs)})"
            if self.pulled and self.call.wrt:
                yield f"print('gradients:', {self._backward()})"
            elif self.call.wrt and not self.sample.check:
                yield f"{self.outputs[0]}.backward(torch.ones_like({self.outputs[0]}))"
            yield from self._printing_tensors("after")
            return
        yield from self._computing()
        expected = to_array(self.part["expected"][0])
        if expected.size <= _LARGEST_PRINTED:
            yield "print('got:     ', got.tolist())"
            yield f"print('expected:', {literal(_readable(expected))})"
        else:
            errors = np.abs(to_array(self.part["actual"][0]) * 1.0 - expected) - to_array(
                self.part["bound"][0]
            )
            same = np.isnan(expected) | (to_array(self.part["actual"][0]) == expected)
            worst = np.unravel_index(np.argmax(np.where(same, -np.inf, errors)), expected.shape)
            index = [int(each) for each in worst]
            yield f"print('got:     ', got{index}.item(), 'at {index}')"
            yield f"print('expected:', {literal(_readable(np.asarray(expected[worst])))})"

    def _computing(self) -> Iterator[str]:
        """Statements that leave the wrong tensor in `got`."""
        position, count = self.position, len(self.call.arrays)
        if self.kind == "output":
            yield f"got = torch.as_tensor({self.outputs[position]})"
        elif self.kind == "tangent":
            yield f"got = torch.autograd.forward_ad.unpack_dual({self.outputs[position]}).tangent"
        elif self.kind == "second derivative":
            yield f"grads = {self._backward(options=', create_graph=True')}"
            terms = " + ".join(
                f"(grads[{at}] * t{index}.conj()).real.sum()" for at, index in enumerate(self.call.wrt)
            )
            leaf = self.names[position] if position < count else f"g{position - count}"
            yield f"(got,) = torch.autograd.grad({terms}, {leaf}, materialize_grads=True)"
        elif self.sample.variant == "second-backward":
            yield self._backward(options=", retain_graph=True")
            yield f"got = -{self._backward('-')}[{self.call.wrt.index(position)}]"
        else:
            yield f"got = {self._backward()}[{self.call.wrt.index(position)}]"


def _readable(expected: Array) -> Array:
    """With the reference's own rounding left out, so that 2 does not read 1.9999999999999996."""
    if expected.dtype.kind != "f":
        return expected
    rounded = [float(f"{value:.13g}") for value in expected.flat]
    return round_to(np.reshape(rounded, expected.shape), dtype_of(expected))


def _is_name(text: Any) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)


def _identifiers(names: Sequence[str]) -> list[str]:
    chosen: list[str] = []
    for name in names:
        word = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
        word = word if _is_name(word) else f"x_{word}"
        while word in chosen or _OWN_NAMES.fullmatch(word):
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
            return f"({', '.join(_source(item, tensors) for item in value)}{',' * (len(value) == 1)})"
        case Mapping():
            return f"{{{', '.join(f'{key!r}: {_source(item, tensors)}' for key, item in value.items())}}}"
        case np.generic():
            return repr(value.item())
        case complex() if not math.isfinite(abs(value)):
            return f"complex({value.real}, {value.imag})"
    return repr(value)
