"""Indices so large that a pair of them, as in `row * n + column`, no longer fits 32 bits.

The example's indices are spread over a long axis. Most functions then give the example's own results, at the
new places, so the reference is not run at that size. For any other it is, if that takes little memory.
"""

import math
import re
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from harness.backends.torch_sparse import read_at
from harness.checks.shapes.axes import RESIZED
from harness.judge.comparison import Comparison
from harness.judge.observing import Observation, draw_cotangents
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import widen
from harness.model.errors import Refusal
from harness.model.finding import Sample
from harness.model.result import Outcome, Reason
from harness.oracles.differenced import DifferencedOracle
from harness.oracles.op_log import OpLog, PythonCalls
from harness.variants.controls import compare
from harness.variants.dimensions import Resizer
from harness.variants.judging import compare_again
from harness.variants.roles import may_crash
from harness.variants.spreading import FITTING, Spread, is_large, spread_of
from harness.variants.torch_contexts import can_look_inside
from harness.variants.validity import is_valid, probing
from harness.variants.variant import LeftOut, Trial, Trials, variant

# What a run may add at the large size. From `_MEASURED` to twice that, a byte for each pair adds more.
_MOST_BYTES, _MOST_PYTHON_CALLS, _MEASURED = 1 << 27, 500_000, 512
_FEATURES, _TOO_LARGE = 4, "it would be too large"
Run = Callable[[Task, Call], None]
_OUT_OF_RANGE = re.compile("out of (range|bounds)|negative", re.IGNORECASE)


def _is_assumed(task: Task, call: Call) -> bool:
    with suppress(Refusal):
        return task.assume is None or task.assume(call)
    return False


def _run_function(task: Task, call: Call) -> None:
    _is_assumed(task, call)
    if not (seen := Observation(task, call)).error and call.wrt and task.wants_gradients:
        seen.pull(draw_cotangents(seen.outputs, None, 0))


def _run_reference(task: Task, call: Call) -> None:
    with suppress(Refusal):
        found = task.oracle.evaluate(call, list(map(widen, call.arrays)))
        if call.wrt and task.wants_gradients:
            found.pullback(draw_cotangents(found.outputs, found.tracked, 0))


def _watched(run: Run, spread: Spread, size: int, watcher: AbstractContextManager[Any]) -> tuple[OpLog, Any]:
    call = spread.to(size)
    with read_at(spread.places(size).tolist(), size), OpLog() as log, watcher as seen:
        probing(spread.task, call, run, spread.task, call)
    return log, seen


def _python_calls(run: Run, spread: Spread, size: int) -> int:
    return int(_watched(run, spread, size, PythonCalls().recording())[1].count)


def _bytes(run: Run, spread: Spread, size: int) -> int:
    """Of torch's results and of NumPy's arrays."""
    with ExitStack() as stack:
        if not tracemalloc.is_tracing():
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        log, _ = _watched(run, spread, size, nullcontext())
        traced = tracemalloc.get_traced_memory()[1] - before
    # A sparse result has no memory of its own.
    made = (y for entry in log.entries if not entry.is_view for y in entry.results if y.memory != y.id)
    return traced + sum(math.prod(y.shape) * y.dtype.itemsize for y in made)


def _added(cost: Callable[[Run, Spread, int], int], run: Run, spread: Spread, size: int) -> float:
    """At the large size, if the cost goes on growing as it does from `size` to twice that."""
    less = cost(run, spread, size)
    return (cost(run, spread, 2 * size) - less) * spread.large / size


def _loops(run: Run, spread: Spread) -> bool:
    return _added(_python_calls, run, spread, spread.trial_size) > _MOST_PYTHON_CALLS


def _affords(run: Run, spread: Spread) -> bool:
    size = max(spread.trial_size, _MEASURED)
    return not _loops(run, spread) and _added(_bytes, run, spread, size) <= _MOST_BYTES


