"""Causes that show in how a wrong gradient responds to its cotangent."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from harness.failures.heatmap import severity
from harness.failures.patterns import Clue
from harness.failures.reruns import Reruns
from harness.model.call import Call
from harness.model.dtypes import Array, widen
from harness.model.finding import Finding, Mismatch, Sample
from harness.variants.edits import like, with_cotangents

_ELEMENTS_TRACED = 2


def cotangent_clue(reruns: Reruns, finding: Finding) -> Clue | None:
    """A VJP is linear, and multiplying by -2 is exact in every dtype."""
    sample, before = finding.sample, reruns.mismatch_in(finding)
    if before is None or before.kind != "gradient" or not sample.cotangents:
        return None
    used = [position for position, array in enumerate(sample.cotangents) if array is not None and array.size]

    def response(only: int | None) -> Mismatch | None:
        found = reruns.fails(with_cotangents(sample, lambda values: -2 * values, only))
        return reruns.mismatch_in(found)

    def ignored(after: Mismatch | None) -> bool:
        if after is None or not np.array_equal(after.actual, before.actual, equal_nan=True):
            return False
        should_move = np.abs(after.expected - before.expected) > 3 * (after.bound + before.bound)
        return bool(np.any(should_move & np.isfinite(before.actual)) and before.actual.any())

    after = response(None)
    if ignored(after):
        return Clue("cotangent", f"{before.subject} ignores the cotangent: it is the same for another one")
    for position in used[:4] if len(used) > 1 else ():
        if ignored(response(position)):
            return Clue("cotangent", f"{before.subject} ignores the cotangent of output {position}")
    if after is not None and np.isfinite(before.actual).all() and np.isfinite(after.actual).all():
        noise = 3 * (after.bound + 2 * before.bound) + 0.1 * np.abs(before.actual).max()
        if np.any(np.abs(after.actual + 2 * before.actual) > noise):
            return Clue("cotangent", f"{before.subject} is not linear in the cotangent, as every gradient is")
    return None


def accumulation_clue(reruns: Reruns, finding: Finding) -> Clue | None:
    """Of the outputs that use a wrong element, one gives it the right amount and the others give nothing."""
    sample, mismatch = finding.sample, reruns.mismatch_in(finding)
    used = [position for position, array in enumerate(sample.cotangents or ()) if array is not None]
    if mismatch is None or mismatch.kind != "gradient" or len(used) != 1 or not sample.cotangents:
        return None
    cotangent = sample.cotangents[used[0]]
    if cotangent is None or mismatch.actual.shape != sample.call.arrays[mismatch.position].shape:
        return None
    repeated = _with_repeats(sample.call)
    if not repeated and mismatch.actual.size >= cotangent.size:
        return None
    ranked = np.where(mismatch.wrong & (mismatch.actual != 0), severity(mismatch), 0).reshape(-1)
    elements = [int(at) for at in np.argsort(-ranked)[:_ELEMENTS_TRACED] if ranked[at]]
    if not elements or not all(_has_one_source(reruns, sample, mismatch, used[0], at) for at in elements):
        return None
    over = f"repeats in {repeated}" if repeated else "the broadcast"
    return Clue(
        "accumulation", f"{mismatch.subject} is not summed over {over}: only one contribution arrives"
    )


def _with_repeats(call: Call) -> str | None:
    """The name of an integer input that holds some value twice."""
    for name, array in zip(call.names, call.arrays):
        if array.dtype.kind in "iu" and np.unique(array).size < array.size:
            return name
    return None


def _has_one_source(reruns: Reruns, sample: Sample, mismatch: Mismatch, output: int, element: int) -> bool:
    cotangents = list(sample.cotangents or ())
    original = cotangents[output]
    assert original is not None
    order = np.arange(original.size).reshape(original.shape)

    def masked(keep: Array) -> Sample:
        cotangents[output] = like(np.where(keep, widen(original), 0), original)
        return replace(sample, cotangents=list(cotangents))

    with reruns.forward(sample.call) as run:

        def reaches(start: int, stop: int) -> bool:
            assert run.pullback is not None
            gradients = run.pullback(masked((start <= order) & (order < stop)).cotangents or ())
            gradient = gradients[sample.call.wrt.index(mismatch.position)]
            return gradient is not None and bool(gradient.flat[element] != 0)

        source = _first_true(reaches, original.size)

    others = reruns.mismatch_in(reruns.fails(masked(order != source), in_full=True))
    if others is None or others.actual.flat[element] != 0 or not others.wrong.flat[element]:
        return False
    return reruns.passes(masked(order == source))


def _first_true(holds_within: Callable[[int, int], bool], count: int) -> int:
    start, stop = 0, count
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (start, middle) if holds_within(start, middle) else (middle, stop)
    return start
