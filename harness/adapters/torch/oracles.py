"""The oracle for a torch function, given a reference or none."""

import numpy as np
import torch

from harness.adapters.torch.backend import UsersFunction
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.probe import Probe, share_apart
from harness.judge.finite_differences.slopes import visible_roundoff
from harness.model.call import Call
from harness.model.dtypes import DTYPES, FLOAT32_ROUNDOFF, Array, dtype_of, widen
from harness.oracles.draws import ReplayingOracle, Tapes
from harness.oracles.implementation import ImplementationOracle
from harness.oracles.protocol import Oracle
from harness.oracles.torch_callable import TorchOracle

# Two masks differ in more than this share of their elements.
OTHER_DRAWS = 0.02


def _in_float64(fn: FlatFunction, independent: bool, tapes: Tapes | None) -> TorchOracle:
    eager = fn.replace(eager=True, forgets=True)
    return ReplayingOracle(eager, independent, tapes) if tapes else TorchOracle(eager, independent)


def reference_oracle(survey: Probe, tapes: Tapes | None = None) -> TorchOracle:
    oracle, call = _in_float64(survey.fn, True, tapes), survey.call
    oracle.learn_form(call, survey.outputs)
    oracle.constants = survey.constants
    if survey.outputs is not None:
        oracle.attends = survey.watch.attends
        # A reference that allocates, or that leaves torch, may compute out of our sight.
        unseen = survey.watch.allocates or survey.fn.detached or not all(map(torch.is_tensor, survey.outputs))
        oracle.exact = survey.watch.only_moves and not unseen
        if survey.watch.roundoff > max((dtype_of(array).roundoff for array in call.arrays), default=1.0):
            oracle.allowed_roundoff = survey.watch.roundoff
    return oracle


def self_reference(survey: Probe, tapes: Tapes | None = None) -> Oracle:
    """The function itself, in the widest dtype in which it works."""
    fn, call = survey.fn, survey.call
    arrays, backend = [widen(array) for array in call.arrays], UsersFunction(tapes)
    roundoff = max(dtype_of(array).roundoff for array in call.arrays)
    native = survey.values
    tracked = [bool(getattr(each, "requires_grad", False)) for each in survey.outputs or ()]
    wide = _in_float64(fn, False, tapes)
    wide.attends, wide.constants = survey.watch.attends, survey.constants
    wide.checks_shapes = not survey.watch.allocates
    single = DTYPES["float32"]
    candidates = [
        wide,
        *([ImplementationOracle(backend, wide.fn, single, single.roundoff)] * (roundoff > single.roundoff)),
    ]
    # A raw kernel may read any memory as float32, and give garbage rather than refuse.
    most_apart = OTHER_DRAWS if tapes and native else 0.5 if survey.watch.allocates else 1.0
    for oracle in candidates:
        try:
            evaluation = oracle.evaluate(call, arrays)
            evaluation.pullback(
                [np.ones_like(each) if each.dtype.kind in "fc" else None for each in evaluation.outputs]
            )
        except Exception:
            continue
        if most_apart < 1 and share_apart(native, evaluation.outputs) > most_apart:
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
    """It takes float64, but computes in less if its values fit that, or it ignores an input's last bits."""
    # Exact sums of half-precision values fit float32 too, so the inputs get bits that do not.
    filled = [np.asarray(each * (1 - 1e-11)) if each.dtype.kind in "fc" else each for each in arrays]
    try:
        outputs = oracle.evaluate(call, filled).outputs
    except Exception:
        outputs, filled = oracle.evaluate(call, arrays).outputs, arrays

    def moved(position: int, step: float) -> int:
        nudged = [np.asarray(each * (1 - step)) if at == position else each for at, each in enumerate(filled)]
        try:
            pairs = zip(outputs, oracle.evaluate(call, nudged).outputs)
            return sum(int(np.count_nonzero(np.abs(old * 1.0 - new) > 0)) for old, new in pairs)
        except Exception:
            return 0

    visible = visible_roundoff([each for each in outputs if each.dtype.kind in "fc"])
    ignores_bits = (10 * moved(at, 1e-11) < moved(at, 1e-6) for at in call.wrt)
    return visible or FLOAT32_ROUNDOFF * any(ignores_bits)
