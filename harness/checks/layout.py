"""`layout`: each input and cotangent on its own, in every memory layout."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from harness.checks import variants
from harness.checks.task import Task
from harness.checks.trial import Trial
from harness.model.dtypes import Array
from harness.model.finding import Probe
from harness.model.layouts import LAYOUTS, is_plain, relayout
from harness.model.result import Outcome

VARIANTS = LAYOUTS
# Of a long list of inputs, the first few stand for the rest.
_MOST_TENSORS = 8
_IN_WORDS = {
    "stepped": "with gaps between its elements",
    "offset": "at a storage offset",
    "stride-0": "expanded along an axis",
}


def run(example: Trial) -> Outcome:
    task = example.task
    if not task.backend.strides:
        return Outcome("unsupported", "the backend has no strides")
    base, tally = example.once(variants.handy), variants.Tally(task)
    for probe in _probes(base, tally):
        tally.ask(probe, partial(_expanded if probe.variant == "stride-0" else variants.ask_again, base))
    return tally.outcome()


def recheck(task: Task, probe: Probe) -> Outcome:
    return variants.ask(task, probe)


def _tensors(probe: Probe) -> list[Array | None]:
    return [*probe.call.arrays, *(probe.cotangents or ())]


def _with(probe: Probe, changed: dict[int, Array], variant: str, detail: str) -> Probe:
    tensors = [changed.get(position, tensor) for position, tensor in enumerate(_tensors(probe))]
    count = len(probe.call.arrays)
    call = probe.call.with_arrays(tensors[:count])  # type: ignore[arg-type]
    return Probe("layout", call, probe.cotangents and tensors[count:], variant, detail)


def _probes(base: Trial, tally: variants.Tally) -> Iterator[Probe]:
    probe, call = base.probe, base.call
    if base.seen.gradients is None:
        probe = replace(probe, cotangents=None)
    tensors = {
        at: each for at, each in enumerate(_tensors(probe)) if each is not None and at not in call.pinned
    }
    names = dict(enumerate(call.names))
    inputs = [at for at in tensors if at in names][:_MOST_TENSORS]
    varied = inputs + [at for at in tensors if at not in names][:_MOST_TENSORS]
    for layout in filter(tally.wants, LAYOUTS):
        words = _IN_WORDS.get(layout, layout)
        changed = {}
        for at in varied:
            # An argument that is written to cannot share memory between its elements.
            pointless = (
                is_plain(tensors[at]) if layout == "dense" else layout == "stride-0" and at in call.mutates
            )
            if not pointless and (laid_out := relayout(tensors[at], layout)) is not None:
                changed[at] = laid_out
                yield _with(probe, {at: laid_out}, layout, f"with {names.get(at, 'the cotangent')} {words}")
        # Kernels have fast paths for tensors that all share a layout.
        if len(changed) > 1 and layout in ("dense", "transposed", "channels-last"):
            yield _with(probe, changed, layout, f"with every tensor {words}")


def _expanded(base: Trial, probe: Probe) -> Outcome:
    """Stride 0 changes the values too, so the layout is to blame only if a dense copy of them passes."""
    task = base.task
    dense = _with(
        probe,
        {at: each.copy() for at, each in enumerate(_tensors(probe)) if each is not None},
        probe.variant,
        probe.detail,
    )
    seen, seen_dense = (variants.observe(task, each) for each in (probe, dense))
    if seen.repeats(seen_dense):
        return Outcome("passed")
    outcome = variants.ask(task, probe)
    if outcome.status == "failed" and variants.ask(task, dense).status != "passed":
        return Outcome(
            "skipped", "its repeated values fail in a dense tensor too, which is for the values check"
        )
    return outcome
