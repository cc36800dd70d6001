"""One call of an `autograd.Function`, a custom op or a Triton kernel, from its forward to its backward."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from harness import torch_private
from harness.auditing import probes
from harness.auditing.effects import Effects
from harness.auditing.judge import Judge
from harness.auditing.nonfinite import Origins
from harness.auditing.overwrites import Overwrites, Span, copies_of
from harness.auditing.places import Place
from harness.auditing.reading import Worst, address, copied, first_unreadable, unobserved, worst
from harness.auditing.recorded import call_of, placed
from harness.auditing.schemas import signature, tensors_in
from harness.auditing.state import RandomState, State
from harness.auditing.tally import Entry
from harness.auditing.unit_code import Arguments, Code, Copy
from harness.auditing.unit_kernel import HELD, UnitKernel, autocast_on, outputs_of
from harness.auditing.unit_verdicts import OWN, Backward, UnitCall
from harness.auditing.verdicts import Verdict, not_finite, not_judged, proves_nothing
from harness.model.errors import listed, one_line

NO_REFERENCE = "it has no reference"


@dataclass(eq=False)
class Watchers:
    """What the calls of one audit share."""

    judge: Judge
    origins: Origins
    overwrites: Overwrites
    # The effects of all custom code that is running, outermost first.
    running: list[Effects] = field(default_factory=list)


class ObservedUnit:
    def __init__(self, watchers: Watchers, code: Code, place: Place) -> None:
        self._watchers, self._judge, self._code, self._place = watchers, watchers.judge, code, place
        self._reference = self._judge.choices.reference(code.label, code.function)
        self._unit: UnitCall | None = None
        self._state: State | None = None
        # Why it cannot be judged.
        self._problem: Verdict | None = None
        self._spans: dict[str, Span] = {}
        self._pass: tuple[Any, ...] | None = None
        # The parameters that it holds and uses, and gives no gradient.
        self._ungraded: Sequence[str] = ()

    def forward(
        self, args: Sequence[Any], kwargs: dict[str, Any], run: Callable[[], Any], differentiable: bool
    ) -> Any:
        """`run()`, which is the step's own call."""
        judge, code, running = self._judge, self._code, self._watchers.running
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs  # type: ignore[operator]
        with unobserved():
            tensors = list(tensors_in(given))
            # A Function gives gradients only to the tensors among its arguments, and none to those in lists.
            linked = [each for each in args if torch.is_tensor(each)] if code.function else tensors
            self._wanted = [differentiable and each.requires_grad for each in linked]
            if self._place.phase == "optimizer":
                self._place = judge.places.updating(self._place, given, 0)
            entry, held = judge.tally.count(self._place, code.label), worst(tensors)
            self._key = signature(given), tuple(self._wanted), self._place.recomputed
            self._due = judge.is_due(entry, self._key, code.function, custom=True)
            device = next((each.device for each in tensors if not each.is_cpu), torch.device("cpu"))
            self._watchers.overwrites.read(tensors, entry.heading, running)
            arguments = self._prepare(given, held, str(device)) if self._due else None
            self._effects = Effects(tensors, self._state)
            drawn = RandomState(str(device)) if arguments else None
            versions = {at: _version(value) for at, value in given.items()}
            named = {
                f"its input {code.name(at)}": each for at, each in given.items() if torch.is_tensor(each)
            }
            live = {name: each for name, each in named.items() if each.requires_grad and self._due}
            before = copies_of({name: Span(each) for name, each in live.items() if not each.is_leaf})
        running.append(self._effects)
        try:
            returned = run()
        finally:
            running.remove(self._effects)
        with unobserved():
            declared = [*code.written, *(at for at in given if _version(given[at]) != versions[at])]
            written = list(dict.fromkeys([*declared, *(arguments.changed(given) if arguments else ())]))
            outputs = outputs_of(returned, [given.get(at) for at in written])
            self._watchers.origins.follow(entry, self._place.lines, tensors, outputs, lambda: held)
            if not self._due:
                return returned
            meant = set(map(address, tensors_in([outputs, [given.get(at) for at in declared]])))
            before = {name: each for name, each in before.items() if address(live[name]) not in meant}
            self._watchers.overwrites.note(before, entry, self._place, self._effects)
            self._spans = {name: Span(each) for name, each in live.items()}
            self._spans |= {
                "its output" + f" {at}" * (len(outputs) > 1): Span(y) for at, y in enumerate(outputs)
            }
            self._problem = self._problem or _unusable(tensors, outputs)
            if arguments and not self._problem:
                drew = drawn if drawn and drawn.has_moved else None
                kernel = UnitKernel(code.fn, str(device), written, autocast_on(device), drew)
                self._build(kernel, arguments, len(args), tensors, linked, outputs)
            self._judge_forward(entry, part_of_another=bool(running))
        return returned

    def _prepare(self, given: dict[Any, Any], held: Worst, device: str) -> Arguments | None:
        if why := first_unreadable(given):
            self._problem = not_judged(why)
        elif held >= Worst.INFINITY:
            self._problem = not_finite()
        elif torch_private.dual_level() >= 0 and self._code.function:
            self._problem = not_judged("it runs under forward-mode differentiation")
        if self._problem:
            return None
        try:
            arguments = Arguments(self._code, given)
            sources = {f"source {at}": each for at, each in enumerate([*self._code.sources, self._reference])}
            self._state = State(arguments.objects | sources, device)
        except Exception as error:
            self._problem = not_judged(f"an argument cannot be copied ({one_line(error)})")
            return None
        return arguments

    def _build(
        self, kernel: UnitKernel, arguments: Arguments, count: int, tensors: Any, linked: Any, outputs: Any
    ) -> None:
        """The call for the engine. Parameters that it holds are further inputs."""
        assert self._state
        given, reach, trained = arguments.copies, self._state.reach, self._effects.trained
        self._state.settle()
        first_names = {id(each): name for name, each in reversed(reach.tensors.items())}
        held = {
            first_names[id(each)]: each
            for each in reach.tensors.values()
            if each.requires_grad and address(each) in trained and any(self._wanted)
        }
        if reach.iterators:
            self._problem = not_judged(f"running it again would advance {listed(reach.iterators)}")
        elif any(self._wanted) and trained.keys() - set(map(address, held.values())):
            self._problem = not_judged("it uses a parameter that it was not given, and that cannot be found")
        elif why := first_unreadable(held):
            self._problem = not_judged(why)
        if self._problem:
            return
        keywords = {key: value for key, value in given.items() if isinstance(key, str)}
        keywords |= {HELD: {name: Copy(copied(each)) for name, each in held.items()}} if held else {}
        call = call_of(self._code.label, [given[at] for at in range(count)], keywords, self._code.names, Copy)
        positions = iter(range(len(tensors)))
        slots = [next(at for at in positions if tensors[at] is each) for each in linked]
        self._given = [at for at, wanted in zip(slots, self._wanted) if wanted]
        everything = [*tensors, *held.values()]
        wrt = [*self._given, *range(len(tensors), len(everything))]
        self._leaves = {at: everything[at] for at in wrt if everything[at].is_leaf}
        call = placed(replace(call, names=(*call.names[: len(tensors)], *held), wrt=tuple(wrt)), everything)
        lent = [(at, id(each)) for at, each in enumerate(everything) if id(each) in first_names]
        kernel = replace(kernel, state=weakref.ref(self._state), lent=lent)
        self._unit = UnitCall(kernel, call, list(map(copied, outputs)), self._reference)
        self._unit.parameters = list(self._leaves)
        self._unit.replayable = arguments.can_be_saved and not held

    @property
    def _scope(self) -> Hashable:
        """A call whose values showed nothing is made up for only by one of the same module and signature."""
        return self._place.owner, self._key[:2]

    def _settle(self, entry: Entry, place: Place, decide: Callable[[UnitCall], Verdict]) -> Verdict:
        judge, unit = self._judge, self._unit
        if self._effects.talks:
            self._problem = self._problem or not_judged("it talks to other ranks")
        if self._problem:
            # An empty call computes nothing, so any other call will do.
            judge.record(entry, place, self._problem, self._scope if self._problem.after_nan else None)
            return self._problem
        assert unit and self._state
        unit.precision = self._effects.precision(bool(unit.kernel.autocast))
        with self._state.kept():
            verdict = judge.verdict(partial(decide, unit))
            judge.record(entry, place, verdict, self._scope)
        return verdict

    def _judge_forward(self, entry: Entry, part_of_another: bool) -> None:
        judge, label = self._judge, self._code.label
        if self._reference is not None and self._is_its_own_reference():
            remedy = "give one that does not call it, or none to judge the backward alone"
            judge.ledger.require((label, OWN), entry.subject, remedy, "its reference is the code itself")
        if self._reference is not None:
            verdict = self._settle(entry, self._place, UnitCall.of_forward)
            blank = self._unit and all(map(probes.is_zero, self._unit.outputs))
            if verdict.outcome.status == "passed" and not blank and not any(self._wanted):
                judge.spend(entry, self._key)
            return
        entry.not_judged[NO_REFERENCE] += 1
        entry.lacks_reference = True
        if not (part_of_another or self._place.recomputed):
            # All that can be asked of it is that its backward is its derivative.
            reason = f"{NO_REFERENCE}, and no backward of it was judged"
            judge.ledger.require(
                (label, NO_REFERENCE), entry.subject, judge.choices.remedy(label, True), reason
            )

    def _is_its_own_reference(self) -> bool:
        """If so the reference is dropped, and finite differences judge the backward."""
        if not (self._unit and self._state) or self._effects.talks:
            return False
        with self._state.kept():
            called = self._judge.calls_made_by(self._unit.run_reference)
        if called.isdisjoint([self._code.function or self._code.label]):
            return False
        self._reference = self._unit.reference = None
        return True

    def await_backward(self, returned: Any) -> None:
        """To be called once autograd has given the outputs their node."""
        outputs = list(tensors_in(returned))
        nodes: list[Any] = [each.grad_fn for each in outputs if hasattr(each.grad_fn, "_forward_cls")]
        if not nodes:
            # It overwrote a view, and autograd hides its node inside another.
            if any(each.requires_grad for each in outputs):
                self.judge_unseen_backward([each.requires_grad for each in outputs])
            return
        self._output_numbers = [each.output_nr if each.grad_fn is nodes[0] else None for each in outputs]
        nodes[0].register_prehook(self._before_backward)
        nodes[0].register_hook(self._after_backward)

    def judge_unseen_backward(self, tracked: Sequence[bool] | None = None) -> None:
        """On a cotangent of ours alone, for a backward that cannot be watched in the step."""
        if self._due and any(self._wanted):
            outputs = self._unit.outputs if self._unit else []
            with unobserved():
                self._judge_backward(
                    Backward([y if t else None for y, t in zip(outputs, tracked or [True] * len(outputs))])
                )

    def _before_backward(self, cotangents: Sequence[torch.Tensor | None]) -> None:
        if self._judge.closed:
            return
        with unobserved():
            reader = f"the backward of {self._code.label}"
            self._watchers.overwrites.read(cotangents, reader, self._watchers.running)
            if self._unit and (why := first_unreadable(cotangents)):
                self._problem = not_judged(why)
            # The backward may overwrite them.
            sent = [None if at is None else cotangents[at] for at in self._output_numbers]
            arrays = [
                copied(each) if each is not None and self._unit and not self._problem else None
                for each in sent
            ]
            spans = {
                "its cotangent" + f" {at}" * (len(sent) > 1): Span(each)
                for at, each in enumerate(sent)
                if each is not None and self._due
            }
            grads = {at: _state_of(each.grad) for at, each in self._leaves.items()} if self._unit else {}
            self._pass = arrays, worst(list(cotangents)), copies_of(self._spans | spans), grads
            self._effects.enter_backward(cotangents)
        self._watchers.running.append(self._effects)

    def _after_backward(self, gradients: Sequence[torch.Tensor | None], cotangents: Any) -> Any:
        watchers, differentiated = self._watchers, torch.is_grad_enabled()
        if self._effects not in watchers.running or self._pass is None:
            return None
        watchers.running.remove(self._effects)
        (arrays, held, before, grads), self._pass = self._pass, None
        with unobserved():
            own = [each for each, wanted in zip(gradients, self._wanted) if wanted]
            step = Backward(arrays, differentiated=differentiated)
            if self._unit and not self._problem:
                step = self._with_gradients(step, own, grads, finite=not held)
            entry, place = self._judge_backward(step)
            watchers.origins.follow(entry, place.lines, cotangents, own, lambda: held)
            watchers.overwrites.note(before, entry, place, self._effects)
            if not torch_private.keeps_graph():
                self._unit, self._state, self._due = None, None, False
            moved = watchers.overwrites.moved_out(gradients)
            watchers.origins.copied(gradients, moved or ())
            return moved

    def _with_gradients(
        self, step: Backward, own: list[Any], grads: dict[int, Any], finite: bool
    ) -> Backward:
        assert self._unit
        unit, call = self._unit, self._unit.call
        accumulated = {at for at, old in grads.items() if _state_of(self._leaves[at].grad) != old}
        self._ungraded = [call.names[at] for at in call.wrt if at not in (*self._given, *accumulated)]
        unit.call = call.with_wrt([at for at in call.wrt if at in (*self._given, *accumulated)])
        if why := first_unreadable(own):
            self._problem = not_judged(why)
        elif accumulated:
            unit.kernel, unit.replayable = replace(unit.kernel, accumulates=True), False
            if step.differentiated:
                self._problem = not_judged("its backward writes to .grad, and is differentiated")
        if (
            self._problem
            or not finite
            or all(each is None or probes.is_zero(each) for each in step.cotangents)
        ):
            return step
        gradients = {at: None if each is None else copied(each) for at, each in zip(self._given, own)}
        return replace(step, gradients={at: each for at, each in gradients.items() if at not in accumulated})

    def _judge_backward(self, step: Backward) -> tuple[Entry, Place]:
        judge, code = self._judge, self._code
        place = replace(self._place, phase="backward", recomputed=False)
        entry = judge.tally.count(place, code.label)
        if not (judge.is_due(entry, None, code.function, custom=True) and self._due):
            return entry, place
        if self._unit and all(each is None for each in step.cotangents):
            self._problem = self._problem or proves_nothing("no cotangent reached it")

        def decide(unit: UnitCall) -> Verdict:
            verdict = unit.of_backward(step)
            if self._ungraded and verdict.outcome.status != "failed":
                return not_judged(f"it uses the parameter {listed(self._ungraded)}, and gives it no gradient")
            return verdict

        if self._settle(entry, place, decide).outcome.status == "passed":
            judge.spend(judge.tally[self._place.owner, self._place.phase, code.label], self._key)
        # Whatever is still open about it is now owed by the backward.
        judge.settle((code.label, NO_REFERENCE))
        return entry, place


def _unusable(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> Verdict | None:
    if not outputs:
        return not_judged("it gives no tensor")
    if why := first_unreadable(outputs):
        return not_judged(why)
    if not all(each.numel() for each in inputs) and not any(each.numel() and each.any() for each in outputs):
        return proves_nothing("its tensors are empty")
    return None


def _version(value: Any) -> int | None:
    return torch_private.version_of(value) if torch.is_tensor(value) and not value.is_inference() else None


def _state_of(gradient: torch.Tensor | None) -> Any:
    return None if gradient is None else (address(gradient), _version(gradient))
