"""One call of an `autograd.Function`, a custom op or a Triton kernel, from its forward to its backward."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, cast
from weakref import ref

import torch

from harness import torch_private
from harness.auditing import probes
from harness.auditing.custom_kernel import HELD, Code, CustomKernel, Start, autocast_on, by_key, outputs_of
from harness.auditing.custom_verdicts import OWN, Backward, CustomCall, Decide, settle
from harness.auditing.effects import Effects
from harness.auditing.overwrites import copies_of
from harness.auditing.reading import Span, Worst, address, copied, first_unreadable, unobserved, worst
from harness.auditing.recorded import Rerun
from harness.auditing.schemas import Given, signature, tensors_in
from harness.auditing.tally import CountedCall
from harness.auditing.verdicts import EMPTY, Verdict, not_finite, not_judged, proves_nothing
from harness.auditing.watchers import Watchers
from harness.model.errors import listed, one_line
from harness.model.tree import Slot
from harness.oracles.autograd_graph import is_custom

NO_REFERENCE = "it has no reference"
Gradients = Sequence[torch.Tensor | None]


class ObservedCall:
    def __init__(self, watchers: Watchers, code: Code) -> None:
        self._watchers, self._scheduler, self._code = watchers, watchers.scheduler, code
        self._site = self._scheduler.sites.here(node_ahead=code.function is not None)
        self._reference = self._scheduler.choices.reference(code.label, code.function)
        # The call for the engine, or why it cannot be judged. None if it is not due.
        self._call: CustomCall | Verdict | None = None
        # Where its inputs and outputs lie, to see whether its backward overwrites them.
        self._spans: dict[str, Span] = {}
        # What was noted as the running backward began.
        self._pass: tuple[Any, ...] | None = None
        # The parameters that it holds and uses, and gives no gradient.
        self._ungraded: Sequence[str] = ()

    def forward(
        self, args: Sequence[Any], kwargs: Given, run: Callable[[], Any], differentiable: bool
    ) -> Any:
        """`run()`, which is the step's own call."""
        watchers, scheduler, code, given = self._watchers, self._scheduler, self._code, by_key(args, kwargs)
        with unobserved():
            tensors = list(tensors_in(given))
            # A Function gives gradients only to the tensors among its arguments, and none to those in lists.
            linked = list(filter(torch.is_tensor, args)) if code.function else tensors
            self._wanted = tuple(differentiable and tensor.requires_grad for tensor in linked)
            site, form = scheduler.sites.by_parameter(self._site, given, 0), (signature(given), self._wanted)
            # A call whose values showed nothing is made up for only by one of the same module and signature.
            self._scope = site.owner, form
            self._counted = counted = scheduler.count(site, code.label, (form, site.recomputed))
            due, held = scheduler.is_due(counted, code.function, custom=True), worst(tensors)
            watchers.overwrites.read(tensors, counted.entry.heading, watchers.running)
            start = self._start(args, kwargs, held) if due else None
            self._effects = Effects(tensors, start.state if isinstance(start, Start) else None)
            versions = {at: _version(value) for at, value in given.items()}
            live = {
                f"its input {code.name(at)}": value
                for at, value in given.items()
                if due and torch.is_tensor(value) and value.requires_grad
            }
            before = copies_of({name: Span(tensor) for name, tensor in live.items() if not tensor.is_leaf})
        watchers.running.append(self._effects)
        try:
            returned = run()
        finally:
            watchers.running.remove(self._effects)
        with unobserved():
            declared = [*code.written, *(at for at in given if _version(given[at]) != versions[at])]
            changed = start.changed(given) if isinstance(start, Start) else []
            written = list(dict.fromkeys([*declared, *changed]))
            outputs = outputs_of(returned, [given.get(at) for at in written])
            watchers.origins.follow(counted, tensors, outputs, lambda: held)
            if start is None:
                return returned
            meant = set(map(address, tensors_in([outputs, [given.get(at) for at in declared]])))
            before = {name: copy for name, copy in before.items() if address(live[name]) not in meant}
            watchers.overwrites.note(before, counted, self._effects)
            self._spans = {name: Span(tensor) for name, tensor in live.items()}
            self._spans |= _spans("its output", outputs)
            problem = start if isinstance(start, Verdict) else _unusable(tensors, outputs)
            self._call = problem or self._build(cast(Start, start), written, tensors, linked, outputs)
            self._judge_forward()
        return returned

    def _start(self, args: Sequence[Any], kwargs: Given, held: Worst) -> Start | Verdict:
        if why := first_unreadable([args, kwargs]):
            return not_judged(why)
        if held >= Worst.INFINITY:
            return not_finite()
        if torch_private.dual_level() >= 0 and self._code.function:
            return not_judged("it runs under forward-mode differentiation")
        try:
            return Start(self._code, args, kwargs, self._reference)
        except Exception as error:
            return not_judged(f"an argument cannot be copied ({one_line(error)})")

    def _build(
        self, start: Start, written: Any, tensors: Any, linked: Any, outputs: Any
    ) -> CustomCall | Verdict:
        """Parameters that the code holds itself become further inputs."""
        call, state, device = start.call, start.state, start.state.device
        paths, trained = state.reach.nearest_paths, self._effects.trained if any(self._wanted) else set()
        state.settle()
        held = {
            paths[id(x)]: x for x in state.reach.tensors.values() if x.requires_grad and address(x) in trained
        }
        if state.reach.iterators:
            return not_judged(f"running it again would advance {listed(state.reach.iterators)}")
        if trained - set(map(address, held.values())):
            return not_judged("it uses a parameter that it was not given, and that cannot be found")
        if why := first_unreadable(held):
            return not_judged(why)
        positions, inputs = iter(range(len(tensors))), [*tensors, *held.values()]
        slots = [next(at for at in positions if tensors[at] is tensor) for tensor in linked]
        # The positions of the inputs whose gradients the backward returns.
        self._returned = list(compress(slots, self._wanted))
        wrt = [*self._returned, *range(len(tensors), len(inputs))]
        if held:
            kwargs = call.kwargs | {HELD: {name: Slot(at) for at, name in enumerate(held, len(tensors))}}
            arrays = [*call.arrays, *map(copied, held.values())]
            call = replace(call, kwargs=kwargs, arrays=arrays, names=(*call.names, *held))
        drew = state.drawn_from()
        in_reach = [(at, id(tensor)) for at, tensor in enumerate(inputs) if id(tensor) in paths]
        kernel = CustomKernel(self._code.fn, device, written, autocast_on(device), drew, ref(state), in_reach)
        call, arrays = Rerun.beside(inputs).placed(call.with_wrt(wrt)), list(map(copied, outputs))
        custom = CustomCall(kernel, call, arrays, self._reference, state, self._effects)
        custom.replayable = start.can_be_saved and not held
        custom.parameters = {at: inputs[at] for at in wrt if inputs[at].is_leaf}
        return custom

    def _settle(self, counted: CountedCall, decide: Decide) -> Verdict:
        if self._effects.obstacle:
            self._give_up(not_judged(self._effects.obstacle))
        assert self._call
        return settle(self._scheduler, self._call, counted, decide, self._scope)

    def _give_up(self, why: Verdict) -> None:
        """The first reason stays."""
        if isinstance(self._call, CustomCall):
            self._call = why

    def _judge_forward(self) -> None:
        scheduler, label, entry, call = self._scheduler, self._code.label, self._counted.entry, self._call
        if self._reference is not None and isinstance(call, CustomCall) and not self._effects.obstacle:
            with call.state.kept():
                called = scheduler.calls_made_by(call.run_reference)
            if (self._code.function or label) in called:
                # The reference is dropped, and finite differences judge the backward.
                self._reference = call.reference = None
                remedy = "give one that does not call it, or none to judge the backward alone"
                reason = "its reference is the code itself"
                scheduler.ledger.require((label, OWN), entry.subject, remedy, reason)
        if self._reference is not None:
            verdict = self._settle(self._counted, CustomCall.of_forward)
            has_values = isinstance(call, CustomCall) and not all(map(probes.is_zero, call.outputs))
            if verdict.passed and has_values and not any(self._wanted):
                scheduler.spend(self._counted)
            return
        entry.not_judged[NO_REFERENCE] += 1
        entry.lacks_reference = True
        if not (self._watchers.running or self._site.recomputed):
            # All that can be asked of it is that its backward is its derivative.
            reason = f"{NO_REFERENCE}, and no backward of it was judged"
            remedy = scheduler.choices.remedy(label, wants_reference=True)
            scheduler.ledger.require((label, NO_REFERENCE), entry.subject, remedy, reason)

    def await_backward(self, returned: Any) -> None:
        """To be called once autograd has given the outputs their node."""
        outputs = list(tensors_in(returned))
        if node := next((y.grad_fn for y in outputs if is_custom(y.grad_fn)), None):
            self._output_numbers = [y.output_nr if y.grad_fn is node else None for y in outputs]
            node.register_prehook(self._before_backward)
            node.register_hook(self._after_backward)
        elif any(tracked := [y.requires_grad for y in outputs]):
            # It overwrote a view, and autograd hides its node inside another.
            self.judge_unseen_backward(tracked)

    def judge_unseen_backward(self, tracked: Sequence[bool] | None = None) -> None:
        """On a cotangent of ours alone, for a backward that cannot be watched in the step."""
        if self._call and any(self._wanted):
            outputs = self._call.outputs if isinstance(self._call, CustomCall) else []
            cotangents = [y if not tracked or tracked[at] else None for at, y in enumerate(outputs)]
            with unobserved():
                self._judge_backward(Backward(cotangents))

    def _before_backward(self, cotangents: Gradients) -> None:
        if self._scheduler.closed or self._watchers.met_a_capture():
            return
        with unobserved():
            reader = f"the backward of {self._code.label}"
            self._watchers.overwrites.read(cotangents, reader, self._watchers.running)
            if why := first_unreadable(cotangents):
                self._give_up(not_judged(why))
            sent = [None if at is None else cotangents[at] for at in self._output_numbers]
            arrays, grads = [], {}
            if isinstance(self._call, CustomCall):
                # The backward may overwrite its cotangents, and write to `.grad` itself.
                arrays = [None if g is None else copied(g) for g in sent]
                grads = {at: _state_of(leaf.grad) for at, leaf in self._call.parameters.items()}
            spans = self._spans | (_spans("its cotangent", sent) if self._call else {})
            self._pass = arrays, worst(list(cotangents)), copies_of(spans), grads
            self._effects.enter_backward(cotangents)
        self._watchers.running.append(self._effects)

    def _after_backward(self, gradients: Gradients, cotangents: Gradients) -> Any:
        watchers, differentiated = self._watchers, torch.is_grad_enabled()
        if self._effects not in watchers.running or self._pass is None:
            return None
        watchers.running.remove(self._effects)
        (arrays, held, before, grads), self._pass = self._pass, None
        with unobserved():
            own, step = list(compress(gradients, self._wanted)), Backward(arrays, {}, differentiated)
            if isinstance(self._call, CustomCall):
                step = self._with_gradients(self._call, step, own, grads, finite=not held)
            counted = self._judge_backward(step)
            watchers.origins.follow(counted, cotangents, own, lambda: held)
            watchers.overwrites.note(before, counted, self._effects)
            if not torch_private.keeps_graph():
                self._call = None
            moved = watchers.overwrites.moved_out(gradients)
            watchers.origins.copied(gradients, moved or ())
            return moved

    def _with_gradients(
        self, custom: CustomCall, step: Backward, own: Gradients, grads: dict[int, Any], finite: bool
    ) -> Backward:
        accumulated = {at for at, old in grads.items() if _state_of(custom.parameters[at].grad) != old}
        call, graded = custom.call, {*self._returned, *accumulated}
        self._ungraded = [call.names[at] for at in call.wrt if at not in graded]
        custom.call = call.with_wrt([at for at in call.wrt if at in graded])
        if why := first_unreadable(own):
            self._give_up(not_judged(why))
        elif accumulated and step.differentiated:
            self._give_up(not_judged("its backward writes to .grad, and is differentiated"))
        elif accumulated:
            custom.kernel, custom.replayable = replace(custom.kernel, accumulates=True), False
        is_zero = all(g is None or probes.is_zero(g) for g in step.cotangents)
        if self._call is not custom or not finite or is_zero:
            return step
        seen = {at: g for at, g in zip(self._returned, own) if at not in accumulated}
        return replace(step, gradients={at: None if g is None else copied(g) for at, g in seen.items()})

    def _judge_backward(self, step: Backward) -> CountedCall:
        scheduler, code = self._scheduler, self._code
        counted = scheduler.count(self._counted.site.in_backward, code.label)
        if not (scheduler.is_due(counted, code.function, custom=True) and self._call):
            return counted
        if all(g is None for g in step.cotangents):
            self._give_up(proves_nothing("no cotangent reached it"))

        def decide(call: CustomCall) -> Verdict:
            verdict = call.of_backward(step)
            if self._ungraded and not verdict.failed:
                return not_judged(f"it uses the parameter {listed(self._ungraded)}, and gives it no gradient")
            return verdict

        if self._settle(counted, decide).passed:
            scheduler.spend(self._counted)
        # Whatever is still open about it is now owed by the backward.
        scheduler.meet((code.label, NO_REFERENCE))
        return counted


def _unusable(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> Verdict | None:
    if why := first_unreadable(outputs) if outputs else "it gives no tensor":
        return not_judged(why)
    if not all(x.numel() for x in inputs) and not any(y.numel() and y.any() for y in outputs):
        return proves_nothing(EMPTY)
    return None


def _spans(name: str, tensors: Gradients) -> dict[str, Span]:
    return {f"{name} {at}" if tensors[1:] else name: Span(x) for at, x in enumerate(tensors) if x is not None}


def _version(value: Any) -> int | None:
    return torch_private.version_of(value) if torch.is_tensor(value) and not value.is_inference() else None


def _state_of(gradient: torch.Tensor | None) -> Any:
    return None if gradient is None else (address(gradient), _version(gradient))
