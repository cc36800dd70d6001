"""The same call with its indices spread over a longer axis, and what those indices count."""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import torch

from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.model.result import Reason
from harness.model.tree import slots_in
from harness.oracles.op_log import is_inexact
from harness.variants.arguments import plain_arguments, unpinned, with_arguments
from harness.variants.contract import example_contract
from harness.variants.indexing import edges
from harness.variants.resizing import AXIS_ARGUMENTS, partition_in
from harness.variants.roles import roles_of
from harness.variants.sparsity import held_by, sparse_in
from harness.variants.validity import answer, asks_the_cpu, on_the_cpu, probing, refuses_harmlessly

# Rows a quarter of this size apart get one 32-bit key. At a quarter of this size, every key fits.
LARGE, FITTING = 1 << 17, 1 << 15
_MOST_GUESSES = 6
# Ops that validate their indices, or take them as numbers, besides those that a Role knows.
_SAFE = re.compile("sparse|unique")


@dataclass(frozen=True)
class Spread:
    """How the indices of a call move apart, with the axes and arguments that they count."""

    task: Task
    call: Call
    # The positions of the indices, the sizes that they count, and what all of those stay within.
    indices: tuple[int, ...]
    sizes: frozenset[int]
    count: int
    # The size to spread them over.
    large: int = LARGE

    @cached_property
    def run(self) -> int:
        """How many indices go into a quarter. If it can be, two entries of a column are that far apart."""
        given = [*edges(self.task, self.call), *(held_by(self.call, x).indices for x in sparse_in(self.call))]
        rows, columns = next(
            (pairs[-2:, :256] for pairs in given if pairs is not None), np.zeros((2, 0), int)
        )
        gaps, least = (rows[:, None] - rows)[columns[:, None] == columns], -(-self.count // 4)
        return int(min(gaps[(least <= gaps) & (gaps <= max(self.count // 3, 128))], default=least))

    def places(self, size: int) -> Array:
        """In up to four runs, each at the end of a quarter."""
        quarter, step = np.divmod(np.arange(self.count)[::-1], self.run)
        return np.asarray(size - 1 - quarter * (size // 4) - step)

    def to(self, size: int) -> Call:
        call, places, arrays = self.call, self.places(size), list(self.call.arrays)
        parts = [slots_in(packed) for packed in sparse_in(call)]
        entries, extents = [part[0] for part in parts], {part[1]: part[2] for part in parts}
        lengths = {max(call.arrays[at].shape) for at in self.indices}
        for at, array in enumerate(arrays):
            axes = [axis for axis, old in enumerate(array.shape) if old in self.sizes]
            if at in extents:
                # An entry that a smaller copy has left out stays out.
                inside = array < np.array(call.arrays[extents[at]].shape[:-1])[:, None]
                arrays[at] = np.where(inside, places[array * inside], size).astype(array.dtype)
            elif at in self.indices:
                arrays[at] = np.where(array < 0, array, places[array.clip(0)]).astype(array.dtype)
            elif at in extents.values():
                arrays[at] = np.zeros([size if old in self.sizes else old for old in array.shape], bool)
            elif _offsets_count(self.task, call, at):
                starts = places[: array.size - 1].searchsorted(np.arange(size + 1))
                arrays[at] = array[starts]
            elif (
                axes
                and at not in (*call.pinned, *entries)
                and not (array.ndim == 1 and array.size in lengths)
            ):
                # New rows repeat old ones, and so are valid.
                rows = places[: array.shape[axes[0]]].searchsorted(np.arange(size), "right") - 1
                arrays[at] = array.take(rows, axes[0])
        counts = {path: size for path, value in _counts(call).items() if value in self.sizes}
        return with_arguments(call.with_arrays(arrays), counts)

    def within(self, large: Array, small: Array, size: int) -> tuple[Array, ...]:
        """Where the elements of `small` lie in its counterpart, which may have been read at `places`."""
        places, sizes = self.places(size), zip(large.shape, small.shape)
        return np.ix_(*(places[:old] if old != new == size else np.arange(old) for new, old in sizes))

    def is_spread(self, large: Array, small: Array, size: int) -> bool:
        sizes = zip(large.shape, small.shape)
        return large.ndim == small.ndim and all(
            a == b or (a in (size, self.count) and b <= self.count) for a, b in sizes
        )

    @property
    def trial_size(self) -> int:
        """No multiple of 4: new rows then repeat old ones unequally, which shows whether they count."""
        return 4 * self.run + 34


def _counts(call: Call) -> dict[str, int]:
    return {path: n for path, n in plain_arguments(call, [int]).items() if path not in AXIS_ARGUMENTS}


def _offsets_count(task: Task, call: Call, at: int) -> int:
    """Of the rows, if this input holds their offsets."""
    partition = partition_in(example_contract(task).traits[at])
    return call.arrays[at].size - 1 if partition and partition.form == "offsets" else 0


def _plain_indices(task: Task, call: Call) -> list[int]:
    wide = (at for at, x in unpinned(call).items() if x.dtype.kind == "i" and x.itemsize >= 4 and x.size > 1)
    return [at for at in wide if call.arrays[at].max() > 1 and not _offsets_count(task, call, at)]


def _arithmetic(task: Task) -> tuple[set[int], set[int]]:
    """The numbers by which the reference multiplies integers, and those by which it takes remainders."""
    log = task.oracle.log_of(task.call)
    whole = [entry for entry in log.entries if entry.results and not is_inexact(entry.results[0])]
    # A tensor as the second operand counts as a number that bounds nothing.
    named = [(entry.name, n if type(n) is int else LARGE) for entry in whole for n in entry.args[1:2]]
    factors = {n for name, n in named if name == "mul"}
    factors |= {1 << n for name, n in named if "shift" in name and "right" not in name and 0 <= n < 63}
    return factors, {n for name, n in named if name in ("remainder", "fmod")} - factors


def _spreads(task: Task, call: Call) -> Iterator[Spread]:
    """Guesses at what the indices count, the likeliest first. There are none unless they come in pairs."""
    plain, matrices = _plain_indices(task, call), [held_by(call, packed) for packed in sparse_in(call)]
    if any(len(sparse.indices) < 2 or sparse.grid() != [*sparse.extent.shape[:-1]] for sparse in matrices):
        return
    if matrices:
        sides = frozenset(size for sparse in matrices for size in sparse.grid())
        indices = tuple(slots_in(packed)[1] for packed in sparse_in(call))
        yield Spread(task, call, indices, sides, max(sides))
    if matrices or not plain:
        return
    shapes, (factors, moduli) = [call.arrays[at].shape for at in plain], task.once(_arithmetic)
    rows = frozenset(filter(None, (_offsets_count(task, call, at) for at in range(len(call.arrays)))))
    paired = len(set(shapes)) < len(shapes) or any(len(shape) == 2 and 2 in shape for shape in shapes)
    if not (paired or rows or factors):
        return
    others = (x for at, x in unpinned(call).items() if at not in plain and x.shape not in shapes)
    axes = {size for x in others for size in x.shape}
    known = {*_counts(call).values(), *axes} - moduli
    highest = max(int(call.arrays[at].max()) for at in plain)
    fitting = sorted(size for size in known if size > highest)
    # The rows and the columns may count different things, and the fewer of them need not fit all indices.
    pairs = (pair for pair in combinations(sorted(known, reverse=True), 2) if pair[0] in fitting[:1])
    for sizes in [*({size} for size in fitting[:2]), *map(set, pairs)][:_MOST_GUESSES]:
        # An argument far above the indices, such as the size of a vocabulary, would leave them all low.
        near = (size for size in sizes if size in axes or size <= 4 * highest)
        yield Spread(task, call, tuple(plain), rows | sizes, max(*rows, *near, highest + 1, 0))
    if factors and not fitting:
        # Where nothing counts the indices, a factor may be what they must stay below.
        large = min([LARGE, *(factor for factor in factors if factor > highest)])
        yield Spread(task, call, tuple(plain), rows, max(*rows, highest + 1, 0), large)


def is_large(call: Call) -> bool:
    """Whether its indices are spread already."""
    sides = [side for packed in sparse_in(call) for side in held_by(call, packed).grid()]
    wide = (x for x in unpinned(call).values() if x.dtype.kind == "i" and x.itemsize >= 4)
    return max(sides or [int(x.max(initial=0)) for x in wide], default=0) >= FITTING


def spread_of(task: Task, call: Call) -> Spread | str | None:
    """The first guess that the reference takes, or why there is none. None if there are no pairs."""
    if not (guesses := [guess for guess in _spreads(task, call) if guess.large > FITTING]):
        return None
    if not (guesses := [guess for guess in guesses if guess.trial_size <= FITTING]):
        return "the example's own indices are too large to spread"
    for role in (roles_of(task)[at] for at in guesses[0].indices if at not in call.pinned):
        seen = role.harmless or role.unknown_ops
        if role.is_unchecked and not (seen and all(map(_SAFE.search, role.unknown_ops))):
            return Reason.MAY_CRASH.value
    if not refuses_harmlessly(task):
        return Reason.NEEDS_CPU.value
    for guess in guesses:
        trial, portable = guess.to(guess.trial_size), asks_the_cpu(task)
        with torch.sparse.check_sparse_tensor_invariants(), on_the_cpu(trial) if portable else nullcontext():
            trial = replace(trial, device="cpu") if portable else trial
            if probing(task, trial, answer, task.oracle, trial) is not None:
                return guess
    return "the reference takes no larger indices"
