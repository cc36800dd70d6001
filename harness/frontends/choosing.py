"""The oracle for a torch function, given a reference or none."""

import random
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from harness.backends.torch import TorchBackend
from harness.backends.torch_arrays import to_array
from harness.judge.bounds import magnitudes, mean
from harness.judge.differences import visible_roundoff
from harness.model.call import Call
from harness.model.dtypes import DTYPES, Array, dtype_of, widen
from harness.oracles.dtype_constants import DtypeConstants
from harness.oracles.implementation import ImplementationOracle
from harness.oracles.protocol import Oracle
from harness.oracles.torch_callable import TorchOracle
from harness.oracles.torch_modes import Watch


class Survey:
    """One watched run of a function, in the example's own dtypes."""

    def __init__(self, fn: Any, call: Call, watched: bool = True) -> None:
        self.fn, self.call, self.watch = fn, call, Watch()
        self.constants = DtypeConstants()
        self.outputs: list[Any] | None = None
        self.random = False
        before = _generator_states(call.device)
        try:
            self.outputs = self._run(self.watch if watched else None)
        except Exception:
            return
        self.random = before != _generator_states(call.device) and self._varies()

    def _run(self, watch: Watch | None = None) -> list[Any]:
        backend, own = TorchBackend(), self.call.with_arrays([array.copy() for array in self.call.arrays])
        tensors = backend.tensors(own)
        with watch or nullcontext(), self.constants.recording() if watch else nullcontext():
            return backend.apply(self.fn, own, tensors)

    def _varies(self) -> bool:
        """Whether further runs give plainly other outputs. Noise from the order of a sum does not count."""
        first = [widen(to_array(each), copy=True) for each in self.outputs or ()]
        tries = 8 if sum(each.size for each in first) < 256 else 1
        return any(
            _share_apart(first, [widen(to_array(each)) for each in self._run()]) > 0.01 for _ in range(tries)
        )


def _generator_states(device: str) -> list[Any]:
    states = [torch.get_rng_state()]
    if device != "cpu" and hasattr(module := torch.get_device_module(device), "get_rng_state"):
        states.append(module.get_rng_state(device))
    _, keys, *position = np.random.get_state()
    return [
        *(state.numpy().tobytes() for state in states),
        np.asarray(keys).tobytes(),
        position,
        random.getstate(),
    ]


def _share_apart(first: list[Array], second: list[Array]) -> float:
    """The largest share of an output's elements that differ by more than any rounding explains."""
    if [each.shape for each in first] != [each.shape for each in second]:
        return 1.0
    shares = [0.0]
    for a, b in zip(first, second):
        a, b = (each.flat[:: each.size // 4096 | 1] * 1.0 for each in (a, b))
        sizes = magnitudes(a)
        apart = ~(np.abs(a - b) <= 0.05 * (sizes + mean(sizes))) & np.isfinite(a)
        shares.append(mean(apart))
    return max(shares)


def reference_oracle(reference: Any, call: Call) -> TorchOracle:
    oracle, survey = TorchOracle(reference, independent=True), Survey(reference, call)
    oracle.learn_form(call, survey.outputs)
    oracle.random, oracle.constants = survey.random, survey.constants
    if survey.outputs is not None:
        oracle.attends = survey.watch.attends
        # A reference that allocates may fill the tensor out of our sight.
        oracle.exact = survey.watch.only_moves and not survey.watch.allocates
        if survey.watch.roundoff > max(dtype_of(array).roundoff for array in call.arrays):
            oracle.allowed_roundoff = survey.watch.roundoff
    return oracle


def stand_in(survey: Survey) -> Oracle:
    """The function itself, in the widest dtype in which it works."""
    fn, call = survey.fn, survey.call
    arrays, backend = [widen(array) for array in call.arrays], TorchBackend()
    roundoff = max(dtype_of(array).roundoff for array in call.arrays)
    native = [widen(to_array(each), copy=True) for each in survey.outputs or ()]
    tracked = [bool(getattr(each, "requires_grad", False)) for each in survey.outputs or ()]
    wide = TorchOracle(fn, independent=False)
    wide.attends, wide.constants = survey.watch.attends, survey.constants
    wide.checks_shapes = not survey.watch.allocates
    single = DTYPES["float32"]
    candidates = [
        wide,
        *([ImplementationOracle(backend, fn, single, single.roundoff)] * (roundoff > single.roundoff)),
    ]
    for oracle in candidates:
        try:
            evaluation = oracle.evaluate(call, arrays)
            evaluation.pullback(
                [np.ones_like(each) if each.dtype.kind in "fc" else None for each in evaluation.outputs]
            )
        except Exception:
            continue
        # A raw kernel may read any memory as float32, and give garbage rather than refuse.
        if survey.watch.allocates and _share_apart(native, list(evaluation.outputs)) > 0.5:
            continue
        if isinstance(oracle, ImplementationOracle):
            oracle.tracked, oracle.checks_shapes = tracked, wide.checks_shapes
        elif survey.watch.allocates and not wide.repeats(call):
            oracle.own_roundoff = _inner_roundoff(oracle, call, arrays)
        return oracle
    own = ImplementationOracle(backend, fn, None, roundoff)
    own.tracked, own.checks_shapes = tracked or None, wide.checks_shapes
    return own


def _inner_roundoff(oracle: Oracle, call: Call, arrays: list[Array]) -> float:
    """It takes float64, but if it hands back values that fit float32, it computes in that."""
    # Exact sums of half-precision values fit float32 too, so the inputs get bits that do not.
    filled = [np.asarray(each * (1 - 1e-11)) if each.dtype.kind in "fc" else each for each in arrays]
    try:
        outputs = oracle.evaluate(call, filled).outputs
    except Exception:
        outputs = oracle.evaluate(call, arrays).outputs
    return visible_roundoff([each for each in outputs if each.dtype.kind in "fc"])
