"""`values`: the example scaled, shifted, tied, zeroed and masked, and with each flag turned over."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from harness.checks import shapes
from harness.inputs import variants
from harness.inputs.dimensions import accepts
from harness.inputs.resizing import with_sizes
from harness.judge.bounds import magnitudes
from harness.judge.comparison import Comparison
from harness.judge.elements import identical
from harness.judge.noise import pattern
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome
from harness.model.tree import map_leaves

VARIANTS = {
    **dict.fromkeys(("small", "scaled", "large", "shifted", "zero-row", "masked"), Policy(extreme=True)),
    **dict.fromkeys(("ties", "zeros", "flags"), Policy()),
}
_SMALL, _LARGE, _SHIFT = 1e-3, 300.0, 200.0
_MOST_INPUTS = 6
# Sampling the subgradients of many ties is slow, and may not decide.
_TIED_SIZE = 512
# These flags change what counts as an answer, not the answer.
_UNTURNED_FLAGS = frozenset(["inplace", "in_place", "sorted", "stable", "sparse", "sparse_grad"])
Change = Callable[[Array], Array]


def run(example: Comparison) -> Outcome:
    task, tally = example.task, variants.Tally(example.task)
    base = example.once(variants.reduced)
    for sample in itertools.chain(_rescaled(base.call), _degenerate(base), _masked(base), _flags(base)):
        tally.ask(sample, partial(recheck, task))
        if tally.failed:
            break
    return tally.outcome()


def recheck(task: Task, sample: Sample) -> Outcome:
    return variants.ask(task, replace(sample, policy=VARIANTS[sample.variant]))


def _varied(call: Call) -> list[int]:
    """The inputs with a gradient. The others are often targets and masks, with narrow domains."""
    floating = [
        at
        for at, array in enumerate(call.arrays)
        if dtype_of(array).inexact and array.size and at not in call.pinned
    ]
    return [at for at in floating if at in call.wrt] or floating


def _changed(call: Call, positions: Sequence[int], change: Change) -> Call:
    arrays = list(call.arrays)
    for at in positions:
        arrays[at] = round_to(change(widen(arrays[at], copy=True)), dtype_of(arrays[at]))
    return call.with_arrays(arrays)


def _sample(call: Call, positions: Sequence[int], change: Change, variant: str, words: str) -> Sample:
    name = call.names[positions[0]] if len(positions) == 1 else "the inputs"
    return Sample("values", _changed(call, positions, change), None, variant, f"with {words.format(name)}")


def _size(array: Array) -> float:
    sizes = magnitudes(array)
    # Masks such as -1e9 do not count.
    ordinary = sizes[sizes < 1e4] if (sizes < 1e4).any() else sizes
    return float(np.sqrt(np.mean(ordinary**2))) or 1.0


def _rescaled(call: Call) -> Iterator[Sample]:
    varied = _varied(call)
    if not varied:
        return
    yield _sample(
        call, varied, lambda x: x * min(1.0, _SMALL / _size(x)), "small", "{} scaled to about 0.001"
    )
    yield _sample(call, varied, partial(_enlarged, factor=5), "scaled", "{} scaled by 5")
    yield _sample(call, varied[:1], partial(_enlarged, factor=30), "scaled", "{} scaled by 30")
    # One at a time: the product of two large inputs may overflow in a sound half-precision kernel.
    for at in varied[:_MOST_INPUTS]:
        yield _sample(call, [at], partial(_enlarged, factor=_LARGE), "large", "{} scaled to a few hundred")
        for shift in (_SHIFT, -_SHIFT):
            yield _sample(call, [at], partial(np.add, shift), "shifted", f"{{}} shifted by {shift:g}")


def _enlarged(x: Array, factor: float) -> Array:
    return x * max(1.0, min(factor, _LARGE / _size(x)))


def _degenerate(base: Comparison) -> Iterator[Sample]:
    call = variants.smaller(base, _TIED_SIZE).call
    varied = _varied(call)
    if varied:
        yield _sample(call, varied, _tied, "ties", "{} rounded into ties")
    for at in varied[:_MOST_INPUTS]:
        yield _sample(call, [at], partial(_with_zeros, several=False), "zeros", "one zero in {}")
        yield _sample(call, [at], partial(_with_zeros, several=True), "zeros", "several zeros in {}")
        yield _sample(call, [at], _with_zero_row, "zero-row", "a row of zeros in {}")


def _tied(x: Array) -> Array:
    """To a grid that holds 0 and, for an ordinary example, the usual thresholds 0.5 and 1."""
    step = 2.0 ** np.round(np.log2(_size(x)) - 1)
    tied = np.round(x / step) * step
    if x.ndim and x.dtype.kind == "f":
        # The largest element of a row is the one that a maximum looks at.
        rows = tied.reshape(-1, x.shape[-1])
        for row in (rows[0], rows[-1]):
            order = np.argsort(row)
            row[order[-2:]] = row[order[-1]]
            row[order[: 2 * (row.size > 3)]] = row[order[0]]
    return np.asarray(tied)


def _with_zeros(x: Array, several: bool) -> Array:
    flat = x.reshape(-1)
    flat[min(1, x.size - 1)] = 0
    if several:
        flat[(pattern(flat.shape, 0) > 0.7) | (np.arange(x.size) == 3)] = 0
    return x


def _with_zero_row(x: Array) -> Array:
    x[(0,) if x.ndim > 1 else ...] = 0
    return x


def _masked(base: Comparison) -> Iterator[Sample]:
    call = base.call
    for at in _varied(call)[:_MOST_INPUTS]:
        array = call.arrays[at]
        if array.ndim and array.shape[-1] > 1 and not dtype_of(array).complex and _takes_masks(base, at):
            yield _sample(call, [at], _with_masked_run, "masked", "a leading run of -inf in {}")
            # A blocked kernel meets a block that is all -inf only in a longer row.
            groups = itertools.chain(*reversed(base.once(shapes.free_sizes)))
            group = next((each for each in groups if (at, array.ndim - 1) in each.axes), None)
            if group and group.size < 192 and "shapes" not in base.task.settings.skip:
                longer = with_sizes(call, {group: 192})
                if longer and longer.arrays[at].size <= 1 << 16 and accepts(base.task.oracle, longer):
                    yield _sample(
                        longer, [at], _with_masked_run, "masked", "144 leading -inf in rows of 192 in {}"
                    )


def _with_masked_run(x: Array) -> Array:
    x.reshape(-1, x.shape[-1])[::2, : 3 * x.shape[-1] // 4] = -np.inf
    return x


def _takes_masks(base: Comparison, at: int) -> bool:
    """Whether -inf means "masked" here, as to a softmax: the gradient ignores a shift, not a scale."""
    expectation = base.expectation
    if any(array.dtype.kind == "b" for array in base.arrays):
        return True
    if expectation.cotangents is None:
        return False

    def same_gradients(change: Change) -> bool:
        arrays = [change(array) if index == at else array for index, array in enumerate(base.arrays)]
        found, first = expectation.run(arrays, expectation.cotangents), expectation.output_count
        room = max(1e-6, 100 * base.oracle.own_roundoff)
        pairs = zip((found or [])[first:], expectation.values[first:])
        return found is not None and all(np.abs(a - b).sum() <= room * np.abs(b).sum() for a, b in pairs)

    return same_gradients(lambda x: x + 0.5) and not same_gradients(lambda x: 1.5 * x)


def _flags(base: Comparison) -> Iterator[Sample]:
    call, paths = base.call, []
    arguments = {**{f"argument {at}": each for at, each in enumerate(call.args)}, **call.kwargs}
    for name, value in arguments.items():
        if name not in _UNTURNED_FLAGS:
            map_leaves(
                lambda leaf, path: paths.append((path, leaf)) if type(leaf) is bool else None, value, name
            )
    for path, value in paths:

        def turn(leaf: Any, at: str, wanted: str = path) -> Any:
            return not leaf if at == wanted else leaf

        turned = {name: map_leaves(turn, each, name) for name, each in arguments.items()}
        args = tuple(turned.pop(f"argument {at}") for at in range(len(call.args)))
        other = replace(call, args=args, kwargs=turned)
        if base.oracle.follows or _is_repeatable(base, other):
            yield Sample("values", other, None, "flags", f"with {path} set to {not value}")


def _is_repeatable(base: Comparison, call: Call) -> bool:
    """A flag such as `training` may make the function random."""
    try:
        return identical(*(base.task.oracle.evaluate(call, base.arrays).outputs for _ in range(2)))
    except Exception:
        return False
