"""The oracle for a torch function, given a reference or none."""

import numpy as np
import torch

from harness.adapters.tasks import coarsest_roundoff, try_oracle
from harness.adapters.torch.backend import UsersFunction
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.probe import Probe, share_apart
from harness.backends.torch_devices import reference_device
from harness.judge.finite_differences.slopes import visible_roundoff
from harness.model.call import Call
from harness.model.dtypes import DTYPES, FLOAT32_ROUNDOFF, dtype_of, widen
from harness.model.errors import Refusal
from harness.oracles.draws import ReplayingOracle, Tapes
from harness.oracles.implementation import ImplementationOracle
from harness.oracles.protocol import Oracle
from harness.oracles.torch_callable import TorchOracle

# Two masks differ in more than this share of their elements.
OTHER_DRAWS = 0.02


def _in_float64(fn: FlatFunction, independent: bool, tapes: Tapes | None) -> TorchOracle:
    eager = fn.replace(eager=True, forgets=True)
    return ReplayingOracle(eager, independent, tapes) if tapes else TorchOracle(eager, independent)


def reference_oracle(probe: Probe, tapes: Tapes | None = None) -> TorchOracle:
    oracle, call = _in_float64(probe.fn, True, tapes), probe.call
    oracle.learn_form(probe)
    oracle.dtype_queries = probe.dtype_queries
    if probe.outputs is not None:
        oracle.attends, oracle.probed = probe.log.attends, (call, probe.log)
        # A reference that allocates, or that leaves torch, may compute out of our sight.
        unseen = probe.log.allocates or probe.fn.detached or not all(map(torch.is_tensor, probe.outputs))
        oracle.exact = probe.log.only_moves and not unseen
        if probe.log.roundoff > max((dtype_of(array).roundoff for array in call.arrays), default=1.0):
            oracle.allowed_roundoff = probe.log.roundoff
    return oracle


def self_reference(probe: Probe, tapes: Tapes | None = None) -> Oracle:
    """The function itself, in the widest dtype in which it works."""
    fn, call, backend, native = probe.fn, probe.call, UsersFunction(tapes), probe.values
    roundoff = coarsest_roundoff(call)
    tracked = [bool(getattr(output, "requires_grad", False)) for output in probe.outputs or ()]
    wide = _in_float64(fn, False, tapes)
    wide.attends, wide.dtype_queries = probe.log.attends, probe.dtype_queries
    wide.checks_shapes = not probe.log.allocates
    single = DTYPES["float32"]
    # Where the device has no float64, that run would be on the CPU, and a kernel is never moved there.
    candidates: list[Oracle] = [wide] if reference_device(call.device) == call.device else []
    if roundoff > single.roundoff:
        candidates.append(ImplementationOracle(backend, wide.fn, single, single.roundoff))
    # A raw kernel may read any memory as float32, and give garbage rather than refuse.
    most_apart = OTHER_DRAWS if tapes and native else 0.5 if probe.log.allocates else 1.0
    for oracle in candidates:
        evaluation = try_oracle(oracle, call)
        if evaluation is None or (most_apart < 1 and share_apart(native, evaluation.outputs) > most_apart):
            continue
        if isinstance(oracle, ImplementationOracle):
            oracle.tracked, oracle.checks_shapes = tracked, wide.checks_shapes
        elif probe.log.allocates and not wide.repeats(call):
            oracle.own_roundoff = _inner_roundoff(oracle, call)
        return oracle
    own = ImplementationOracle(backend, fn, None, roundoff)
    own.tracked, own.checks_shapes = tracked or None, wide.checks_shapes
    return own


def _inner_roundoff(oracle: Oracle, call: Call) -> float:
    """It takes float64, but computes in less if its values fit that, or it ignores an input's last bits."""
    arrays = [widen(array) for array in call.arrays]
    # Exact sums of half-precision values fit float32 too, so the inputs get bits that do not.
    filled = [np.asarray(x * (1 - 1e-11)) if x.dtype.kind in "fc" else x for x in arrays]
    try:
        outputs = oracle.evaluate(call, filled).outputs
    except Refusal:
        outputs, filled = oracle.evaluate(call, arrays).outputs, arrays

    def moved(position: int, step: float) -> int:
        nudged = [np.asarray(x * (1 - step)) if at == position else x for at, x in enumerate(filled)]
        try:
            pairs = zip(outputs, oracle.evaluate(call, nudged).outputs)
            return sum(int(np.count_nonzero(np.abs(old * 1.0 - new) > 0)) for old, new in pairs)
        except Refusal:
            return 0

    visible = visible_roundoff([x for x in outputs if x.dtype.kind in "fc"])
    ignores_bits = (10 * moved(at, 1e-11) < moved(at, 1e-6) for at in call.wrt)
    return visible or FLOAT32_ROUNDOFF * any(ignores_bits)
