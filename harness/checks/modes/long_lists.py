"""An optimizer step on as many tensors as a model has, since one launch takes only so many."""

import math
from dataclasses import replace

from harness.judge.comparison import Comparison
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome
from harness.model.tree import slots_in
from harness.variants.arguments import named_arguments
from harness.variants.controls import compare
from harness.variants.histories import Session, living
from harness.variants.torch_contexts import reference_of
from harness.variants.variant import rerun_variant

# More than the 64 that a launch often takes.
_LENGTH = 70


def _length_of_lists(base: Comparison) -> int:
    """Of a step's lists that have an entry for each parameter. 0 if there are none, or they are long."""
    task, call = base.task, base.call
    if not (task.oracle.independent and task.fn.written and hasattr(reference_of(task), "histories")):
        return 0
    lists = [value for value in named_arguments(call).values() if type(value) is list]

    def is_of_parameters(value: list[object]) -> bool:
        """A short list by itself may be a fixed record, as a hidden state and a cell are."""
        has_twin = sum(len(other) == len(value) for other in lists) > 1
        return has_twin or (len(value) > 2 and set(slots_in(value)) <= set(call.mutates))

    length = next((len(value) for value in lists if slots_in(value) and is_of_parameters(value)), 0)
    return length if length < _LENGTH and base.seen.gradients is None else 0


@rerun_variant(
    "long-lists", f"at the end of lists of about {_LENGTH}", _length_of_lists, policy=Policy(resized=True)
)
def long_lists(base: Comparison, sample: Sample) -> Outcome:
    """A step's lists have about 70 entries, of which the example's are the last. Needs a reference."""
    length = _length_of_lists(base)

    def history(session: Session) -> list[object]:
        session.lengthen(length, math.ceil(_LENGTH / max(length, 1)))
        return session.judged()

    with living(history, base.task.fn, reference_of(base.task)):
        return compare(base.task, replace(sample, cotangents=None))
