"""Other arguments, sizes, values and layouts at once, as a fault may need several of those."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from harness.checks.shapes.axes import RESIZING, Axes, resized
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
from harness.variants.variant import Trial, Trials, variant

_LEAST_MIXTURES, _FOR_EACH_ARGUMENT, _MOST_MIXTURES = 3, 7, 30
_MOST_ELEMENTS, _LONGEST = 1 << 13, 23
# In turn. A number is the size of every axis.
_SIZE_KINDS = ("any", "each long", "any", 1, "longest long", 6)
_POLICY = Policy(extreme=True, resized=True)
Random = np.random.Generator


class Edit(NamedTuple):
    words: str
    # It gives None if it cannot be made.
    apply: Callable[[Call], Call | None]


@variant("combined", _POLICY, is_outside=has_a_new_zero, excuses=[*RESIZING, excuses.UNREAD_ARGUMENT])
def combined(base: Comparison) -> Trials:
    """Seeded mixtures of other flags and numbers, sizes, magnitudes and layouts. Only arguments that have
    passed alone take part, and a failure names the changes that it needs."""
    task, inputs = base.task, base.once(Inputs)
    if not task.treatment.looks_inside:
        return
    random, passed = np.random.default_rng(task.settings.seed), defaultdict(list)
    for change in inputs.sound_changes:
        for path, value in change.items() if len(change) == 1 else ():
            passed[path].append(value)
    for turn in range(min(_LEAST_MIXTURES + _FOR_EACH_ARGUMENT * len(passed), _MOST_MIXTURES)):
        edits = [
            *_resizing(base, random, turn),
            *_of_values(inputs, random),
            *_of_arguments(inputs, passed, random),
        ]
        call, edits = _applied(base.call, edits)
        if edits:
            yield Trial(call, _in_words(edits), base=base, label="mixtures", rerun=partial(_verdict, edits))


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


def _resizing(base: Comparison, random: Random, turn: int) -> Iterator[Edit]:
    # Any waived size could come up again here.
    if any(name in ("shapes", "long") or "size" in name for name in base.task.settings.skip):
        return
    axes = base.once(Axes)
    for sizes in _sizes(axes, random, turn):
        if sizes and (call := axes.valid_at(sizes, _MOST_ELEMENTS)):
            positions = [at for group in sizes for at, _ in group.axes]
            yield Edit(resized(call, positions).detail, lambda _: call)
            return


def _sizes(axes: Axes, random: Random, turn: int) -> Iterator[Sizes | None]:
    """The later plans are for if the first is refused."""
    groups, (cycle, kind) = axes.generic(axes.finest), divmod(turn, len(_SIZE_KINDS))
    longest_first = sorted((axis for axis in axes.all if axis.group in groups), key=lambda a: -a.group.size)
    match _SIZE_KINDS[kind] if groups else None:
        case None:
            return
        case "each long":
            yield longest_first[cycle % len(groups)].affordable(LONG_ROW + 2)
        case "longest long":
            yield longest_first[0].affordable(2 * int(random.integers(33, 50)))
        case int(size):
            yield dict.fromkeys(axes.generic(axes.wholes), size)
    drawn = {group: int(random.integers(2, _LONGEST + 1)) for group in groups}
    yield drawn
    yield {group: 2 + size // 6 * 2 for group, size in drawn.items()}
    one = groups[random.integers(len(groups))]
    yield {one: drawn[one]}


def _of_values(inputs: Inputs, random: Random) -> Iterator[Edit]:
    if not inputs.varied:
        return
    task, contract = inputs.task, inputs.contract
    at, draw = int(random.choice(inputs.varied[:3])), random.random()
    name, factor = inputs.call.names[at], 30 if inputs.is_pointwise(inputs.varied[0]) else 3
    if draw < 0.4 and "scaled" not in task.settings.skip:
        yield Edit(
            f"{name} scaled by {factor}", lambda c: contract.edited(c, [at], partial(enlarged, factor))
        )
    elif draw > 0.8 and "small" not in task.settings.skip:
        yield Edit(f"{name} scaled to about 0.001", lambda call: contract.edited(call, [at], made_small))
    layout = "channels-last" if inputs.call.arrays[at].ndim > 3 else "transposed"
    if random.random() < 0.4 and task.backend.strides and task.settings.skip.isdisjoint(["layout", *LAYOUTS]):
        yield Edit(f"{name} {layout}", partial(_laid_out, at, layout))


def _laid_out(at: int, layout: str, call: Call) -> Call | None:
    strided = relayout(np.asarray(call.arrays[at]), layout)
    return None if strided is None else call.with_array(at, strided)


def _of_arguments(inputs: Inputs, passed: dict[str, list[Any]], random: Random) -> Iterator[Edit]:
    own, floats = plain_arguments(inputs.call), plain_arguments(inputs.call, [float])
    chosen = [path for path in passed if random.random() < 0.6] or random.permutation([*passed])[:1].tolist()
    change = {path: _drawn(inputs, own.get(path), passed[path], random) for path in chosen}
    for first, second in pairwise(floats):
        # They may be a lower and an upper limit.
        low, high = (change.get(path, floats[path]) for path in (first, second))
        if floats[first] < floats[second] and None not in (low, high) and low >= high:
            change = {path: value for path, value in change.items() if path not in (first, second)}
    for path, value in change.items():
        yield Edit(in_words({path: value}), partial(with_arguments, values={path: value}))


def _drawn(inputs: Inputs, own: Any, passed: list[Any], random: Random) -> Any:
    """One of the values that have passed, a count between those, or a float of the example's kind."""
    known = passed[random.integers(len(passed))]
    if random.random() < 0.3 or not inputs.task.oracle.independent or type(known) is not type(own):
        return known
    if type(own) is float and own:
        return math.copysign(float(f"{_of_the_same_kind(abs(own), random.uniform(-1, 1)):.3g}"), own)
    if type(own) is not int or own < 2:
        return known
    counts = [own, *(count for count in passed if type(count) is int and count > 0)]
    # The least is often a case of its own, as a first step is.
    share = max(random.uniform(-0.4, 1), 0)
    return round(min(counts) * (max(counts) / min(counts)) ** share)


def _of_the_same_kind(value: float, shift: float) -> float:
    """A share stays below 1, and a factor above it. `shift` is between -1 and 1."""
    if value < 1e-3:
        return min(value * 1000 ** (1 + shift), 0.25)
    if value < 0.5:
        return min(value * 12**shift, 0.9)
    if value < 1:
        return min(max(1 - (1 - value) * 10**shift, 0.1), 0.999)
    return 1 + (value - 1) * 4**shift if value > 1 else 3 ** (shift - 1)
