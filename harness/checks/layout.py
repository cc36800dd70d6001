"""`layout`: each input and cotangent on its own, in every memory layout."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from harness.judge.comparison import Comparison
from harness.judge.observing import Observation, observe
from harness.judge.task import Task
from harness.model.dtypes import Array
from harness.model.finding import Policy, Sample
from harness.model.layouts import LAYOUTS, expanded, is_plain, relayout
from harness.model.result import Outcome, Reason
from harness.variants.contract import example_contract
from harness.variants.controls import compare
from harness.variants.edits import tensors_of, with_tensors
from harness.variants.grouping import groups_of, names_of
from harness.variants.judging import compare_again
from harness.variants.validity import ruled_out, skip_reason
from harness.variants.variant import LeftOut, Trial, Trials, Variant, by_name

_IN_WORDS = {
    "stepped": "with gaps between its elements",
    "offset": "at a storage offset",
    "stride-0": "expanded along an axis",
}
_DOCS = {
    "dense": "Contiguous, where the example's tensor is not.",
    "transposed": "Stored with its axes in another order.",
    "stepped": "A slice with gaps, which hold NaN.",
    "offset": "A slice that starts inside its storage, which is itself aligned to 64 bytes.",
    "stride-0": "Expanded, as the cotangent of `y.sum().backward()` is.",
    "channels-last": "Stored with the channel axis innermost.",
}


def inapplicable(task: Task) -> Outcome | None:
    return None if task.backend.strides else Outcome("unsupported", "the backend has no strides")


def _trials(layout: str, base: Comparison) -> Trials:
    plain = base.sample if base.seen.gradients is not None else replace(base.sample, cotangents=None)
    for changed, detail in _changes(plain, layout):
        sample = with_tensors(plain, lambda at, _: changed.get(at))  # noqa: B023
        if base.task.assume and ruled_out(base.task, sample.call):
            yield LeftOut(f"{layout} ({detail})", Reason.NOT_ASSUMED)
        else:
            yield Trial(sample.call, detail, sample.cotangents, base)


def _changes(sample: Sample, layout: str) -> Iterator[tuple[dict[int, Array], str]]:
    """New tensors, by position among the inputs and cotangents."""
    call, count, words = sample.call, len(sample.call.arrays), _IN_WORDS.get(layout, layout)
    tensors = {at: x for at, x in enumerate(tensors_of(sample)) if x is not None and at not in call.pinned}
    changed = {}
    for at, tensor in tensors.items():
        # An argument that is written to cannot share memory between its elements.
        pointless = is_plain(tensor) if layout == "dense" else layout == "stride-0" and at in call.mutates
        if not pointless and (laid_out := relayout(tensor, layout)) is not None:
            changed[at] = laid_out
    for of_inputs in (True, False):
        for group in groups_of([at for at in changed if (at < count) == of_inputs]):
            name = names_of(call, group) if of_inputs else "the cotangent"
            yield {at: changed[at] for at in group}, f"with {name} {words}"
    if layout == "stride-0":
        if summed := {at: expanded(g) for at, g in tensors.items() if at >= count and g.size > 1}:
            yield summed, "with the fully expanded cotangent of y.sum().backward()"
    # Kernels have fast paths for tensors that all share a layout.
    elif len(changed) > 1 and layout in ("dense", "transposed", "channels-last"):
        yield changed, f"with every tensor {words}"


def _observed(task: Task, sample: Sample) -> tuple[Sample, Observation]:
    """Autograd hands a backward cotangents in all of these layouts, so it may refuse only an input's."""
    seen = observe(task, sample)
    if seen.run and seen.error:
        dense = [None if cotangent is None else cotangent.copy() for cotangent in sample.cotangents or ()]
        if observe(task, replace(sample, cotangents=dense)).error is None:
            policy = replace(sample.policy, backward_may_refuse=False, may_be_unimplemented=False)
            return replace(sample, policy=policy), seen
    return sample, seen


def _alone(task: Task, sample: Sample) -> Outcome:
    return compare(task, _observed(task, sample)[0], controlled=False)


def _laid_out(base: Comparison, sample: Sample) -> Outcome:
    return compare_again(base, *_observed(base.task, sample))


def _expanded(base: Comparison, sample: Sample) -> Outcome:
    """Stride 0 changes the values too, so the layout is to blame only if a dense copy of them passes."""
    task = base.task
    if any(now is not before for now, before in zip(sample.call.arrays, base.call.arrays)):
        if task.treatment.infers_contract and not example_contract(task).holds(sample.call):
            return Outcome("skipped", "repeated values would not be an input like the example")
        if why := skip_reason(task, sample.call):
            return Outcome("skipped", why)
    dense = replace(sample, detail=f"{sample.detail}, and with a dense copy of that")
    dense = with_tensors(dense, lambda _, tensor: tensor.copy())
    sample, seen = _observed(task, sample)
    if seen.repeats(observe(task, dense)):
        return Outcome("passed")
    outcome = compare(task, sample, controlled=False)
    if outcome.status == "failed" and (of_values := compare(task, dense)).status != "passed":
        return of_values
    return outcome


def _variant(layout: str) -> Variant:
    repeats = layout == "stride-0"
    rerun = _expanded if repeats else _laid_out
    trials, policy = partial(_trials, layout), Policy(extreme=repeats)
    return Variant(layout, trials, policy, judge=_alone, rerun=rerun, doc=_DOCS[layout])


VARIANTS = by_name(*map(_variant, LAYOUTS))
