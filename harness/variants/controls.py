"""Controls for a variant that failed: is it the function's fault, or the variant's?

Each gives the reason to drop the variant, or None. They cost nothing while variants pass.
"""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from harness.backends.protocol import Arrays
from harness.judge.observing import Observation
from harness.judge.task import Task
from harness.model import allowances
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.finding import Finding, Mismatch
from harness.oracles.protocol import Oracle
from harness.variants.contract import contract_of
from harness.variants.dimensions import REDUCED_SIZE, cut_down
from harness.variants.resizing import partition_in
from harness.variants.validity import outputs_on

# The reference fails from this share of the bound on.
_NEARLY_FAILS = 0.5


def has_no_value(arrays: Sequence[Array], outputs: Sequence[Array]) -> bool:
    """Whether the reference made a NaN of inputs that hold none."""

    def any_nan(tensors: Sequence[Array]) -> bool:
        return any(each.dtype.kind in "fc" and np.isnan(each).any() for each in tensors)

    return any_nan(outputs) and not any_nan(arrays)


def gave_no_value(finding: Finding | None, kind: str = "output") -> bool:
    """Whether the only thing wrong is NaN or infinity, which nobody takes for an answer, in such tensors."""
    mismatches = finding.mismatches if finding else ()
    return bool(mismatches) and all(
        each.kind == kind and not np.isfinite(each.actual[each.wrong]).any() for each in mismatches
    )


def is_within(finding: Finding | None, bounds: float) -> bool:
    mismatches = finding.mismatches if finding else ()
    return bool(mismatches) and all(
        (np.abs(each.actual * 1.0 - each.expected) <= bounds * each.bound)[each.wrong].all()
        for each in mismatches
    )


def natively(task: Task, call: Call, cotangents: Arrays | None) -> Observation | None:
    """The reference, run in the working dtypes."""
    reference = getattr(task.oracle, "fn", None)
    if reference is None or not task.oracle.independent:
        return None
    native = Observation(replace(task, fn=reference), call)
    return native.pull(cotangents) if native.error is None and cotangents else native


_differing: WeakSet[Oracle] = WeakSet()


def repeats_the_reference(task: Task, seen: Observation) -> bool:
    """Whether the function gave the reference's very bits. Then it cannot fail, and needs no bound."""
    if task.oracle in _differing:
        return False
    native = natively(task, seen.call, seen.cotangents)
    if native is None or not seen.repeats(native):
        _differing.add(task.oracle)
    return task.oracle not in _differing


def beyond_the_reference(task: Task, finding: Finding) -> list[Mismatch]:
    """The wrong tensors that the reference itself, run in the working dtypes, gets far less wrong."""
    sample, of_gradients = finding.sample, finding.mismatches[0].kind == "gradient"
    if (native := natively(task, sample.call, sample.cotangents if of_gradients else None)) is None:
        return list(finding.mismatches)
    tensors = {("output", at): each for at, each in enumerate(native.outputs)}
    tensors |= {
        ("gradient", at): each
        for at, each in zip(sample.call.wrt, native.gradients or ())
        if each is not None
    }
    return [
        each for each in finding.mismatches if not _as_wrong(tensors.get((each.kind, each.position)), each)
    ]


def _as_wrong(native: Array | None, mismatch: Mismatch) -> bool:
    if native is None or native.shape != np.shape(mismatch.expected):
        return False
    if not dtype_of(native).inexact:
        return bool((native != mismatch.expected).any())

    def worst(values: Array, where: Array) -> float:
        shares = np.abs(values - mismatch.expected) / np.maximum(mismatch.bound, np.finfo(np.float64).tiny)
        return float(np.max(np.where(np.isnan(shares), np.inf, shares), where=where, initial=0))

    theirs = worst(widen(native), np.abs(mismatch.expected) <= dtype_of(native).largest / 4)
    return (
        theirs > _NEARLY_FAILS and worst(mismatch.actual, mismatch.wrong) <= allowances.CONTROL.size * theirs
    )


