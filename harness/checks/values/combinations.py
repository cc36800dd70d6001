"""Other arguments, sizes, values and layouts at once, as a fault may need several of those."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from harness.checks.shapes.axes import RESIZING, Axes, may_be_components, resized
from harness.checks.values.covering import covering
from harness.checks.values.inputs import LONG_ROW, Change, Inputs
from harness.checks.values.levels import Random, argument_levels
from harness.checks.values.magnitudes import enlarged, made_small
from harness.judge.comparison import Comparison
from harness.model.call import Call
from harness.model.finding import Policy, Sample
from harness.model.layouts import LAYOUTS, relayout
from harness.model.result import Outcome
from harness.variants import excuses
from harness.variants.arguments import in_words, plain_arguments, with_arguments
from harness.variants.controls import compare
from harness.variants.dimensions import Sizes
from harness.variants.indexing import has_a_new_zero
from harness.variants.validity import is_valid
from harness.variants.variant import Trial, Trials, variant

_LEAST_MIXTURES, _FOR_EACH_ARGUMENT, _MOST_MIXTURES = 3, 17, 40
_MOST_ELEMENTS, _LONGEST = 1 << 13, 23
_POLICY = Policy(extreme=True, resized=True)


class Edit(NamedTuple):
    words: str
    # It gives None if it cannot be made.
    apply: Callable[[Call], Call | None]


@variant("combined", _POLICY, is_outside=has_a_new_zero, excuses=[*RESIZING, excuses.UNREAD_ARGUMENT])
def combined(base: Comparison) -> Trials:
    """Up to 40 mixtures of other flags and numbers, sizes, magnitudes and layouts, chosen so that each pair
    meets. Only arguments that have passed alone take part. A failure names the changes that it needs."""
    task, inputs = base.task, base.once(Inputs)
    if not (task.treatment.looks_inside and (levels := argument_levels(inputs))):
        return
    random = np.random.default_rng(task.settings.seed)
    # What is waived, or has failed alone, would only fail again.
    skip = task.settings.skip | task.context.failed_variants
    kinds = _size_kinds(skip)
    of_values, of_layout = [None, *_rescalings(inputs, skip)], [None, *_layouts(inputs, skip)]
    counts = [len(kinds), len(of_values), len(of_layout), *(1 + len(own) for own in levels.values())]
    most = min(_LEAST_MIXTURES + _FOR_EACH_ARGUMENT * len(levels), _MOST_MIXTURES)
    # A pair may meet at a size that hides its fault, so what is left of the trials covers them again.
    rows = chain(covering(counts, random), covering(counts, random))
    for size, scale, layout, *chosen in islice(rows, most):
        change = {path: levels[path][at - 1](random) for path, at in zip(levels, chosen) if at}
        arguments = _of_arguments(base.call, change)
        resizing = _resizing(base, kinds[size], arguments, random)
        call, made = _applied(base.call, [resizing, of_values[scale], of_layout[layout], *arguments])
        if made:
            yield Trial(call, _in_words(made), base=base, label="mixtures", rerun=partial(_verdict, made))


def _applied(call: Call, edits: Sequence[Edit | None]) -> tuple[Call, list[Edit]]:
    """The call, and the edits that could be made."""
    made: list[Edit] = []
    for edit in edits:
        if edit and (edited := edit.apply(call)):
            call, made = edited, [*made, edit]
    return call, made


def _in_words(edits: Sequence[Edit]) -> str:
    return "with " + ", and ".join(edit.words.removeprefix("with ") for edit in reversed(edits))


def _verdict(edits: list[Edit], base: Comparison, sample: Sample) -> Outcome:
    """A failure is stripped of each edit that it can do without."""
    outcome = compare(base.task, sample)
    for spare in edits[::-1] if outcome.finding else ():
        call, others = _applied(base.call, [edit for edit in edits if edit is not spare])
        fewer = Sample(sample.check, call, None, sample.variant, _in_words(others), sample.policy)
        if others and (simpler := compare(base.task, fewer)).finding:
            outcome, edits = simpler, others
    return outcome


def _size_kinds(skip: frozenset[str]) -> list[str | None]:
    is_waived = any(name in ("shapes", "long") or "size" in name for name in skip)
    return [None] if is_waived else [None, "drawn", "long", "ones", "equal"]


def _resizing(base: Comparison, kind: str | None, arguments: list[Edit], random: Random) -> Edit | None:
    """Which sizes are valid depends on the arguments, such as a padding."""
    if kind is None:
        return None
    axes = base.once(Axes)
    plans = (plan for plan in _sizes(axes, kind, random) if plan and axes.elements(plan) <= _MOST_ELEMENTS)
    calls = filter(None, map(axes.at, plans))
    found = next((call for call in calls if is_valid(base.task, _applied(call, arguments)[0])), base.call)
    changed = [at for at, x in enumerate(found.arrays) if x.shape != base.call.arrays[at].shape]
    return Edit(resized(found, changed).detail, lambda _: found) if changed else None


def _sizes(axes: Axes, kind: str, random: Random) -> Iterator[Sizes | None]:
    """The later plans are for if the first is refused."""
    # Such an axis may fit at some other size by chance.
    if not (
        groups := [group for group in axes.generic(axes.finest) if not may_be_components(axes.call, group)]
    ):
        return
    if kind == "long":
        # The longer an axis is in the example, the likelier it is a sequence.
        free = [axis for axis in axes.all if axis.group in groups]
        axis = max(free, key=lambda axis: axis.group.size * random.uniform(0.3, 1))
        yield from (axis.affordable(2 * int(random.integers(33, most))) for most in (LONG_ROW // 2 + 4, 36))
    for size in {"ones": [1], "equal": [12, 6]}.get(kind, ()):
        yield dict.fromkeys(axes.generic(axes.wholes), size)
    drawn = {group: int(random.integers(3, _LONGEST + 1)) for group in groups}
    yield drawn
    yield {group: 2 + size // 6 * 2 for group, size in drawn.items()}
    one = groups[random.integers(len(groups))]
    yield {one: drawn[one]}


def _rescalings(inputs: Inputs, skip: frozenset[str]) -> Iterator[Edit]:
    """The first input grows. The second shrinks, which in an optimizer step is the gradient."""

    def edit(at: int, change: Change, words: str) -> Edit:
        return Edit(
            f"{inputs.call.names[at]} {words}", lambda call: inputs.contract.edited(call, [at], change)
        )

    varied = inputs.varied
    if varied and "scaled" not in skip:
        factor = 30 if inputs.is_pointwise(varied[0]) else 3
        yield edit(varied[0], partial(enlarged, factor), f"scaled by {factor}")
    if varied and "small" not in skip:
        yield edit(varied[:2][-1], made_small, "scaled to about 0.001")


def _layouts(inputs: Inputs, skip: frozenset[str]) -> Iterator[Edit]:
    if inputs.varied and inputs.task.backend.strides and skip.isdisjoint(["layout", *LAYOUTS]):
        at = inputs.varied[0]
        layout = "channels-last" if inputs.call.arrays[at].ndim > 3 else "transposed"
        yield Edit(f"{inputs.call.names[at]} {layout}", partial(_laid_out, at, layout))


def _laid_out(at: int, layout: str, call: Call) -> Call | None:
    strided = relayout(np.asarray(call.arrays[at]), layout)
    return None if strided is None else call.with_array(at, strided)


def _of_arguments(call: Call, change: dict[str, Any]) -> list[Edit]:
    floats = plain_arguments(call, [float])
    for first, second in pairwise(floats):
        # They may be a lower and an upper limit.
        low, high = (change.get(path, floats[path]) for path in (first, second))
        if floats[first] < floats[second] and None not in (low, high) and low >= high:
            change = {path: value for path, value in change.items() if path not in (first, second)}
    return [
        Edit(in_words({path: new}), partial(with_arguments, values={path: new}))
        for path, new in change.items()
    ]
