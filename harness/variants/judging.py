"""A variant's outputs and gradients in one verdict, and the small example that variants start from."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from harness.judge import accounting
from harness.judge.comparison import Comparison
from harness.judge.finite_differences.confirmation import confirm
from harness.judge.observing import Observation, gradient_name, observe, output_name
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.model.errors import Refusal
from harness.model.finding import Sample
from harness.model.result import Outcome
from harness.variants.dimensions import REDUCED_SIZE, Resizer, largest_tensor
from harness.variants.resizing import Group
from harness.variants.validity import probing


def judge(comparison: Comparison, differences: bool = True, outputs: bool = True) -> Outcome:
    """A weak pass is still a pass here."""
    if comparison.broken:
        return comparison.broken
    task, failure = comparison.task, None
    if outputs and "output" not in task.settings.skip:
        failure = comparison.failure(comparison.once(Comparison.compare_outputs), "output")
    if failure is None and comparison.seen.cotangents is not None:
        failure = comparison.backward_problem()
        failure = failure or comparison.failure(comparison.once(Comparison.compare_gradients), "gradient")
        if failure is None and differences and task.needs_differences:
            confirmation = comparison.once(confirm).outcome
            failure = confirmation if confirmation.status == "failed" else None
    if failure is None and (differences or not task.needs_differences):
        for agreement in comparison.agreements:
            accounting.tick_off(task, agreement.by_subject)
    return failure or Outcome("passed", allowances=comparison.allowances)


def compare_again(base: Comparison, sample: Sample, seen: Observation | None = None) -> Outcome:
    """The verdict on another run of the values of `base`."""
    seen = seen or observe(base.task, sample)
    if seen.repeats(base.seen) and base.once(is_sound):
        return Outcome("passed")
    return judge(base.judging(sample, seen), differences=seen.call.wrt != base.call.wrt)


def is_sound(comparison: Comparison) -> bool:
    return judge(comparison, differences=False).status == "passed"


def reduced(example: Comparison, limit: int = REDUCED_SIZE) -> Comparison:
    """The example or, if that is large, a cut-down copy on which both sides agree. It is on the host."""
    task, call = example.task, example.call
    if "shapes" not in task.settings.skip and largest_tensor(call) > limit:
        call = Resizer(task, call).cut_down(limit)
    with suppress(Refusal):
        if call is not example.call:
            comparison = probing(task, call, Comparison, task, Sample(example.sample.check, call).on_host())
            valued = not has_no_value(comparison.arrays, comparison.evaluation.outputs)
            if valued and comparison.once(is_sound):
                return comparison
    whole = example.sample.on_host()
    return example if whole is example.sample else Comparison(task, whole)


def free_sizes(comparison: Comparison) -> tuple[list[Group], list[Group]]:
    return Resizer(comparison.task, comparison.call).free_groups()


def tensor_names(call: Call, outputs: int) -> list[str]:
    """Of the outputs, then of the gradients, as the ledger has them."""
    return [output_name(at, outputs) for at in range(outputs)] + [gradient_name(call, at) for at in call.wrt]


def has_no_value(arrays: Sequence[Array], outputs: Sequence[Array]) -> bool:
    """Whether the reference made a NaN of inputs that hold none."""

    def any_nan(tensors: Sequence[Array]) -> bool:
        return any(tensor.dtype.kind in "fc" and np.isnan(tensor).any() for tensor in tensors)

    return any_nan(outputs) and not any_nan(arrays)
