"""Indices so large that a pair of them, as in `row * n + column`, no longer fits 32 bits.

The example's indices are spread over a long axis. Most functions then give the example's own results, at the
new places, so the reference is not run at that size. For any other it is, if that takes little memory.
"""

import math
import re
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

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
from harness.oracles.op_log import OpLog, PythonCalls
from harness.variants.controls import compare
from harness.variants.dimensions import Resizer
from harness.variants.judging import compare_again
from harness.variants.roles import may_crash
from harness.variants.spreading import FITTING, Spread, spread_of
from harness.variants.torch_contexts import can_look_inside
from harness.variants.validity import probing
from harness.variants.variant import LeftOut, Trial, Trials, variant

# What a run may add at the large size. From `_MEASURED` to twice that, a byte for each pair adds more.
_MOST_BYTES, _MOST_PYTHON_CALLS, _MEASURED = 1 << 27, 500_000, 512
_FEATURES = 4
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


def _cost(run: Callable[[Task, Call], None], spread: Spread, size: int) -> tuple[int, int]:
    """Its Python calls, and the bytes of torch's results and of NumPy's arrays."""
    task, call, places = spread.task, spread.to(size), spread.places(size).tolist()
    if not (was_tracing := tracemalloc.is_tracing()):
        tracemalloc.start()
    tracemalloc.reset_peak()
    try:
        before = tracemalloc.get_traced_memory()[0]
        with OpLog() as log, PythonCalls().recording() as calls, read_at(places, size):
            probing(task, call, run, task, call)
        traced = tracemalloc.get_traced_memory()[1] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()
    # A sparse result has no memory of its own.
    made = (y for entry in log.entries if not entry.is_view for y in entry.results if y.memory != y.id)
    return calls.count, traced + sum(math.prod(y.shape) * y.dtype.itemsize for y in made)


def _affords(run: Callable[[Task, Call], None], spread: Spread) -> bool:
    """A loop over the rows shows at a small size already, and would be slow to watch at a larger one."""
    sizes = spread.trial_size, max(spread.trial_size, _MEASURED)
    for kind, (size, limit) in enumerate(zip(sizes, (_MOST_PYTHON_CALLS, _MOST_BYTES))):
        less, more = (_cost(run, spread, n)[kind] for n in (size, 2 * size))
        if (more - less) * spread.large / size > limit:
            return False
    return True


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
    if any(x.dtype.kind == "i" and x.max(initial=0) >= FITTING for x in call.arrays if x.itemsize >= 4):
        # These are spread already, and were shown to be in range.
        return compare(replace(task, call=call) if may_crash(task, call) else task, sample)
    spread = spread_of(task, call)
    if not (isinstance(spread, Spread) and _affords(_run_function, spread)):
        return Outcome("skipped", "it would be too large")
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
        grows = any(grown[at].shape != call.arrays[at].shape for at, _ in group.axes)
        if grows and group.size > _FEATURES and group.size not in spread.sizes:
            sizes[group] = _FEATURES - (_FEATURES in spread.sizes)
    few = resizer.valid_at(sizes) if sizes else None
    return (
        few.with_arrays([call.arrays[at] if at in spread.indices else x for at, x in enumerate(few.arrays)])
        if few
        else call
    )


@variant("large-indices", RESIZED, judge=_judge)
def large_indices(base: Comparison) -> Trials:
    task, name = base.task, "large-indices"
    spread = spread_of(task, base.call) if can_look_inside(task) else None
    if not isinstance(spread, Spread):
        yield from [LeftOut(name, spread)] if spread else []
        return
    call, detail = _with_few_features(spread), f"with its indices spread over a size of {spread.large:,}"
    grown, why = spread.to(spread.trial_size).arrays, "it would be too large"
    # The gradient to the entries alone may take a dense matrix, as that of torch.sparse.mm does.
    of_rows = tuple(at for at in call.wrt if grown[at].shape != base.call.arrays[at].shape)
    for wrt in dict.fromkeys([call.wrt, of_rows, ()]):
        spread = replace(spread, call=call.with_wrt(wrt))
        yield (trial := Trial(spread.call, detail, label=detail))
        undecided = trial.outcome and trial.outcome.status == "skipped" and task.oracle.independent
        if undecided and _affords(_run_reference, spread) and _affords(_run_function, spread):
            yield (trial := Trial(spread.to(spread.large), detail, label=detail))
        if trial.outcome and trial.outcome.status != "skipped":
            if wrt != call.wrt:
                yield LeftOut(f"{name} (some gradients)", "they would take too much memory")
            return
        why = trial.outcome.message if trial.outcome else why
    yield LeftOut(name, why)
