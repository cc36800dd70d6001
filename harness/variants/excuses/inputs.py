"""Excuses for other labels, indices and arguments, and for inputs that belong together."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.judge.elements import identical
from harness.judge.observing import Observation, observe
from harness.judge.task import Task
from harness.model import allowances
from harness.model.call import Call
from harness.model.dtypes import widen
from harness.model.finding import Finding
from harness.variants import arguments, indexing, ops_seen
from harness.variants.contract import example_contract
from harness.variants.dimensions import Resizer
from harness.variants.excuses.rule import excuse, when
from harness.variants.roles import USUAL_IGNORED_LABEL, roles_of
from harness.variants.validity import alike, ignores, is_valid, outputs_on

_MOST_OTHERS = 8


@excuse(allowances.UNKNOWN_LABEL)
def UNKNOWN_LABEL(task: Task, finding: Finding) -> str | None:
    """If no op of the reference names the usual label, the function must show that it knows it."""
    sample, usual = finding.sample, USUAL_IGNORED_LABEL
    labels = [x.reshape(-1) for x in sample.call.arrays if x.dtype.kind == "i" and (x == usual).any()]
    named = any(usual in role.labels for role in roles_of(task).values())
    if named or not labels or usual in indexing.declared_labels(task.call) or finding.kind == "gradient":
        return None
    for gradient in observe(task, sample).gradients or ():
        if gradient is not None and gradient.ndim > 1:
            rows = widen(gradient).reshape(-1, gradient.shape[-1])
            if any(len(rows) == flat.size and not rows[flat == usual].any() for flat in labels):
                return None
    return f"the function does not seem to know {usual} as a label to ignore"


@excuse(allowances.UNREAD_INPUT)
def UNREAD_ARGUMENT(task: Task, finding: Finding) -> str | None:
    """An argument that the reference ignores, such as a tolerance, may make the function less exact."""
    call = finding.sample.call
    before, now = (arguments.plain_arguments(given, arguments.WITH_NONE) for given in (task.call, call))
    change = {path: value for path, value in now.items() if path in before and before[path] != value}
    if finding.kind != "output" or not change:
        return None
    # It may read the argument only at other sizes, or beside another one, as a dampening from step 2 on.
    counts = {path: n for path, n in before.items() if type(n) in (bool, int) and path not in change}
    others = [{path: not n if type(n) is bool else n + 1} for path, n in counts.items()]
    calls = (arguments.with_arguments(call, before | other) for other in [{}, *others[:_MOST_OTHERS]])
    ignored = all(ignores(task, given, change) for given in (*calls, task.call) if is_valid(task, given))
    return when(ignored, "the reference ignores that argument")


@excuse(allowances.UNREAD_INPUT)
def UNREAD_INPUT(task: Task, finding: Finding) -> str | None:
    # A replay has the variant for its example, and nothing is out of step with that.
    moved = not identical(finding.sample.call.arrays, task.call.arrays)
    name = moved and _is_like_the_example(task, finding) and task.once(_input_for_the_function_alone)
    return when(name, f"the reference ignores {name}, so it could not be kept in step with the other inputs")


def _is_like_the_example(task: Task, finding: Finding) -> bool:
    return task.treatment.infers_contract and len(finding.sample.call.arrays) == len(task.call.arrays)


def _input_for_the_function_alone(task: Task) -> str | None:
    """Such as a schedule, or a statistic made from the other inputs."""
    call = task.call.with_wrt(())
    free = [at for at, x in enumerate(call.arrays) if at not in (*call.pinned, *task.call.wrt) and x.any()]
    if not (free and task.oracle.independent):
        return None
    # A small copy mostly shows that the reference reads an input.
    if (small := Resizer(task, call).cut_down()) is not call:
        free = [at for at, read in _reads(task, small, free).items() if not read]
    for at in (at for at, read in _reads(task, call, free).items() if read is False):
        whole, blanked = Observation(task, call), Observation(task, _blank(call, at))
        if blanked.error or not alike(blanked.outputs, whole.outputs, 0.01):
            return call.names[at]
    return None


def _reads(task: Task, call: Call, positions: Sequence[int]) -> dict[int, bool | None]:
    """Whether zeros in each of these inputs change the reference's outputs. None if it refuses them."""
    expected = outputs_on(task, call) if positions else None
    if expected is None:
        return dict.fromkeys(positions)
    found = {at: outputs_on(replace(task, assume=None), _blank(call, at)) for at in positions}
    return {
        at: None if outputs is None else not alike(outputs, expected, 1e-12) for at, outputs in found.items()
    }


def _blank(call: Call, at: int) -> Call:
    return call.with_array(at, np.zeros(call.arrays[at].shape, call.arrays[at].dtype))


@excuse(allowances.REPEATS)
def GRAPH_EDGES(task: Task, finding: Finding) -> str | None:
    """A graph that has no repeated edge or no self-loop may be meant to have none."""
    # Two rows of tokens or labels are a batch of 2.
    batched = any(
        name == "embedding" or name.startswith("nll_loss") for name in task.once(ops_seen.of_the_example)
    )
    if batched or not _is_like_the_example(task, finding):
        return None
    # If the forward takes such a graph as the reference does, the backward must.
    if task.oracle.independent and finding.kind == "gradient" and not finding.has_no_value("gradient"):
        return None
    for before, after in zip(indexing.edges(task, task.call), indexing.edges(task, finding.sample.call)):
        if before is None or after is None or before.shape[1] < 4 or (after < 0).any():
            continue
        had, has = (np.unique(pairs, axis=1).shape[1] < pairs.shape[1] for pairs in (before, after))
        if has and not had:
            return "it repeats a pair of indices, as the example does not"
        if (after[0] == after[1]).any() and not (before[0] == before[1]).any():
            return "it pairs an index with itself, as the example does not"
    return None


@excuse(allowances.REPEATS)
def ORDER_OF_REPEATS(task: Task, finding: Finding) -> str | None:
    """As when the last write wins."""
    call, unassumed = finding.sample.call, replace(task, assume=None)

    def is_indifferent(given: Call, at: int) -> bool:
        size = given.arrays[at].shape[0]
        flipped = given.with_arrays([x[::-1].copy() if x.shape[:1] == (size,) else x for x in given.arrays])
        first, second = ([np.sort(y, None) for y in outputs_on(unassumed, c) or ()] for c in (given, flipped))
        return alike(first, second, 1e-9)

    for at in indexing.indices_in(example_contract(task), call):
        apart = np.arange(call.arrays[at].size).reshape(call.arrays[at].shape).astype(call.arrays[at].dtype)
        if is_indifferent(call.with_array(at, apart), at) and not is_indifferent(call, at):
            return "with repeats, the reference's answer depends on their order"
    return None