def _at_size(base: Comparison, sample: Sample, spread: Spread, size: int) -> Outcome:
    """The verdict on the function's results at the places to which the indices have moved."""
    with read_at(spread.places(size).tolist(), size):
        seen, small = Observation(base.task, spread.to(size)), base.seen
    if not seen.error:
        pairs = list(zip(seen.outputs, small.outputs))
        if len(seen.outputs) != len(small.outputs) or not all(
            spread.is_spread(*pair, size) for pair in pairs
        ):
            return Outcome("skipped")
        if small.cotangents is not None:
            cotangents = [
                None if g is None else np.zeros_like(y) for g, y in zip(small.cotangents, seen.outputs)
            ]
            for new, old in zip(cotangents, small.cotangents):
                if new is not None and old is not None:
                    new[spread.within(new, old, size)] = old
            seen.pull(cotangents)
        seen.outputs = [np.asarray(new[spread.within(new, old, size)]) for new, old in pairs]
        seen.gradients = seen.gradients and [
            None if g is None else np.asarray(g[spread.within(g, base.call.arrays[at], size)])
            for g, at in zip(seen.gradients, base.call.wrt)
        ]
    seen.call, seen.cotangents = base.call, small.cotangents
    # A key that has wrapped round points nowhere. That is no refusal, if smaller indices are taken.
    wrapped = size > FITTING and _OUT_OF_RANGE.search(str(seen.error))
    if wrapped and _at_size(base, sample, spread, FITTING).status == "passed":
        sample = replace(sample, policy=replace(RESIZED, forward_may_refuse=False, backward_may_refuse=False))
    return compare_again(base, sample, seen)


def _judge(task: Task, sample: Sample) -> Outcome:
    call = sample.call
    if is_large(call):
        # They were shown to be in range.
        return compare(replace(task, call=call) if may_crash(task, call) else task, sample)
    spread = spread_of(task, call)
    if not (isinstance(spread, Spread) and _affords(_run_function, spread)):
        return Outcome("skipped", _TOO_LARGE)
    if not _is_assumed(task, spread.to(spread.large)):
        return Outcome("skipped", Reason.NOT_ASSUMED.value)
    base = Comparison(task, sample)
    if base.broken or _at_size(base, base.sample, spread, spread.trial_size).status != "passed":
        return Outcome("skipped", "its results depend on where the indices lie")
    return _at_size(base, base.sample, spread, spread.large)


def _with_few_features(spread: Spread) -> Call:
    """The other axes of the tensors that grow are cut short."""
    call, grown = spread.call, spread.to(spread.trial_size).arrays
    resizer, sizes = Resizer(spread.task, call), {}
    for group in resizer.equal_axes:
        kept = tuple((at, axis) for at, axis in group.axes if grown[at].shape[axis] == group.size)
        if group.size > _FEATURES and any(grown[at].shape != call.arrays[at].shape for at, _ in kept):
            sizes[replace(group, axes=kept)] = _FEATURES - (_FEATURES in spread.sizes)
    few = resizer.at(sizes) if sizes else None
    # Resizing folds the indices into every axis that they fit.
    for at in spread.indices:
        few = few and few.with_array(at, call.arrays[at])
    return few if few and is_valid(spread.task, few) else call


def _trials(spread: Spread) -> Iterator[Trial]:
    """Against the example's own results, and then against the reference at the large size."""
    oracle, detail = spread.task.oracle, f"with its indices spread over a size of {spread.large:,}"
    yield Trial(spread.call, detail, label=detail)
    has_reference = oracle.independent or (isinstance(oracle, DifferencedOracle) and not spread.call.wrt)
    if has_reference and _affords(_run_reference, spread) and _affords(_run_function, spread):
        yield Trial(spread.to(spread.large), detail, label=detail)


@variant("large-indices", RESIZED, judge=_judge)
def large_indices(base: Comparison) -> Trials:
    """Paired indices are spread over 131,072 places, so that `row * n + column` overflows 32 bits."""
    task, name = base.task, "large-indices"
    spread = spread_of(task, base.call) if can_look_inside(task) else None
    if not isinstance(spread, Spread):
        yield from [LeftOut(name, spread)] if spread else []
        return
    call, grown = _with_few_features(spread), spread.to(spread.trial_size).arrays
    # The gradient to the entries alone may take a dense matrix, as that of torch.sparse.mm does.
    of_rows = tuple(at for at in call.wrt if grown[at].shape != base.call.arrays[at].shape)
    spreads = [replace(spread, call=call.with_wrt(wrt)) for wrt in dict.fromkeys([call.wrt, of_rows, ()])]
    outcome = Outcome("skipped", _TOO_LARGE)
    for trial in () if _loops(_run_function, spreads[-1]) else chain.from_iterable(map(_trials, spreads)):
        yield trial
        if (outcome := trial.outcome or outcome).status != "skipped":
            if trial.call and trial.call.wrt != call.wrt:
                yield LeftOut(f"{name} (some gradients)", _TOO_LARGE)
            return
    yield LeftOut(name, outcome.message)
