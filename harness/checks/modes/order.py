"""The order of a module's calls: what it gives may depend on its weights, buffers, mode and inputs alone.

Each history starts from the module's own weights and ends at the sample's, so a saved sample replays it.
"""

import itertools
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch

from harness.checks.values.arguments import other_arguments
from harness.judge.comparison import Comparison
from harness.model.call import Call
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome
from harness.variants.aftermath import Story, is_self_driven, memory_of, verdict_after
from harness.variants.arguments import in_words, unpinned, with_arguments
from harness.variants.contract import example_contract
from harness.variants.dimensions import Resizer
from harness.variants.edits import free_positions, other_values
from harness.variants.histories import Session, living
from harness.variants.judging import free_sizes
from harness.variants.torch_contexts import modules_of, reference_of
from harness.variants.training import changeable, learnt_but_frozen, state_positions, trained
from harness.variants.validity import alike, is_valid, probe
from harness.variants.variant import Variant, rerun_variant

# The same call works on a module that was never called.
_NO_REFUSAL = Policy(extreme=True, forward_may_refuse=False, backward_may_refuse=False)
_MOST_AXES, _MOST_ARGUMENTS, _MOST_FROZEN, _MOST_ELEMENTS = 3, 6, 3, 1 << 15
Stories = Iterable[Story]


def _history_variant(
    name: str, policy: Policy = _NO_REFUSAL
) -> Callable[[Callable[[Comparison], Stories]], Variant]:
    """Makes a Variant of the function that yields its stories."""

    def made(stories: Callable[[Comparison], Stories]) -> Variant:
        def rerun(base: Comparison, sample: Sample) -> Outcome:
            if not base.task.oracle.independent and base.once(is_self_driven):
                return Outcome(
                    "skipped", "the module keeps state in plain attributes, and there is no reference"
                )
            outcomes = []
            for story in stories(base):
                outcomes.append(verdict_after(story, base, sample))
                if outcomes[-1].status == "failed":
                    return outcomes[-1]
            return next((outcome for outcome in outcomes if outcome.status != "passed"), Outcome("passed"))

        rerun.__doc__ = stories.__doc__
        return rerun_variant(
            name, "", lambda base: base.once(memory_of).may_matter, policy=policy, start=trained
        )(rerun)

    return made


def _own_weights(base: Comparison) -> dict[str, torch.Tensor]:
    """Of the parameters that train. A frozen one may rightly be cached."""
    call, captured = base.call, base.task.fn.captured
    names = (call.names[at] for at in changeable(base.task, call) if at in call.wrt)
    return {name: captured[name].tensor.detach() for name in names}


def _other_inputs(base: Comparison) -> Call:
    """Masks and indices differ too, where the reference takes that."""
    task, call = base.task, base.call
    other = other_values(task, call, free_positions(call))
    whole = [
        at for at, x in unpinned(call).items() if x.dtype.kind in "bi" and x.ndim and at not in call.mutates
    ]
    for at, axis in itertools.product(whole, (0, -1)):
        turned = other.with_array(at, np.flip(other.arrays[at], axis).copy())
        if example_contract(task).holds(turned) and is_valid(task, turned):
            other = turned
    return other


def _step(base: Comparison, serves: bool, session: Session) -> list[object]:
    new = session.parameters(own := _own_weights(base))
    session.assign(own)
    if serves:
        with torch.no_grad():
            session.call(base.call)
    is_training = any(module.training for module in base.task.fn.captures.modules)
    if not is_training:
        session.train(True)
    session.call(base.call, backward=True)
    session.assign(new)
    if not is_training:
        session.train(None)
    with torch.set_grad_enabled(not serves):
        return session.judged()


@_history_variant("optimizer-step")
def optimizer_step(base: Comparison) -> Stories:
    """A module is called again after its trainable weights change in place; also in eval mode."""

    def between_validations(session: Session) -> list[object]:
        new = session.parameters(own := _own_weights(base))
        session.assign(own)
        session.train(False)
        with torch.no_grad():
            session.call(base.call)
        session.train(True)
        session.call(base.call, backward=True)
        session.assign(new)
        with torch.no_grad():
            return session.judged(training=False)

    if _own_weights(base):
        yield Story("after an optimizer step", partial(_step, base, False))
        yield Story("after an optimizer step, under no_grad", partial(_step, base, True), with_grad=False)
        words = "in eval mode under no_grad, once before an optimizer step and again after it"
        yield Story(words, between_validations, with_grad=False, training=False)


@_history_variant("loaded")
def loaded(base: Comparison) -> Stories:
    """A module is called again after a call in eval mode and `load_state_dict`. If it has weights that
    train, the checkpoint's frozen weights differ too. A fresh one resumes from a later checkpoint."""

    def history(session: Session) -> list[object]:
        # An adapter of zeros would not show that it is merged, or merged twice.
        for training in (True, False, False, True, True):
            session.train(training)
        new = session.parameters(own := _own_weights(base))
        session.assign(own)
        session.train(False)
        with torch.no_grad():
            session.call(base.call)
            if session.has_merged:
                # A checkpoint of unmerged weights belongs in training mode.
                session.train(True)
            session.load(new)
            return session.judged(training=False if session.has_merged else None)

    if _own_weights(base):
        words = "in eval mode under no_grad, once before load_state_dict and again after it"
        yield Story(words, history, with_grad=False, training=False)
        for name in learnt_but_frozen(base)[:_MOST_FROZEN] if base.once(memory_of).holds_tensors else ():
            words = f"after load_state_dict has given {name} other values"
            story = Story(words, partial(_resumed, base.call, name), with_grad=False, on_both=True)
            yield from [story] * _goes_unnoticed(base, story)
    memory, task = base.once(memory_of), base.task
    # What the reference keeps in plain attributes is in no checkpoint.
    if memory.stores and task.fn.updated_buffers and modules_of(reference_of(task)) and not memory.is_mutual:
        words = "in a fresh module, after load_state_dict of the state that two calls left"
        yield Story(words, partial(_restarted, [base.once(_other_inputs), base.call]), on_both=True)


