"""`layout`: each input and cotangent on its own, in every memory layout."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from harness.judge.comparison import Comparison
from harness.judge.task import Task
from harness.model.dtypes import Array
from harness.model.finding import Policy, Sample
from harness.model.layouts import LAYOUTS, expanded, is_plain, relayout
from harness.model.result import Outcome
from harness.variants import judging
from harness.variants.contract import contract_of
from harness.variants.grouping import groups_of, names_of
from harness.variants.validity import assumed, obstacle

VARIANTS = LAYOUTS
_IN_WORDS = {
    "stepped": "with gaps between its elements",
    "offset": "at a storage offset",
    "stride-0": "expanded along an axis",
}


def run(example: Comparison) -> Outcome:
    task = example.task
    if not task.backend.strides:
        return Outcome("unsupported", "the backend has no strides")
    tally = judging.Tally(task)
    for layout in filter(tally.wants, LAYOUTS):
        base = example.once(judging.reduced)
        for sample in _samples(base, layout):
            if task.assume and not assumed(task, sample.call):
                tally.leave_out(f"{layout} ({sample.detail})", "it does not satisfy assume")
            else:
                tally.ask(sample, partial(_expanded if layout == "stride-0" else judging.ask_again, base))
    return tally.outcome()


def recheck(task: Task, sample: Sample) -> Outcome:
    dense = [None if each is None else each.copy() for each in sample.cotangents or ()]
    # If dense cotangents are refused as well, it is the layout of an input that is refused.
    refuses_inputs = not dense or judging.observe(task, replace(sample, cotangents=dense)).error is not None
    return judging.ask(
        task, replace(sample, policy=_policy(sample.variant, refuses_inputs)), controlled=False
    )


def _policy(layout: str, of_inputs: bool) -> Policy:
    """Autograd hands a backward cotangents in all of these layouts, so it may refuse none."""
    return Policy(extreme=layout == "stride-0", backward_may_refuse=of_inputs, may_be_unimplemented=of_inputs)


def _tensors(sample: Sample) -> list[Array | None]:
    return [*sample.call.arrays, *(sample.cotangents or ())]


def _with(sample: Sample, changed: dict[int, Array], variant: str, detail: str) -> Sample:
    tensors = [changed.get(position, tensor) for position, tensor in enumerate(_tensors(sample))]
    count = len(sample.call.arrays)
    call = sample.call.with_arrays(tensors[:count])  # type: ignore[arg-type]
    policy = _policy(variant, of_inputs=min(changed) < count)
    return Sample("layout", call, sample.cotangents and tensors[count:], variant, detail, policy)


def _samples(base: Comparison, layout: str) -> Iterator[Sample]:
    sample, call = base.sample, base.call
    if base.seen.gradients is None:
        sample = replace(sample, cotangents=None)
    tensors = {
        at: each for at, each in enumerate(_tensors(sample)) if each is not None and at not in call.pinned
    }
    count, words, changed = len(call.arrays), _IN_WORDS.get(layout, layout), {}
    for at, tensor in tensors.items():
        # An argument that is written to cannot share memory between its elements.
        pointless = is_plain(tensor) if layout == "dense" else layout == "stride-0" and at in call.mutates
        if not pointless and (laid_out := relayout(tensor, layout)) is not None:
            changed[at] = laid_out
    for of_inputs in (True, False):
        for group in groups_of([at for at in changed if (at < count) == of_inputs]):
            name = names_of(call, group) if of_inputs else "the cotangent"
            yield _with(sample, {at: changed[at] for at in group}, layout, f"with {name} {words}")
    if layout == "stride-0":
        summed = {at: expanded(each) for at, each in tensors.items() if at >= count and each.size > 1}
        if summed:
            yield _with(sample, summed, layout, "with the fully expanded cotangent of y.sum().backward()")
    # Kernels have fast paths for tensors that all share a layout.
    if len(changed) > 1 and layout in ("dense", "transposed", "channels-last"):
        yield _with(sample, changed, layout, f"with every tensor {words}")


def _expanded(base: Comparison, sample: Sample) -> Outcome:
    """Stride 0 changes the values too, so the layout is to blame only if a dense copy of them passes."""
    task = base.task
    if any(ours is not theirs for ours, theirs in zip(sample.call.arrays, base.call.arrays)):
        if task.treatment.infers_contract and not contract_of(task.call).holds(sample.call):
            return Outcome("skipped", "repeated values would not be an input like the example")
        if why := obstacle(task, sample.call):
            return Outcome("skipped", why)
    dense = _with(
        sample,
        {at: each.copy() for at, each in enumerate(_tensors(sample)) if each is not None},
        sample.variant,
        f"{sample.detail}, and with a dense copy of that",
    )
    seen, seen_dense = (judging.observe(task, each) for each in (sample, dense))
    if seen.repeats(seen_dense):
        return Outcome("passed")
    outcome = judging.ask(task, sample, controlled=False)
    if outcome.status == "failed" and (of_values := judging.ask(task, dense)).status != "passed":
        return of_values
    return outcome