def unread_input(task: Task, call: Call) -> str | None:
    if not task.treatment.infers_contract or len(call.arrays) != len(task.call.arrays):
        return None
    if task not in _hints:
        _hints[task] = _hint(task)
    hint = _hints[task]
    return hint and f"the reference ignores {hint}, so it could not be kept in step with the other inputs"


def repeated_edges(task: Task, call: Call) -> str | None:
    if not task.treatment.infers_contract or len(call.arrays) != len(task.call.arrays):
        return None
    for before, after in zip(_pairs(task.call, task.call), _pairs(task.call, call)):
        if before is None or after is None or before.shape[1] < 4:
            continue
        if _repeats(after) and not _repeats(before):
            return "it repeats a pair of indices, as the example does not"
        if (after[0] == after[1]).any() and not (before[0] == before[1]).any():
            return "it pairs an index with itself, as the example does not"
    return None


_hints: WeakKeyDictionary[Task, str | None] = WeakKeyDictionary()


def _hint(task: Task) -> str | None:
    """An input that only the function reads, such as a schedule or a statistic made from the others."""
    call = task.call.with_wrt(())
    free = [at for at in range(len(call.arrays)) if at not in (*call.pinned, *task.call.wrt)]
    if not (free and task.oracle.independent):
        return None
    # A small copy mostly shows that the reference reads an input.
    small = cut_down(task, call, REDUCED_SIZE)
    free = [at for at in free if call.arrays[at].any()]
    if small is not call:
        free = [at for at, read in _reads(task, small, free).items() if not read]
    for at in (at for at, read in _reads(task, call, free).items() if read is False):
        ours, blanked = Observation(task, call), Observation(task, _blank(call, at))
        if blanked.error or not alike(blanked.outputs, ours.outputs, 0.01):
            return call.names[at]
    return None


def _reads(task: Task, call: Call, positions: Sequence[int]) -> dict[int, bool | None]:
    """Whether zeros in each of these inputs change the reference's outputs. None if it refuses them."""
    expected = outputs_on(task, call) if positions else None
    if expected is None:
        return dict.fromkeys(positions)
    found = {at: outputs_on(replace(task, assume=None), _blank(call, at)) for at in positions}
    return {at: None if each is None else not alike(each, expected, 1e-12) for at, each in found.items()}


def _blank(call: Call, at: int) -> Call:
    return call.with_array(at, np.zeros(call.arrays[at].shape, call.arrays[at].dtype))


def alike(first: Sequence[Array], second: Sequence[Array], share: float) -> bool:
    """Whether the tensors differ by no more than this share of their size."""

    def close(a: Array, b: Array) -> bool:
        a, b = widen(a) * 1.0, widen(b) * 1.0
        finite = np.isfinite(b)
        return bool(
            np.array_equal(np.isfinite(a), finite)
            and np.linalg.norm(a[finite] - b[finite]) <= share * np.linalg.norm(b[finite])
        )

    return [each.shape for each in first] == [each.shape for each in second] and all(
        map(close, first, second)
    )


def _pairs(example: Call, call: Call) -> list[Array | None]:
    """The edges of a graph, or the places in a sparse matrix, in each form that the example may give them."""
    whole = [at for at, each in enumerate(example.arrays) if each.dtype.kind == "i" and at not in call.pinned]
    flat = [at for at in whole if example.arrays[at].ndim == 1]
    found: list[Array | None] = []
    for at in whole:
        array, shape = call.arrays[at], example.arrays[at].shape
        if len(shape) == 2 and shape[0] == 2:
            found.append(array if array.ndim == 2 and len(array) == 2 else None)
        partition = partition_in(contract_of(example).traits[at])
        for other in flat if at in flat else ():
            rows = (
                np.arange(array.size - (partition.form == 2)).repeat(partition.lengths(array))
                if partition
                else array
            )
            if other != at and (partition or other > at):
                found.append(
                    np.stack([rows, call.arrays[other]]) if rows.shape == call.arrays[other].shape else None
                )
    return found


def _repeats(pairs: Array) -> bool:
    return bool(np.unique(pairs, axis=1).shape[1] < pairs.shape[1])