def _restarted(calls: list[Call], session: Session) -> list[object]:
    for call in calls:
        session.call(call)
    session.resume()
    return session.judged()


def _resumed(call: Call, name: str, session: Session) -> list[object]:
    """Whole rows change places, so that a mask or a packed format stays valid."""
    with torch.no_grad():
        session.call(call)
        session.load({name: session.parameters({name: None})[name].roll(1, 0)})
        return session.judged()


def _goes_unnoticed(base: Comparison, story: Story) -> bool:
    """Only then is it a fair test: a tensor that the function reads may have to agree with another."""
    task, call = base.task, base.call
    with living(story.history, task.fn):
        seen = probe(task, call)
    return seen.error is None and alike(seen.outputs[:1], base.seen.outputs[:1], 8 * call.roundoff)


@_history_variant("inference-first")
def inference_first(base: Comparison) -> Stories:
    """A module's first call is under `no_grad`, or in eval mode under `inference_mode`."""

    def history(context: Callable[[], object], in_eval: bool, session: Session) -> list[object]:
        if in_eval:
            session.train(False)
        with context():  # type: ignore[attr-defined]
            session.call(base.call.with_wrt(()))
        if in_eval:
            session.train(None)
        return session.judged()

    yield Story("after a first call under no_grad", partial(history, torch.no_grad, False))
    words = "after a first call in eval mode under inference_mode"
    yield Story(words, partial(history, torch.inference_mode, True), may_raise=True)


def _after(calls: list[Call], session: Session, in_place: bool = False) -> list[object]:
    """As in gradient accumulation, each has a backward and no step follows."""
    for call in calls:
        session.call(call, backward=True, in_place=in_place)
    return session.judged()


def _after_autocast(call: Call, session: Session) -> list[object]:
    with torch.autocast(torch.device(call.device).type, torch.bfloat16):
        session.call(call, halved=True)
    return session.judged()


@_history_variant("earlier-calls")
def earlier_calls(base: Comparison) -> Stories:
    """A module has already run on other values, lengths or arguments, or in bfloat16."""
    task, call, other = base.task, base.call, base.once(_other_inputs)
    memory, state = base.once(memory_of), set(state_positions(task, call))
    writable = state >= {*call.pinned, *call.mutates} and all(
        0 not in x.strides for x in unpinned(call).values()
    )
    yield Story("after a call on other values", partial(_after, [other], in_place=writable))
    for count in (1, 2, 3, 5, 11) if memory.counts_calls and task.oracle.independent else ():
        calls = [(other, call)[at % 2] for at in range(count)]
        yield Story(f"in call {count + 1}", partial(_after, calls), on_both=True)
    if not memory.holds_tensors:
        return
    # State that is meant to last would rightly keep that call's rounding.
    if call.working_dtype.name == "float32" and not (memory.counts_calls or memory.is_mutual):
        yield Story("after a call on bfloat16 inputs under autocast", partial(_after_autocast, call))
    groups = () if "shapes" in task.settings.skip else base.once(free_sizes)[0]
    for group in groups[:_MOST_AXES]:
        position = group.axes[0][0]
        for sizes in ([group.size // 2], [258, 66, 2 * group.size]):
            resized = (Resizer(task, call).valid_at({group: size}, _MOST_ELEMENTS) for size in sizes)
            if first := next(filter(None, resized), None):
                words = f"after a call with {call.names[position]} of shape {first.arrays[position].shape}"
                yield Story(words, partial(_after, [first]))
        # A chunk that is shorter than the state must keep a part of it.
        streams = memory.counts_calls and task.oracle.independent
        if streams and (short := Resizer(task, call).valid_at({group: 1})):
            words = f"after a call with {call.names[position]} of shape {short.arrays[position].shape}"
            yield Story(f"{words}, in call 3", partial(_after, [other, short]), on_both=True)
    for change in itertools.islice(other_arguments(task, call), _MOST_ARGUMENTS):
        if is_valid(task, first := with_arguments(call, change)):
            yield Story(f"after a call {in_words(change)}", partial(_after, [first]))


@_history_variant("used-twice", Policy(extreme=True))
def used_twice(base: Comparison) -> Stories:
    """A module's second forward and backward come before the judged backward; also under `no_grad`."""

    def twice(session: Session) -> list[object]:
        outputs, state = session.judged(), set(map(id, session.buffers.values()))
        outputs = [output.clone() if id(output) in state else output for output in outputs]
        session.call(base.once(_other_inputs), backward=True)
        return outputs

    def serving(session: Session) -> list[object]:
        # There a module drops what it has folded from other weights.
        session.train(True)
        session.train(None)
        with torch.no_grad():
            return twice(session)

    yield Story("when the module is used again before its backward", twice, ends_later=True)
    words = "under no_grad, when the module is used again before its output is read"
    yield Story(words, serving, with_grad=False, ends_later=True)
