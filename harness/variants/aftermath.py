"""The verdict on a module's call after a history, beside that of a module with no past and the same state."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from harness.backends.torch_arrays import snapshot
from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.elements import identical
from harness.judge.observing import Observation, observe
from harness.judge.task import Task
from harness.model import objects
from harness.model.call import Call
from harness.model.errors import Refusal, one_line
from harness.model.finding import Sample
from harness.model.result import Outcome, Reason
from harness.variants.edits import free_positions, other_values
from harness.variants.histories import History, Session, entering, living, overrides_train
from harness.variants.judging import is_sound, judge
from harness.variants.torch_contexts import modules_of, reference_of
from harness.variants.training import state_positions
from harness.variants.validity import alike, probe


@dataclass(frozen=True)
class Story:
    """A history, and what is expected of its judged call."""

    words: str
    history: History
    with_grad: bool = True
    # The mode of the judged call, unless it is the example's.
    training: bool | None = None
    # Whether other calls follow the judged one, so that the buffers are no longer its own.
    ends_later: bool = False
    # Whether it is meant to leave a trace, so that the reference must live through it too.
    on_both: bool = False
    # Whether the judged call may raise, as autograd does for any table that inference_mode has made.
    may_raise: bool = False


@dataclass(frozen=True)
class Memory:
    """Where earlier calls could leave a trace."""

    # Whether it has or makes tensors besides its parameters and the buffers that it updates.
    holds_tensors: bool = False
    # Whether either side changes a plain attribute in every call.
    counts_calls: bool = False
    # Whether the reference stores something too.
    is_mutual: bool = False
    may_matter: bool = False
    # Whether the function puts anything into a plain attribute.
    stores: bool = False


def _traces(base: Comparison, fn: Any) -> tuple[list[Any], bool]:
    """What a side stores in any mode, and whether a second call changes its attributes again."""
    stored: list[Any] = []
    marks: list[list[int]] = []
    is_candidate = fn is base.task.fn

    def history(session: Session) -> list[Any]:
        session.call(base.call, backward=is_candidate)
        stored.extend(session.stored)
        marks.append(session.marks)
        outputs = session.judged()
        marks.append(session.marks)
        if is_candidate:
            with torch.no_grad():
                session.call(base.call)
                session.train(False)
                session.call(base.call)
            stored.extend(session.stored)
        return outputs

    with living(history, fn):
        probe(replace(base.task, fn=fn), base.call)
    return stored, marks[:1] != marks[1:2]


def _may_remember(task: Task) -> bool:
    """Whether there is a reference, and of a kind that keeps state."""
    return task.oracle.independent and bool(modules_of(reference_of(task)) or task.fn.keeps_state)


def memory_of(base: Comparison) -> Memory:
    task, fn = base.task, base.task.fn
    if not getattr(fn, "forgets", False):
        return Memory()
    stored, counts = _traces(base, fn)
    theirs, they_count = _traces(base, reference_of(task)) if _may_remember(task) else ([], False)
    if task.oracle.independent:
        counts = _may_remember(task) and (counts or they_count)
    others = [held for held in fn.captures.tensors if held.role != "parameter"]
    # A norm's statistics are no cache.
    tables = any(not (held.persistent and held in fn.updated_buffers) for held in others)
    holds = tables or bool(fn.captures.memos or objects.leaves(stored, torch.Tensor))
    may_matter = holds or counts or bool(stored or others) or overrides_train(modules_of(fn))
    return Memory(holds, counts, bool(theirs), may_matter, bool(stored))


def _start_of(task: Task, call: Call, session: Session) -> Call:
    """The call with the buffers that the judged one found."""
    start = call
    for at in state_positions(task, call):
        if (tensor := (session.start or {}).get(call.names[at])) is not None:
            now, before = snapshot(tensor), call.arrays[at]
            is_table = not task.fn.captured[call.names[at]].persistent and now.shape != before.shape
            if not (is_table or identical([now], [before])):
                start = start.with_array(at, now)
    return start


def is_self_driven(base: Comparison) -> bool:
    """Whether attributes that change in every call, such as a count of steps, bear on the next outputs."""
    task, call = base.task, base.call
    if not base.once(memory_of).counts_calls:
        return False

    def history(session: Session) -> list[Any]:
        for earlier in (other_values(task, call, free_positions(call)), call):
            session.call(earlier)
        return session.judged()

    with living(history, task.fn) as sessions:
        later = probe(task, call)
    first = probe(task, _start_of(task, call, sessions[0])) if sessions else later
    return not alike(later.outputs, first.outputs, 8 * call.roundoff)


def verdict_after(story: Story, base: Comparison, sample: Sample) -> Outcome:
    task = replace(base.task, on_variant=None)
    named = replace(sample, detail=story.words)
    sample = named if story.with_grad else replace(named, cotangents=None)
    try:
        outcome = (
            _on_both(story, task, sample) if story.on_both else _beside_no_past(story, base, task, sample)
        )
    except Refusal as refusal:
        return Outcome("skipped", f"{Reason.REFUSED}: {refusal}")
    if story.may_raise and outcome.finding and outcome.finding.raised:
        return Outcome("unsupported", f"{story.words}: {outcome.finding.raised}")
    return verdicts.failed(replace(outcome.finding, sample=named)) if outcome.finding else outcome


def _on_both(story: Story, task: Task, sample: Sample) -> Outcome:
    with living(story.history, task.fn, reference_of(task)):
        return judge(Comparison(task, sample, observe(task, sample)), differences=False)


def _in_mode_of(story: Story, task: Task) -> AbstractContextManager[Any]:
    return (
        nullcontext()
        if story.training is None
        else living(entering(story.training), task.fn, reference_of(task))
    )


def _beside_no_past(story: Story, base: Comparison, task: Task, sample: Sample) -> Outcome:
    with living(story.history, task.fn) as sessions:
        seen = observe(task, sample)
    if not sessions or sessions[0].start is None:
        return Outcome("unsupported", one_line(seen.error) if seen.error else "the history was not run")
    start = replace(sample, call=_start_of(task, sample.call, sessions[0]))
    seen.call = start.call
    with _in_mode_of(story, task):
        plain = base.seen if start.call is base.call and story.training is None else observe(task, start)
        _take_tables(story, task, seen, plain)
        if seen.repeats(plain):
            return Outcome("passed")
        comparison = Comparison(task, start, plain if start.cotangents else Observation(task, start.call))
        if not is_sound(comparison):
            return Outcome("skipped", "the two sides differ from that state even with no earlier call")
        outcome = judge(comparison.judging(start, seen), differences=False)
    # The reference may remember the same.
    may_be_meant = outcome.status == "failed" and _may_remember(task)
    return both if may_be_meant and (both := _on_both(story, task, sample)).status == "passed" else outcome


def _take_tables(story: Story, task: Task, seen: Observation, plain: Observation) -> None:
    """The last outputs are buffers. One that has grown or moved on since is no result of the judged call."""
    count = len(seen.outputs)
    for at in range(count - len(task.fn.kept), count) if count == len(plain.outputs) > 0 else ():
        if story.ends_later or seen.outputs[at].shape != plain.outputs[at].shape:
            seen.outputs[at] = plain.outputs[at]
