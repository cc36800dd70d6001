"""Other values for flags, numbers and constant tensors."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from harness.checks.values.inputs import Inputs, value_variant
from harness.checks.values.magnitudes import made_small
from harness.checks.values.options import SWITCHED_ON, sound_flags, switched_on
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.result import Reason
from harness.variants import excuses, ops_seen
from harness.variants.arguments import (
    in_words,
    key_of,
    other_defaults,
    parameter_of,
    plain_arguments,
    unpinned,
    with_arguments,
)
from harness.variants.generic import as_initialised
from harness.variants.resizing import AXIS_ARGUMENTS
from harness.variants.roles import roles_of
from harness.variants.validity import (
    alike,
    ignores,
    outputs_on,
    refuses_harmlessly,
    runs_no_raw_kernel,
    skip_reason,
)
from harness.variants.variant import LeftOut, Trial, Trials

_CHOICES = [
    words.split()
    for words in (
        "mean sum none",
        "none tanh",
        "sum mean max min amax amin prod",
        "zeros border reflection",
        "constant zeros reflect replicate circular",
        "nearest linear bilinear bicubic",
        "same valid",
        "floor trunc",
        "left right",
        "backward ortho forward",
        "L U",
        "relu gelu silu",
    )
]
# What to try for an argument that is None, by the end of its name. 0 is what `if limit:` overlooks.
_OPTIONAL: dict[str, tuple[Any, ...]] = {
    "scale|alpha|eps|momentum|threshold|smoothing": (0.37,),
    "temperature": (0.75,),
    "cap|clip|limit|max_norm": (1.5,),
    "window|window_size": (5, 4096),
    "padding_idx|ignore_index|dim|axis": (1, 0),
    "min|max|lower|upper": (0.0, 0.5),
    "stride|hop|hop_length|chunk_size|block_size|groups|top_k|^k|^n": (1, 3),
    "rounding_mode": ("floor", "trunc"),
}
_MOST_PAIRS, _MOST_DEFAULTS, _FEW_NUMBERS = 6, 6, 2
_EARLY_STEPS = 12
# Lengths that are no size of a tensor, even if they equal one, and that a kernel may take to fill its tiles.
_EXTENTS = re.compile("window|radius|chunk|stride")
_STEPS = re.compile("^(step|iteration|t|count|global_step)$")
_RATES = re.compile("^(lr|learning_rate)$")
_SIDES = re.compile("(kernel|kernel_size|stride|padding|dilation)$")


@value_variant("flags")
def flags(inputs: Inputs) -> Trials:
    """Each boolean argument is flipped, alone and in pairs. Well-known strings, such as `reduction`, vary."""
    call = inputs.call
    yield from _with_arguments(inputs, "flags", _turned_flags(call))
    for at, array in unpinned(call).items():
        if array.dtype.kind == "b" and array.ndim == 0:
            yield Trial(call.with_array(at, np.array(not array)), f"with {call.names[at]} set to {not array}")


@value_variant("arguments", excuses=[excuses.UNREAD_ARGUMENT])
def numbers(inputs: Inputs) -> Trials:
    """Each number changes, also to 0 and 1; an axis moves to its neighbours, and counts from the other
    end; a window exceeds the sequence; a scale, limit, stride or axis that is None gets a value. Then
    all that were 0 are on at once, with a large learning rate and epsilon, and each flag."""
    changes = [*_other_numbers(inputs.task, inputs.call), *_unset_and_zero(inputs), *_other_spellings(inputs)]
    if changes and not refuses_harmlessly(inputs.task):
        return [LeftOut("arguments", Reason.NEEDS_CPU)]
    return _with_arguments(inputs, "arguments", itertools.chain(changes, _together(inputs)))


@value_variant("defaults", excuses=[excuses.UNREAD_ARGUMENT])
def defaults(inputs: Inputs) -> Trials:
    """Each argument that the example sets has the reference's default, such as no bias or no decay; then
    also with each flag; then all at once."""
    task, call = inputs.task, inputs.call
    if not (inputs.may_be_loosened and task.once(runs_no_raw_kernel)):
        return
    found = other_defaults(task, call)
    alone = [{path: value} for path, value in found.items() if type(value) is not bool][:_MOST_DEFAULTS]
    flags, tried = sound_flags(inputs), list(inputs.sound_changes)
    # A default that switches a term off leaves a shorter path.
    paired = [change | flag for change in alone for flag in flags if not any(change.values())]
    changes = [*alone, *paired[:_MOST_PAIRS], *[found] * (len(found) > 1)]
    yield from _with_arguments(inputs, "defaults", (change for change in changes if change not in tried))


def _together(inputs: Inputs) -> Iterator[dict[str, Any]]:
    """A term that is off in the example may be wrong only beside another one."""
    on, floats = switched_on(inputs), plain_arguments(inputs.call, [float])
    # Beside the parameter itself, a small step hides its own error.
    rates = [
        path for path in floats if _RATES.search(parameter_of(inputs.task, path)) and 0 < floats[path] < 0.1
    ]
    # A step's epsilon, too, is lost beside any second moment but the first few.
    epsilons = [path for path in floats if rates and parameter_of(inputs.task, path) == "eps"]
    if together := on | dict.fromkeys(rates + epsilons, 0.25):
        yield from [together] * (len(on) > 1 or bool(rates))
        yield from (together | flag for flag in sound_flags(inputs))


def _with_arguments(inputs: Inputs, name: str, changes: Iterable[dict[str, Any]]) -> Trials:
    for change in changes:
        call = with_arguments(inputs.call, change)
        detail = in_words(change)
        # A word of our list that the reference does not know is no variant of this function.
        if {*map(type, change.values())} == {str} and not _knows_the_word(inputs, change):
            continue
        if why := _unusable(inputs, call, change):
            yield LeftOut(f"{name} ({detail})", why)
            continue
        if any(type(value) is float and 0 < abs(value) < 1e-3 for value in change.values()):
            # An epsilon matters only beside small values.
            small = inputs.contract.edited(as_initialised(inputs.task, call), inputs.varied, made_small)
            yield Trial(small, f"{detail}, on small inputs")
        yield (trial := Trial(call, detail))
        if trial.outcome and trial.outcome.status in ("passed", "unsupported"):
            inputs.sound_changes.append(change)


def _knows_the_word(inputs: Inputs, change: dict[str, Any]) -> bool:
    """A reference that ends in `else` takes any word. Only a mean or a sum then stands for that branch."""
    task, call = inputs.task, inputs.call
    if (found := outputs_on(task, with_arguments(call, change))) is None:
        return False
    return not alike(found, outputs_on(task, with_arguments(call, dict.fromkeys(change, "?"))), 0.0) or (
        set(change.values()) <= {"mean", "sum"}
    )


def _unusable(inputs: Inputs, call: Call, change: dict[str, Any]) -> str | None:
    task, oracle = inputs.task, inputs.task.oracle
    first, second = (outputs_on(task, call) for _ in range(2))
    if first is None or second is None:
        return skip_reason(task, call) or Reason.REFUSED
    # An argument such as `training` may make the function random.
    if not (oracle.has_many_answers or alike(first, second, max(1e-9, 8 * oracle.own_roundoff))):
        return "the reference is then random"
    # A count that the reference ignores may tell a raw kernel how far to read.
    is_count = any(type(n) is int and n > 2 for n in change.values())
    unchanged = alike(first, inputs.base.evaluation.outputs, 1e-12)
    if is_count and (not oracle.independent or (unchanged and ignores(task, inputs.call, change))):
        return "the reference does not say what it means"
    return None


def other_arguments(task: Task, call: Call) -> Iterator[dict[str, Any]]:
    return itertools.chain(_other_numbers(task, call), _turned_flags(call))


def _turned_flags(call: Call) -> Iterator[dict[str, Any]]:
    """Each flag and each well-known choice, then pairs of flags."""
    flags = [(path, not value) for path, value in plain_arguments(call, [bool]).items()]
    yield from ({path: value} for path, value in flags)
    for path, word in plain_arguments(call, [str]).items():
        choices = dict.fromkeys(other for words in _CHOICES if word in words for other in words)
        yield from ({path: other} for other in choices if other != word)
    yield from map(dict, itertools.islice(itertools.combinations(flags, 2), _MOST_PAIRS))


def _other_numbers(task: Task, call: Call) -> Iterator[dict[str, Any]]:
    """Each number at a value that is as likely to be valid, and is no neutral element."""
    floats, rank = plain_arguments(call, [float]).values(), _rank(call)
    for path, value in plain_arguments(call, [int, float]).items():
        if type(value) is int:
            name = parameter_of(task, path)
            # By position, a `count` is more often one of segments than of steps.
            if _STEPS.search(path if name == "count" else key_of(name)):
                # A warm-up ends at some early step.
                steps = (value + 1, value + 9, value + 999, *range(2, _EARLY_STEPS))
                yield from ({path: step} for step in dict.fromkeys(steps) if step != value)
            elif value in (-1, 0, 1) or path in AXIS_ARGUMENTS or (name in AXIS_ARGUMENTS and value < rank):
                # The next one may lie past the last axis, as `stack` allows.
                others = [-2 if value == -1 else value + 1]
                others += _nearest_axes(value, rank) if name in AXIS_ARGUMENTS else []
                yield from ({path: other} for other in dict.fromkeys(others))
            elif 4 < value <= 128 and _EXTENTS.search(name):
                yield from ({path: value + 1}, {path: 2 * value}, {path: value + value // 2 + 1})
                yield from [{path: 4096}] * ("window" in name)
            # Sizes belong to the tensors. A smaller count could leave an index with nothing to point at.
            elif 1 < value <= 128 and (value <= 4 or not any(value in x.shape for x in call.arrays)):
                yield from ({path: value + 1}, {path: 2 * value})
                yield from [{path: 4096}] * ("window" in name and task.treatment.looks_inside)
            elif 256 < value <= 10**6 and not any(value in x.shape for x in call.arrays):
                yield from [{path: 2 * value}] * task.treatment.looks_inside
        elif abs(value) <= 1e6:
            other = _other_float(value)
            # A lower and an upper limit stay in their order.
            between = [limit for limit in floats if 0 < (limit - value) / (other - value) <= 1]
            nearest = min(between, key=lambda limit: abs(limit - value), default=None)
            crosses = nearest is not None and value and abs(nearest) > abs(value) / 2
            yield {path: float(f"{(value + nearest) / 2:.3g}") if nearest is not None and crosses else other}
            yield from ({path: end} for end in _ends(task, path, value, floats) if end != value)


def _ends(task: Task, path: str, value: float, floats: Collection[float]) -> list[float]:
    """An exponent or a weight of 0 or 1 is often a branch of its own. Elsewhere 0 may mean "off"."""
    if abs(value) < 1e-3 or re.search("scale|cap|eps", parameter_of(task, path)):
        return []
    if path in task.once(ops_seen.norm_orders):
        return [1.0]
    if len(floats) > _FEW_NUMBERS:
        return [0.0] if 0 < value < 1 else []
    # Two limits must not meet.
    return [end for end in (0.0, 1.0) if end not in floats]


def _unset_and_zero(inputs: Inputs) -> Iterator[dict[str, Any]]:
    """An optional number gets a value. An index to ignore gets 0, which `if index:` overlooks."""
    for path in plain_arguments(inputs.call, [type(None)]) if inputs.task.oracle.independent else ():
        name = parameter_of(inputs.task, path)
        values = next((values for ends, values in _OPTIONAL.items() if re.search(f"({ends})$", name)), ())
        yield from ({path: value} for value in values)
    ignored = {label for role in roles_of(inputs.task).values() for label in role.ignored}
    yield from (
        {path: 0}
        for path, index in plain_arguments(inputs.call, [int]).items()
        if index > 0 and index in ignored
    )


def _other_spellings(inputs: Inputs) -> Iterator[dict[str, Any]]:
    """An axis counted from the other end, and a window with another size for each side of an image."""
    task, call, rank = inputs.task, inputs.call, _rank(inputs.call)
    for path, value in plain_arguments(call, [int]).items() if task.oracle.independent else ():
        if rank == 4 and _SIDES.search(parameter_of(task, path)):
            yield {path: (value, value + 1)}
        elif -rank <= value < rank and refuses_harmlessly(task):
            twin = {path: value + rank if value < 0 else value - rank}
            same = alike(outputs_on(task, with_arguments(call, twin)), inputs.base.evaluation.outputs, 0.0)
            if same and (path in AXIS_ARGUMENTS or (path.startswith("argument") and value in (-1, 1))):
                yield from [twin] * (not ignores(task, call, twin))


def _nearest_axes(axis: int, rank: int) -> list[int]:
    """Up to three others, counted from the same end."""
    axes = range(-rank, 0) if axis < 0 else range(rank)
    return sorted(axes, key=lambda other: abs(other - axis))[1:4] if axis in axes else []


def _rank(call: Call) -> int:
    return max((x.ndim for x in unpinned(call).values()), default=0)


def _other_float(value: float) -> float:
    if value == 0:
        return SWITCHED_ON
    if abs(value) in (2, 3):
        # Exponents and orders stay whole.
        return math.copysign(5 - abs(value), value)
    if abs(value) >= 4 and value.is_integer():
        return value // 2
    return float(f"{value * (0.75 if abs(value) >= 1e-3 else 0.25):.3g}")
