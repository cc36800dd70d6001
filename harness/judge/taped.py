"""The bound for tensors that the reference made on a tape: their spread comes from noisy runs of that."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from harness.backends.torch_arrays import to_array
from harness.judge.bounds import Bound, floor_of, magnitudes, mean
from harness.judge.elements import ErrorStats, exactly, same_bits, within
from harness.judge.spread import NoisyRun, Spread
from harness.model import allowances
from harness.model.dtypes import DTYPES, Array, dtype_of, widen
from harness.model.finding import Mismatch
from harness.oracles.rounding.precision import error_of
from harness.oracles.tape import Mark, Memory, Tape
from harness.oracles.tape_replay import Errors, replay

_MOST_RUNS = 16
# So many elements, so many bounds away, are not saved by more runs. A kink takes more of them to find.
_MANY_WRONG, _GROSS, _RUNS_IF_SMOOTH, _RUNS_IF_KINKED = 16, 10.0, 3, 8


@dataclass(eq=False)
class Compared:
    """One tensor of each side. Once it is judged, only a wrong one keeps its arrays."""

    subject: str
    mark: Mark
    actual: Array
    expected: Array
    # The error of holding it, as a share of each element.
    relative: float
    # For a change: the values that it was added to. They are rounded along with it, by `stored`.
    base: Array | None = None
    stored: float = 0.0
    undefined: Array | None = None
    stats: ErrorStats = field(default_factory=ErrorStats)
    bound: Bound = field(default_factory=Bound)
    _spread: Spread | None = None
    _largest: Array | None = None
    _sample: list[Array] = field(default_factory=list)

    @property
    def is_wrong(self) -> bool:
        return self.stats.wrong is not None

    def add(self, value: torch.Tensor, run: int) -> None:
        """The tensor in a noisy run. Its distance from the reference's own holds that one's rounding too."""
        sample = to_array(value) if self.base is None else to_array(value) - self.base
        sample = sample if self.undefined is None else np.where(self.undefined, self.expected, sample)
        samples = self._sample
        samples.append(np.asarray(sample, self.expected.dtype))
        if self._spread is None:
            self._spread = Spread({0: self.expected}, lambda *_: NoisyRun(samples), 1.0, linear=False)
        self._spread.extend_to(run)
        if run > 1:
            change = magnitudes((samples[0] - self.expected).reshape(-1))
            self._largest = change if self._largest is None else np.maximum(self._largest, change, out=change)
        samples.clear()

    def measure(self, kinked: bool = False) -> None:
        dtype = dtype_of(self.expected)
        if same_bits(self.actual, self.expected):
            nonzero = int(np.count_nonzero(self.expected))
            self.stats = ErrorStats(self.actual.size, strength=np.inf, nonzero=nonzero)
            return
        if not dtype.inexact:
            self.stats = exactly(self.actual, self.expected, dtype, self.undefined)
            return
        spread = _pooled(self._spread.means[0], self.expected.shape) if self._spread else 0.0
        if self.base is not None:
            spread = spread + self.stored * np.abs(self.base + self.expected).reshape(-1)
        self._hold_to(spread, floor := floor_of(self.expected, self.relative, spread, None))
        if self.is_wrong and kinked and self._largest is not None and allowances.NEAR_KINK:
            self._hold_to(spread + allowances.NEAR_KINK.size * self._largest, floor)
            self.stats.allowances.add(allowances.NEAR_KINK.name)

    def _hold_to(self, spread: Array | float, floor: float) -> None:
        floor = floor if allowances.FLOOR else 0.0
        self.bound = Bound(self.relative, spread, floor, underflow=DTYPES["float32"].underflow)
        dtype = dtype_of(self.expected)
        self.stats = within(self.actual, self.expected, self.bound, dtype, self.undefined, zero=(0.0, 0.0))

    def limits(self) -> Array:
        return self.bound.at(magnitudes(self.expected.reshape(-1) * 1.0)).reshape(self.expected.shape)

    def excess(self) -> Array:
        """Each wrong element's error, as a multiple of its bound."""
        wrong = self.stats.wrong
        with np.errstate(all="ignore"):
            errors = np.abs(self.actual[wrong] * 1.0 - self.expected[wrong]) / self.limits()[wrong]
        return np.nan_to_num(errors, nan=1e30, posinf=1e30)

    def mismatch(self) -> Mismatch:
        assert self.stats.wrong is not None
        arrays = widen(self.actual), widen(self.expected), self.limits()
        return Mismatch("gradient", 0, self.subject, *arrays, self.stats.wrong)

    def settle(self) -> None:
        self._spread = self._largest = None
        if not self.is_wrong:
            self.actual = self.expected = np.zeros(0)
            self.base, self.bound = None, Bound()


def judge(
    tape: Tape, tensors: Iterable[Compared], roundoff: float, exact: Collection[Memory] | None = None
) -> list[Compared]:
    """Fills in their `stats`. Noisy runs are spent only on those that are still outside their bounds."""
    judged, pending = [], []
    with np.errstate(all="ignore"):
        for tensor in tensors:
            judged.append(tensor)
            floating = dtype_of(tensor.expected).inexact
            # With no spread, only an update is likely to pass.
            if exact is not None or not floating or same_bits(tensor.actual, tensor.expected):
                tensor.measure()
                if not (tensor.is_wrong and floating):
                    tensor.settle()
                    continue
            pending.append(tensor)
        for run in range(1, _MOST_RUNS + 1):
            errors, left = Errors(run, roundoff, exact), []
            for index, value in replay(tape, [tensor.mark for tensor in pending], errors):
                (tensor := pending[index]).add(value, run)
                tensor.measure(kinked=not errors.smooth)
                tensor.stats.allowances |= errors.used
                enough = run >= (_RUNS_IF_SMOOTH if errors.smooth else _RUNS_IF_KINKED)
                if tensor.is_wrong and not (enough and (tensor.excess() > _GROSS).sum() >= _MANY_WRONG):
                    left.append(tensor)
                else:
                    tensor.settle()
            if not (pending := left):
                break
    return judged


def held_in(roundoff: float, *dtypes: torch.dtype) -> float:
    """The relative error of a tensor that is computed with `roundoff`, and stored in these."""
    return error_of(
        max([roundoff, *(torch.finfo(dtype).eps / 2 for dtype in dtypes if dtype.is_floating_point)])
    )


def array_of(tensor: torch.Tensor) -> Array:
    """In a dtype that NumPy computes in. On the CPU it may share the tensor's memory."""
    narrow = tensor.is_floating_point() and tensor.itemsize < 4
    return np.asarray(to_array(tensor.detach().float() if narrow else tensor), order="C")


def _pooled(spread: Array, shape: tuple[int, ...]) -> Array:
    """A few runs leave some elements' spread small by chance. Each gets what its row and column suggest."""
    if not (overall := mean(spread)) or len(shape) < 2:
        return spread
    matrix = spread.reshape(shape[0], -1)
    pooled = matrix.mean(1, keepdims=True) * (matrix.mean(0) / overall)
    return np.maximum(matrix, pooled, out=pooled).reshape(-1)
