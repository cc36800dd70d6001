"""`values`: other arguments, labels, indices and masks; inputs scaled, shifted, tied, zeroed and masked."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from harness.checks import shapes
from harness.judge.comparison import Comparison
from harness.judge.task import Task
from harness.model import allowances
from harness.model.allowances import Allowance
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.finding import Finding, Policy, Sample
from harness.model.result import Outcome
from harness.variants import (
    arguments,
    controls,
    cotangents,
    doubts,
    halves,
    indexing,
    judging,
    logits,
    masked_rows,
    rescaling,
)
from harness.variants.contract import contract_of
from harness.variants.dimensions import largest_tensor
from harness.variants.grouping import groups_of, names_of
from harness.variants.indexing import Made
from harness.variants.matrices import is_square
from harness.variants.resizing import with_sizes
from harness.variants.traits import Normalised, Range, has, is_constant
from harness.variants.validity import asks_the_cpu, is_valid, obstacle, outputs_on

_ORDINARY, _EXTREME, _RARE = Policy(), Policy(extreme=True), Policy(extreme=True, rare=True)
# The most ordinary come first.
VARIANTS = {
    **dict.fromkeys(("flags", "arguments", "constants", "ignored-labels", "repeated-indices"), _ORDINARY),
    "boundaries": _ORDINARY,
    "scaled": _EXTREME,
    "cotangents": Policy(extreme=True, backward_may_refuse=False),
    **dict.fromkeys(("unnormalised", "ties", "halves", "zeros"), _ORDINARY),
    **dict.fromkeys(("outside", "masks", "empty-sequence"), _EXTREME),
    **dict.fromkeys(("saturated", "small", "zero-row", "masked", "large", "range"), _RARE),
    "shifted": replace(_RARE, tests_rounding=True),
}
# Sampling the subgradients of many ties is slow, and may not decide.
_TIED_SIZE = 512
# A blocked kernel meets a block that is all masked only in a row as long as this.
_LONG_ROW = 192
# A sum in bfloat16 stops growing before it has this many terms.
_LONG_SEGMENT = 600
# Why a failure of these variants may be no fault.
_DOUBTS: dict[str, tuple[Allowance, Callable[[Task, Finding], str | None]]] = {
    "zeros": (allowances.NO_ANSWER, doubts.at_the_end_of_a_range),
    "zero-row": (allowances.NO_ANSWER, doubts.at_the_end_of_a_range),
    "masked": (allowances.NO_ANSWER, doubts.infinite_anyway),
    "saturated": (allowances.NO_ANSWER, doubts.outside_the_range),
    "outside": (allowances.NO_ANSWER, doubts.outside_the_range),
    "unnormalised": (allowances.UNIT_LENGTH, doubts.takes_unit_length),
    "masks": (allowances.EMPTY_ROW, doubts.by_convention),
    "empty-sequence": (allowances.EMPTY_ROW, doubts.by_convention),
    "ignored-labels": (allowances.UNKNOWN_LABEL, doubts.unknown_label),
    "arguments": (allowances.UNREAD_INPUT, doubts.unheeded_argument),
    "repeated-indices": (allowances.REPEATS, doubts.overwritten_repeats),
}
# What these variants demand even where the bound would let anything through.
_BEYOND_THE_BOUND = {"halves": halves.rounds_another_way, "masks": masked_rows.loses_a_total}
Change = Callable[[Array], Array]


def run(example: Comparison) -> Outcome:
    task, tally = example.task, judging.Tally(example.task)
    maker = cache(lambda: Maker(example.once(judging.reduced), tally))
    for variant in filter(tally.wants, VARIANTS):
        if variant == "cotangents":
            cotangents.ask(example.once(judging.reduced), tally, VARIANTS[variant])
            continue
        for call, words in getattr(maker(), variant.replace("-", "_"))():
            if call is not None:
                tally.ask(Sample("values", call, None, variant, f"with {words}"), partial(recheck, task))
            if not tally.wants(variant):
                break
    return tally.outcome()


def recheck(task: Task, sample: Sample) -> Outcome:
    outcome = judging.ask(task, replace(sample, policy=VARIANTS[sample.variant]))
    if outcome.finding and sample.variant in _DOUBTS:
        allowance, doubt = _DOUBTS[sample.variant]
        if why := doubt(task, outcome.finding):
            return judging.excused(outcome, allowance, why)
    if sample.variant in _BEYOND_THE_BOUND and outcome.status == "passed":
        return _BEYOND_THE_BOUND[sample.variant](task, sample) or outcome
    return outcome


class Maker:
    """A method for each variant, named after it."""

    def __init__(self, base: Comparison, tally: judging.Tally) -> None:
        self._base, self._task, self._call, self._tally = base, base.task, base.call, tally
        self._contract, call = contract_of(base.task.call), base.call
        self._floating = [
            at
            for at, each in enumerate(call.arrays)
            if dtype_of(each).inexact and each.size and at not in call.pinned
        ]
        # The inputs without a gradient are often targets and masks, with narrow domains.
        self._varied = [at for at in self._floating if at in call.wrt] or self._floating
        self._is_logits = cache(partial(logits.ignores_a_shift, base))
        self._few = cache(lambda: judging.smaller(base, _TIED_SIZE).call)

    def _made(self, positions: Sequence[int], change: Change, words: str, call: Call | None = None) -> Made:
        everything = len(positions) > 1 and positions is self._varied
        contract, name = self._contract, "the inputs" if everything else names_of(self._call, positions)
        for at in positions:
            # Logits that happen to be drawn from a range are not bound to it.
            if has(contract.traits[at], Range) and len(contract.traits[at]) == 1 and self._is_logits(at):
                contract = contract.without(at, Range)
        return contract.edited(call or self._call, positions, change), words.format(name)

    def _each(self, suits: Callable[[int], object] = lambda _: True) -> list[list[int]]:
        return groups_of(list(filter(suits, self._varied)))

    def flags(self) -> Iterator[Made]:
        call = self._call
        yield from self._with_arguments("flags", arguments.turned_flags(call))
        for at, array in enumerate(call.arrays):
            if array.dtype.kind == "b" and array.ndim == 0 and at not in call.pinned:
                yield call.with_array(at, np.array(not array)), f"{call.names[at]} set to {not array}"

    def arguments(self) -> Iterator[Made]:
        return self._with_arguments("arguments", arguments.other_numbers(self._call))

    def _with_arguments(self, variant: str, changes: Iterable[dict[str, float]]) -> Iterator[Made]:
        task = self._task
        for change in changes:
            call = arguments.with_arguments(self._call, change)
            words = " and ".join(f"{path} set to {value}" for path, value in change.items())
            if variant == "arguments" and not asks_the_cpu(task):
                self._tally.leave_out(variant, "only a reference that runs on the CPU can say what is valid")
                return
            # An argument such as `training` may make the function random.
            first, second = (outputs_on(task, call) for _ in range(2))
            if first is None or second is None:
                self._tally.leave_out(
                    f"{variant} (with {words})", obstacle(task, call) or "the reference refuses it"
                )
            elif not (
                task.oracle.has_many_answers
                or controls.alike(first, second, max(1e-9, 8 * task.oracle.own_roundoff))
            ):
                self._tally.leave_out(f"{variant} (with {words})", "the reference is then random")
            elif any(type(each) is int and each > 2 for each in change.values()) and not self._heeds(first):
                self._tally.leave_out(f"{variant} (with {words})", "the reference does not say what it means")
            else:
                if any(type(each) is float and 0 < abs(each) < 1e-3 for each in change.values()):
                    # An epsilon matters only beside small values.
                    yield (
                        self._contract.edited(call, self._varied, rescaling.made_small),
                        f"{words}, on small inputs",
                    )
                yield call, words

    def _heeds(self, outputs: Sequence[Array]) -> bool:
        """A count that the reference ignores may tell a raw kernel how far to read."""
        return self._task.oracle.independent and not controls.alike(
            outputs, self._base.evaluation.outputs, 1e-12
        )

    def constants(self) -> Iterator[Made]:
        call = self._call
        constant = [
            at
            for at, each in enumerate(call.arrays)
            if dtype_of(each).inexact and is_constant(each) and np.isfinite(each.flat[0])
            if at not in self._task.unshared
        ]
        tensors = [
            at
            for at in constant
            if call.arrays[at].size > 1 and not indexing.mask_levels(self._contract, call, at)
        ]
        scalars = [at for at in constant if call.arrays[at].size == 1 and call.arrays[at].item() in (0, 1)]
        tensors += [at for at in scalars if at in call.wrt]
        if tensors:
            names = ", ".join(call.names[at] for at in tensors[:3])
            yield (
                self._contract.edited(call, tensors, rescaling.unsettled),
                f"other values for the constant {names}",
            )
        for at in scalars:
            if at not in call.wrt:
                yield self._made([at], lambda x: x + 1, "{} greater by 1")

    def _by_the_reference(self, variant: str, made: Iterable[Made]) -> Iterable[Made]:
        if any(each.dtype.kind == "i" for each in self._call.arrays) and not asks_the_cpu(self._task):
            self._tally.leave_out(variant, "only a reference that runs on the CPU can say what is valid")
            return ()
        return made

    def ignored_labels(self) -> Iterable[Made]:
        return self._by_the_reference("ignored-labels", indexing.ignored_labels(self._task, self._call))

    def repeated_indices(self) -> Iterator[Made]:
        yield from indexing.repeated_indices(self._task, self._call)
        for at in indexing.indices_in(self._contract, self._call):
            if self._call.arrays[at].ndim == 1 and (longer := self._with_long_rows(at, _LONG_SEGMENT)):
                words = f"one value in all {_LONG_SEGMENT} places of {longer.names[at]}"
                yield indexing.in_one_segment(self._task, longer, at), words

    def boundaries(self) -> Iterable[Made]:
        return self._by_the_reference("boundaries", indexing.boundaries(self._task, self._call))

    def outside(self) -> Iterator[Made]:
        """Points at which an image is sampled may lie beyond its edges."""
        call = self._call
        for at in self._floating if asks_the_cpu(self._task) and self._task.oracle.independent else ():
            images = [each for other, each in enumerate(call.arrays) if other != at and each.ndim > 2]
            plain = all(isinstance(each, Range) for each in self._contract.traits[at])
            if plain and any(rescaling.are_points_in(image, widen(call.arrays[at])) for image in images):
                loose = self._contract.without(at, Range)
                yield (
                    loose.edited(call, [at], rescaling.spread_out),
                    f"{call.names[at]} spread past its range",
                )

    def empty_sequence(self) -> Iterable[Made]:
        return self._by_the_reference("empty-sequence", indexing.empty_sequences(self._task, self._call))

    def masks(self) -> Iterator[Made]:
        for at in range(len(self._call.arrays)):
            if indexing.mask_levels(self._contract, self._call, at):
                yield from indexing.masks(self._task, self._call, at)
                if longer := self._with_long_rows(at):
                    for call, words in indexing.masks(self._task, longer, at, only_runs=True):
                        yield call, f"{words}, in rows of {_LONG_ROW}"

    def _with_long_rows(self, at: int, size: int = _LONG_ROW) -> Call | None:
        if "shapes" in self._task.settings.skip:
            return None
        groups = itertools.chain(*reversed(self._base.once(shapes.free_sizes)))
        group = next((each for each in groups if (at, self._call.arrays[at].ndim - 1) in each.axes), None)
        longer = group and group.size < size and with_sizes(self._call, {group: size}, self._contract)
        return (
            longer if longer and largest_tensor(longer) <= 1 << 17 and is_valid(self._task, longer) else None
        )

    def small(self) -> Iterator[Made]:
        if self._varied:
            yield self._made(self._varied, rescaling.made_small, "{} scaled to about 0.001")

    def scaled(self) -> Iterator[Made]:
        if self._varied:
            yield self._made(self._varied, partial(rescaling.enlarged, factor=5), "{} scaled by 5")
            yield self._made(self._varied[:1], partial(rescaling.enlarged, factor=30), "{} scaled by 30")

    def large(self) -> Iterator[Made]:
        for group in self._each():
            yield self._made(
                group, partial(rescaling.enlarged, factor=rescaling.LARGE), "{} scaled to a few hundred"
            )
        if len(self._varied) > 1 and self._call.arrays[self._varied[0]].dtype == np.float16:
            yield self._made(
                self._varied[:2], partial(rescaling.enlarged, factor=100), "two inputs scaled by 100"
            )

    def range(self) -> Iterator[Made]:
        """bfloat16 is chosen for its range, which a kernel loses if it passes through float16."""
        for group in self._each(lambda at: dtype_of(self._call.arrays[at]).name == "bfloat16"):
            for size in rescaling.BEYOND_FLOAT16:
                yield self._made(group, partial(rescaling.of_size, size), f"{{}} scaled to about {size:.0e}")

    def shifted(self) -> Iterator[Made]:
        def suits(at: int) -> bool:
            # A shift would make a log-decay a plain zero, and a structured tensor nearly singular.
            traits = self._contract.traits[at]
            return all(isinstance(each, Range) for each in traits) and rescaling.range_in(traits).high > 0

        for group, shift in itertools.product(self._each(suits), (rescaling.SHIFT, -rescaling.SHIFT)):
            yield self._made(group, partial(np.add, shift), f"{{}} shifted by {shift:g}")

    def ties(self) -> Iterator[Made]:
        if self._varied:
            call = self._few()
            yield self._made(self._varied, rescaling.tied, "{} rounded into ties", call)
            rows = [at for at in self._floating if call.arrays[at].ndim and call.arrays[at].size > 1]
            pairs = [
                (a, b)
                for a, b in itertools.combinations(rows, 2)
                if call.arrays[a].shape[1:] == call.arrays[b].shape[1:]
                and self._contract.traits[a] == self._contract.traits[b]
            ]
            for a, b in pairs if len(pairs) == 1 else ():
                change = partial(rescaling.with_rows_of, widen(call.arrays[a]))
                yield self._made(
                    [b], change, f"every other row of {{}} equal to that of {call.names[a]}", call
                )
            # Equal rows would make a square matrix singular.
            if call.arrays[first := self._varied[0]].ndim > 1 and not is_square(
                self._task.call.arrays[first]
            ):
                yield self._made([first], rescaling.with_equal_rows, "two equal rows in {}", call)
            if self._selects_from(first) and (longer := self._with_long_rows(first, _LONG_SEGMENT)):
                words = f"only two values in rows of {_LONG_SEGMENT} in {{}}"
                yield self._made([first], rescaling.of_two_values, words, longer)

    def _selects_from(self, at: int) -> bool:
        """Whether most of the input gets no gradient, as with a maximum or a median."""
        gradient = dict(zip(self._call.wrt, self._base.seen.gradients or ())).get(at)
        return gradient is not None and 3 * int(np.count_nonzero(gradient)) <= gradient.size

    def halves(self) -> Iterator[Made]:
        return halves.on_half_steps(self._task, self._call, self._floating)

    def zeros(self) -> Iterator[Made]:
        one, several = (partial(rescaling.with_zeros, several=each) for each in (False, True))
        for group in self._each():
            yield self._made(group, one, "one zero in {}", self._few())
            yield self._made(group, several, "several zeros in {}", self._few())
        if len(self._varied) > 1:
            yield self._made(self._varied, several, "zeros in the same places of {}", self._few())
        for at in self._floating:
            if at not in self._varied and has(self._contract.traits[at], Normalised):
                yield self._made([at], several, "several zeros in {}", self._few())

    def zero_row(self) -> Iterator[Made]:
        for group in self._each():
            yield self._made(group, rescaling.with_zero_row, "a row of zeros in {}", self._few())
            if len(self._varied) > 1 and all(self._call.arrays[at].ndim > 1 for at in group):
                # As a fresh weight or state is. Any norm of it has a kink, so no gradient is asked for.
                yield self._made(group, np.zeros_like, "only zeros in {}", self._few().with_wrt(()))

    def saturated(self) -> Iterator[Made]:
        traits, arrays = self._contract.traits, self._call.arrays
        for group in self._each(lambda at: traits[at] == (Range(0, 1),) and arrays[at].size >= 16):
            yield self._made(group, rescaling.with_a_one, "one element of {} equal to 1", self._few())

    def unnormalised(self) -> Iterator[Made]:
        """A reference that normalises an input itself does not rely on its length."""
        for at in self._varied if self._task.oracle.independent else ():
            if has(self._contract.traits[at], Normalised):
                call = self._contract.without(at, Normalised, Range).edited(self._call, [at], lambda x: 2 * x)
                outputs = outputs_on(self._task, call)
                if outputs is not None and controls.alike(outputs, self._base.evaluation.outputs, 1e-4):
                    yield call, f"{self._call.names[at]} doubled"

    def masked(self) -> Iterator[Made]:
        for at in self._varied:
            array = self._call.arrays[at]
            if array.ndim and array.shape[-1] > 1 and not dtype_of(array).complex and self._is_logits(at):
                call, words = self._made([at], rescaling.with_masked_run, "a leading run of -inf in {}")
                found = call and logits.reference_on(self._base, list(map(widen, call.arrays)))
                # Keys ignore a shift too, but an infinite one leaves some gradient without a value.
                if found and not any(np.isnan(each).any() for each in found[0] + found[1]):
                    yield call, words
                    if longer := self._with_long_rows(at):
                        words = f"{3 * _LONG_ROW // 4} leading -inf in rows of {_LONG_ROW} in {{}}"
                        yield self._made([at], rescaling.with_masked_run, words, longer)
