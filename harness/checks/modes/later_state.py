"""A stateful module or an optimizer step, from the state that its own earlier calls leave."""

import itertools
from collections.abc import Iterator, Sequence

from harness.checks.gradient import state_after_backward
from harness.judge.comparison import Comparison
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome
from harness.variants.aftermath import memory_of
from harness.variants.dimensions import Resizer
from harness.variants.edits import free_positions, other_values
from harness.variants.judging import free_sizes, has_no_value, reduced
from harness.variants.training import state_positions
from harness.variants.validity import alike, outputs_on, probe, probing
from harness.variants.variant import EXTREME, Trial, Trials, variant

# Enough for a small ring buffer to wrap, and for a warm-up or a period of 10 steps to end.
_CALLS = 12
_MOST_AXES = 3


def _is_stateful(base: Comparison) -> bool:
    """An op that works in place is not: it has no state beside its inputs, or takes a gradient through it."""
    task, call = base.task, base.call
    if not (task.fn.kept or task.fn.written):
        return False
    if set(call.mutates) & set(state_positions(task, call)):
        return True
    returns_nothing = len(base.seen.outputs) == len(task.fn.written) > 1
    is_step = returns_nothing or base.seen.gradients is None or set(call.mutates) - set(call.wrt)
    return bool(task.oracle.independent and is_step and len(call.arrays) > 1)


def _agree(call: Call, actual: Sequence[Array], expected: Sequence[Array] | None) -> bool:
    """Only a plain difference is worth a comparison in full."""
    return alike(actual, expected, max(16 * call.roundoff, 1e-9))


@variant("later-state", EXTREME, start=reduced)
def later_state(base: Comparison) -> Trials:
    """The buffers or optimizer state that up to 11 earlier calls leave; also inputs of length 1 and 2."""
    task, call, advance = base.task, base.call, base.task.advance
    # State that no Call holds is moved on by `earlier-calls`.
    if not (advance and _is_stateful(base)) or base.once(memory_of).counts_calls:
        return
    inputs = [at for at in free_positions(call) if at not in call.mutates]
    if not (inputs or call.pinned or task.fn.counters or any(not dtype_of(x).inexact for x in call.arrays)):
        return
    # They take turns, so that the state is no multiple of one input.
    turns = call, other_values(task, call, inputs)
    for count in range(1, 1 + (_CALLS if task.oracle.independent else 2)):
        if (expected := outputs_on(task, call)) is None or has_no_value(call.arrays, expected):
            return
        # This may be the first call that writes some argument.
        if task.on_variant:
            task.on_variant(call)
        outputs, following = probing(task, call, advance, call)
        if count == 2 or (count > 2 and not _agree(call, outputs, expected)):
            yield Trial(call, f"in call {count}, from the state that the earlier ones left")
        if count == 2 and call.pinned and task.oracle.independent:
            yield from _short_inputs(base, call)
        if following is None:
            return
        given = turns[count % 2].arrays
        call = following.with_arrays(
            [given[at] if at in inputs else x for at, x in enumerate(following.arrays)]
        )


def _short_inputs(base: Comparison, later: Call) -> Iterator[Trial]:
    """A chunk that is shorter than the state must keep a part of it."""
    task = base.task

    def agrees(call: Call | None) -> bool:
        expected = outputs_on(task, call)
        return call is None or expected is None or _agree(call, probe(task, call).outputs, expected)

    groups = () if "shapes" in task.settings.skip else base.once(free_sizes)[0]
    for group, size in itertools.product(groups[:_MOST_AXES], (1, 2)):
        short = Resizer(task, later).at({group: size})
        # What is wrong at that size from the start is for `shapes` to say.
        if short and not agrees(short) and agrees(Resizer(task, base.call).at({group: size})):
            detail = f"in call 2, with an axis of {size}, from the state that the first left"
            yield Trial(short, detail, policy=Policy(resized=True))


def _after_the_backward(base: Comparison, sample: Sample) -> Outcome:
    return state_after_backward(base) or Outcome("passed")


@variant("accumulated", start=reduced, judge=None, rerun=_after_the_backward)
def accumulated(base: Comparison) -> Trials:
    """A second backward, for state that the backward adds to, such as a `main_grad`."""
    call = base.call
    if (step := base.task.whole_step) is None or (seen := probe(step, call)).error:
        return
    after = dict(zip(step.fn.state_names, seen.outputs))
    arrays = [after.get(name, array) for name, array in zip(call.names, call.arrays)]
    yield Trial(call.with_arrays(arrays), "in a second step, from the state that the first left")
