"""Other arguments, sizes, values and layouts at once, as a fault may need several of those."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from harness.checks.shapes.axes import RESIZING, Axes, resized
from harness.checks.values.covering import covering
from harness.checks.values.inputs import LONG_ROW, Inputs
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
_MOST_ARGUMENTS, _MOST_LEVELS = 10, 4
_MOST_ELEMENTS, _LONGEST = 1 << 13, 23
_SIZE_KINDS = (None, "drawn", "long", "ones", "equal")
_POLICY = Policy(extreme=True, resized=True)
Random = np.random.Generator
Draw = Callable[[Random], Any]


class Edit(NamedTuple):
    words: str
    # It gives None if it cannot be made.
    apply: Callable[[Call], Call | None]


@variant("combined", _POLICY, is_outside=has_a_new_zero, excuses=[*RESIZING, excuses.UNREAD_ARGUMENT])
def combined(base: Comparison) -> Trials:
    """Up to 40 mixtures of other flags and numbers, sizes, magnitudes and layouts, chosen so that each pair
    meets. Only arguments that have passed alone take part. A failure names the changes that it needs."""
    task, inputs = base.task, base.once(Inputs)
    if not task.treatment.looks_inside:
        return
    random = np.random.default_rng(task.settings.seed)
    levels, of_values, of_layout = (
        _argument_levels(inputs),
        [None, *_rescalings(inputs)],
        [None, *_layouts(inputs)],
    )
    # A waived size could come up again here.
    kinds = (
        [None]
        if any(name in ("shapes", "long") or "size" in name for name in task.settings.skip)
        else _SIZE_KINDS
    )
    counts = [len(kinds), len(of_values), len(of_layout), *(1 + len(own) for own in levels.values())]
    most = min(_LEAST_MIXTURES + _FOR_EACH_ARGUMENT * len(levels), _MOST_MIXTURES)
    # A pair may meet at a size that hides its fault, so what is left of the trials covers them again.
    rows = chain(covering(counts, random), covering(counts, random))
    for size, scale, layout, *chosen in islice(rows, most):
        change = {path: levels[path][at - 1](random) for path, at in zip(levels, chosen) if at}
        arguments = _of_arguments(base.call, change)
        edits = [
            *_resizing(base, kinds[size], arguments, random),
            of_values[scale],
            of_layout[layout],
            *arguments,
        ]
        call, made = _applied(base.call, list(filter(None, edits)))
        if made:
            yield Trial(call, _in_words(made), base=base, label="mixtures", rerun=partial(_verdict, made))


def _applied(call: Call, edits: Sequence[Edit]) -> tuple[Call, list[Edit]]:
    """The call, and the edits that could be made."""
    made: list[Edit] = []
    for edit in edits:
        if edited := edit.apply(call):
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


def _resizing(base: Comparison, kind: str | None, arguments: list[Edit], random: Random) -> list[Edit]:
    """Which sizes are valid depends on the arguments, such as a padding."""
    if kind is None:
        return []
    axes = base.once(Axes)
    plans = (
        sizes for sizes in _sizes(axes, kind, random) if sizes and axes.elements(sizes) <= _MOST_ELEMENTS
    )
    calls = filter(None, map(axes.at, plans))
    if (
        found := next((call for call in calls if is_valid(base.task, _applied(call, arguments)[0])), None)
    ) is None:
        return []
    changed = [
        at for at, (new, old) in enumerate(zip(found.arrays, base.call.arrays)) if new.shape != old.shape
    ]
    return [Edit(resized(found, changed).detail, lambda _: found)] if changed else []


def _sizes(axes: Axes, kind: str, random: Random) -> Iterator[Sizes | None]:
    """The later plans are for if the first is refused."""
    if not (groups := axes.generic(axes.finest)):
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


def _rescalings(inputs: Inputs) -> Iterator[Edit]:
    """The first input grows. The second shrinks, which in an optimizer step is the gradient."""
    edited, skip = inputs.contract.edited, inputs.task.settings.skip
    for at in inputs.varied[:1] if "scaled" not in skip else ():
        factor = 30 if inputs.is_pointwise(at) else 3
        change = partial(enlarged, factor)
        yield Edit(
            f"{inputs.call.names[at]} scaled by {factor}", partial(edited, positions=[at], change=change)
        )
    for at in inputs.varied[:2][-1:] if "small" not in skip else ():
        yield Edit(
            f"{inputs.call.names[at]} scaled to about 0.001",
            partial(edited, positions=[at], change=made_small),
        )


def _layouts(inputs: Inputs) -> Iterator[Edit]:
    task = inputs.task
    for at in (
        inputs.varied[:1]
        if task.backend.strides and task.settings.skip.isdisjoint(["layout", *LAYOUTS])
        else ()
    ):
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


def _argument_levels(inputs: Inputs) -> dict[str, list[Draw]]:
    """For each argument that has passed at another value, the ways to draw one."""
    own, passed = plain_arguments(inputs.call), defaultdict(list)
    for change in inputs.sound_changes:
        for path, value in change.items() if len(change) == 1 else ():
            passed[path].append(value)
    levels: dict[str, list[Draw]] = {}
    for path, values in islice(passed.items(), _MOST_ARGUMENTS):
        spans = _spans(own.get(path), values) if inputs.task.oracle.independent else []
        known = [value for value in values if not spans or type(value) is not type(own[path]) or value <= 0]
        spans += [partial(_known, value) for value in known]
        levels[path] = spans[:_MOST_LEVELS]
    return levels


def _known(value: Any, _: Random) -> Any:
    return value


def _spans(own: Any, passed: list[Any]) -> list[Draw]:
    """Both ends of a number's range, and what lies between. A count's range is the one that has passed."""
    if type(own) is float and own:
        return [partial(_float_like, own, *span) for span in ((-1, -1), (0.9, 1), (-1, 1))]
    counts = [count for count in (own, *passed) if type(count) is int and count > 0]
    if type(own) is not int or own < 2 or max(counts) - min(counts) < _MOST_LEVELS:
        return []
    return [partial(_count_among, counts, *span) for span in ((0, 0), (0, 0.45), (0.45, 0.7), (0.7, 1))]


def _count_among(counts: list[int], low: float, high: float, random: Random) -> int:
    return round(float(min(counts) * (max(counts) / min(counts)) ** random.uniform(low, high)))


def _float_like(own: float, low: float, high: float, random: Random) -> float:
    """It keeps its sign. A share stays below 1, and a factor above it."""
    size, shift = abs(own), random.uniform(low, high)
    if size < 1e-3:
        size = min(size * 1000 ** (1 + shift), 0.25)
    elif size < 0.5:
        size = min(size * 12**shift, 0.9)
    elif size < 1:
        size = min(max(1 - (1 - size) * 10**shift, 0.1), 0.999)
    else:
        size = 1 + (size - 1) * 4**shift if size > 1 else 3 ** (shift - 1)
    return math.copysign(float(f"{size:.3g}"), own)
