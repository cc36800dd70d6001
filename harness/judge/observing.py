"""Running the implementation on private copies, and keeping what it gave."""

from collections.abc import Sequence

import numpy as np

from harness.backends.protocol import Arrays, Run
from harness.judge.elements import identical, same_bits
from harness.judge.task import Task
from harness.model.blocks import dense_copy
from harness.model.call import Call
from harness.model.dtypes import DTYPES, Array, as_array, dtype_of, map_present, round_to, widen
from harness.model.errors import Refusal, users_code
from harness.model.finding import Sample
from harness.model.layouts import aligned_copy, copy_with_layout
from harness.oracles.rounding.noise import pattern_like

_FLOAT16 = DTYPES["float16"]


class Observation:
    """A forward, and then perhaps a backward. An exception in either is kept, not raised."""

    def __init__(self, task: Task, call: Call) -> None:
        self.call = call
        self.outputs: list[Array] = []
        self.cotangents: Arrays | None = None
        # One for each of `call.wrt`, where None means that none arrived.
        self.gradients: list[Array | None] | None = None
        self.error: Exception | None = None
        self.run: Run | None = None
        self._copy = copy_with_layout if task.backend.strides else aligned_copy
        self._inputs = list(map(self._copy, call.arrays))
        self._given: Arrays = ()
        self._returned: Arrays = ()
        # Whether it still has the graph and the implementation's own tensors; if not, what they last showed.
        self.is_live = True
        self._overwritten: str | None = None
        try:
            with users_code():
                run = Run(*task.backend.forward(task.fn, call.with_arrays(self._inputs)))
                self.outputs = [dense_copy(as_array(output)) for output in run.outputs]
            self.run = run
        except Refusal as refusal:
            self.error = refusal.error

    def pull(self, cotangents: Arrays) -> "Observation":
        assert self.run is not None
        self.cotangents, self.gradients, self.error = cotangents, None, None
        self._given = map_present(self._copy, cotangents)
        try:
            with users_code():
                if self.run.pullback is None:
                    raise NotImplementedError("the backend has no backward for this op")
                self._returned = self.run.pullback(self._given)
                self.gradients = [None if g is None else dense_copy(as_array(g)) for g in self._returned]
        except Refusal as refusal:
            self.error = refusal.error
        return self

    def let_go(self) -> None:
        """Free all but the copies of the results. No further backward can follow."""
        assert self.run is not None
        self.is_live, self._overwritten = False, self.overwritten()
        self.run = Run((), None, None, self.run.devices)
        self._inputs, self._given, self._returned = [], (), ()

    def repeats(self, other: "Observation") -> bool:
        """Whether this gave the very bits of `other`, for those gradients that both have."""
        if self.error or other.error or not identical(self.outputs, other.outputs):
            return False
        others = dict(zip(other.call.wrt, other.gradients or ()))
        own = zip(self.call.wrt, self.gradients or ())
        return all(index in others and _equal(gradient, others[index]) for index, gradient in own)

    def overwritten(self) -> str | None:
        """The first tensor whose bytes have changed. Version counters would miss a raw kernel."""
        assert self.run is not None
        if not self.is_live:
            return self._overwritten
        call, run = self.call, self.run
        inputs, outputs, cotangents = (
            run.read_back() if run.read_back else (self._inputs, run.outputs, self._given)
        )
        for index, (now, before) in enumerate(zip(inputs, call.arrays)):
            if index not in call.mutates and _changed(now, before):
                return f"the input {call.names[index]}"
        for index, (now, before) in enumerate(zip(outputs, self.outputs)):
            if _changed(now, before):
                return output_name(index, len(outputs))
        if any(map(_changed, cotangents, self.cotangents or ())):
            return "the cotangent"
        return None

    def overwritten_gradient(self) -> str | None:
        for index, now, before in zip(self.call.wrt, self._returned, self.gradients or ()):
            if _changed(now, before):
                return gradient_name(self.call, index)
        return None


def observe(task: Task, sample: Sample) -> Observation:
    """The forward, and the backward too if the sample has cotangents."""
    seen = Observation(task, sample.call)
    wanted = seen.error is None and sample.call.wrt
    return seen.pull(sample.cotangents) if wanted and sample.cotangents is not None else seen


def _equal(first: Array | None, second: Array | None) -> bool:
    """As `same_bits`, but for the sign of a zero."""
    if first is None or second is None:
        return first is second
    return same_bits(first, second) or (first.dtype == second.dtype and np.array_equal(first, second))


def _changed(now: Array | None, before: Array | None) -> bool:
    return now is not None and before is not None and not same_bits(as_array(now), before)


def output_name(index: int, count: int) -> str:
    return "the output" if count == 1 else f"output {index}"


def gradient_name(call: Call, position: int) -> str:
    return f"the gradient to {call.names[position]}"


def draw_cotangents(
    outputs: Sequence[Array], tracked: Sequence[bool] | None, seed: int, signed: float = True
) -> list[Array | None]:
    """Between 0.5 and 2 in size, so that no output is hidden. The share `signed` has random signs."""
    return [
        _cotangent(output, 7919 * seed + 10007 * index + 101, signed)
        if dtype_of(output).inexact and (tracked is None or tracked[index])
        else None
        for index, output in enumerate(outputs)
    ]


def _cotangent(output: Array, start: int, signed: float) -> Array:
    def away_from_zero(unit: Array) -> Array:
        values = 1.5 * unit + np.copysign(0.5, unit)
        if signed in (0, 1):
            return values if signed else np.abs(values)
        # The later digits choose, so that the sign does not go with the size.
        later = 1000 * np.abs(unit)
        return np.where(later - np.floor(later) < signed, values, np.abs(values))

    dtype = dtype_of(output)
    if not dtype.complex:
        return pattern_like(output, start, lambda unit: round_to(away_from_zero(unit), dtype))
    parts = [away_from_zero(pattern_like(output, start + shift)) for shift in (0, 30011)]
    if _may_be_complex32(output):
        parts = [widen(round_to(part, _FLOAT16)) for part in parts]
    return round_to(parts[0] + 1j * parts[1], dtype)


def _may_be_complex32(output: Array) -> bool:
    """NumPy has no such dtype, so it arrives as complex64. Autograd would round a finer cotangent."""
    parts = output.real, output.imag
    return output.dtype == np.complex64 and all((round_to(part, _FLOAT16) == part).all() for part in parts)
