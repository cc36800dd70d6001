"""Which inputs are logits, found by asking the reference."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

from harness.judge.comparison import Comparison
from harness.model.dtypes import Array, widen
from harness.variants import controls, rescaling
from harness.variants.contract import contract_of
from harness.variants.validity import asks_the_cpu, on_the_cpu


def reference_on(base: Comparison, arrays: Sequence[Array]) -> tuple[list[Array], list[Array]] | None:
    """The reference's outputs and gradients on other values."""
    call, cotangents = base.call, base.seen.cotangents
    wide = [None if each is None else widen(each) for each in cotangents or ()]
    portable = asks_the_cpu(base.task)
    try:
        with on_the_cpu(call) if portable else nullcontext():
            evaluation = base.task.oracle.evaluate(replace(call, device="cpu") if portable else call, arrays)
            return list(evaluation.outputs), list(evaluation.pullback(wide) if wide else ())
    except Exception:
        return None


def ignores_a_shift(base: Comparison, at: int) -> bool:
    """As a softmax does: its gradient, or else its output, ignores a shift but not a scale."""
    room = max(1e-6, 100 * base.oracle.own_roundoff)
    if (
        not asks_the_cpu(base.task)
        and rescaling.range_in(contract_of(base.task.call).traits[at]).high < math.inf
    ):
        return False

    def result(change: Callable[[Array], Array]) -> list[Array]:
        found = reference_on(
            base, [change(each) if index == at else each for index, each in enumerate(base.arrays)]
        )
        return (found[1] or found[0]) if found else []

    shifted = result(lambda x: x + 0.5)
    before = result(lambda x: x) if shifted else []
    return (
        bool(before)
        and controls.alike(shifted, before, room)
        and not controls.alike(result(lambda x: 1.5 * x), before, room)
    )
