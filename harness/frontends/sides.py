"""A function and its reference, each as it must be called for the two to be compared."""

from contextlib import suppress
from typing import Any

import torch

from harness.frontends.arguments import STATE
from harness.frontends.choosing import OTHER_DRAWS
from harness.frontends.effects import with_effects
from harness.frontends.functions import Adapted, own_tensors
from harness.frontends.holdings import Holdings
from harness.frontends.randomness import Seeds, generator_states
from harness.frontends.references import adapt_reference, carries_state, unshared
from harness.frontends.running import UsersFunction
from harness.frontends.survey import Survey, share_apart, values_of
from harness.model.call import Call
from harness.model.errors import UsageError, listed, one_line
from harness.model.op import Op
from harness.model.tree import slots_in
from harness.oracles.draws import Replay, Tapes

SAY_FORWARD_ONLY = 'If that is intended, say so with skip=["gradient"]'


class Random(Exception):
    """The function gives other outputs on each call whatever the seed, and nothing says which are right."""


class Sides:
    """`theirs` is None without a reference, and for a catalogue op."""

    def __init__(self, fn: Any, call: Call, reference: Any) -> None:
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self.op = reference if isinstance(reference, Op) else None
        if self.op and STATE in call.kwargs:
            raise UsageError(
                "a catalogue op cannot be the reference of a module with parameters: "
                "give a module, or a function"
            )
        ours = Adapted(fn, call)
        theirs = None if reference is None or self.op else adapt_reference(reference, ours, call)
        if theirs and carries_state(theirs, call):
            self.notes.append(
                "the modules keep state in plain attributes, so each call started from the same"
            )
            ours = ours.but(forgets=True)
        ours, theirs, call = with_effects(ours, theirs, call, reference is None, self.warnings)
        self.ours = Survey(ours, call, watched=reference is None).with_gradients_returned()
        self.theirs = Survey(theirs, call).with_gradients_returned() if theirs else None
        self.tapes: Tapes | None = None
        # The reference, if it draws other random numbers than the function and so had to be set aside.
        self.drawing_otherwise: Adapted | None = None
        # Positions of the parameters that the reference has nothing for.
        self.unmatched: tuple[int, ...] = ()

    @property
    def call(self) -> Call:
        return self.ours.call

    def _differentiate(self, wrt: list[int]) -> None:
        if (call := self.call.with_wrt(wrt)).wrt != self.call.wrt:
            self.ours, self.theirs = self.ours.again(call), self.theirs and self.theirs.again(call)

    def leave_out_unreachable_parameters(self) -> None:
        call = self.call
        if strays := self.ours.strays():
            shapes = listed([str(tuple(each.shape)) for each in strays])
            self.warnings.append(
                f"the function holds tensors that take a gradient, of shape {shapes}, and those gradients "
                "were not compared: pass the tensors as inputs, or check the module itself"
            )
        if not (self.theirs and (lacking := unshared(self.theirs.fn, call))):
            return
        positions = [at for at in slots_in([call.kwargs[STATE][name] for name in lacking]) if at in call.wrt]
        if not positions:
            return
        names = listed([call.names[at] for at in positions])
        modules = all(isinstance(each.fn.fn, torch.nn.Module) for each in (self.ours, self.theirs))
        if modules and self.theirs.outputs and share_apart(self.ours.values, self.theirs.values) > 0.5:
            raise UsageError(
                f"the reference must have the module's parameters, by name, by value or in order: "
                f"it has none for {names}"
            )
        self.unmatched = tuple(positions)
        self._differentiate([at for at in call.wrt if at not in positions])

    def choose_gradients(self) -> None:
        """Of all floating inputs, those that may have a gradient. A loss's class weights may not."""
        if self.op:
            return self._differentiate(list(self.call.wrt) if self.op.differentiable else [])
        survey, call = self.theirs or self.ours, self.call

        def refusal(each: Survey) -> Exception | None:
            # Any other exception from a backward under test is a fault.
            deliberate = self.theirs or isinstance(each.backward_error, NotImplementedError)
            return each.error or (each.backward_error if deliberate else None)

        if len(call.wrt) < 2 or not (error := refusal(survey)):
            return None
        if survey.error and not survey.lacks_backward:
            return None
        singly = {at: Survey(survey.fn, call.with_wrt([at]), watched=False) for at in call.wrt}
        wrt = [at for at, each in singly.items() if not refusal(each)]
        if any(any(singly[at].tracked) for at in wrt) and len(wrt) < len(call.wrt):
            names = listed([call.names[at] for at in call.wrt if at not in wrt])
            who, said = ("reference", self.notes) if self.theirs else ("function", self.warnings)
            said.append(f"the {who} refuses a gradient to {names}, so none was compared: {one_line(error)}")
            self._differentiate(wrt)
        return None

    def allow_for_no_backward(self, wanted: bool, wrt_is_default: bool) -> None:
        """Where nobody can have meant a gradient, none is asked for."""
        if not self.call.wrt:
            return
        if self.theirs and (self.theirs.lacks_backward or (wanted and self.theirs.overwrites_its_graph)):
            self.theirs = self.theirs.again(detached=True)
        ours = self.ours if self.ours.outputs is not None else self.ours.again(self.call.with_wrt(()))
        outputs = ours.outputs or []
        returned = outputs[: len(outputs) - len(ours.fn.written) - len(ours.fn.kept)]
        # It answers in its arguments alone, as an optimizer step does.
        updates = all(any(each is other for other in outputs[len(returned) :]) for each in returned)
        quantised = any(
            each.element_size() == 1 and (each.is_floating_point() or each.dtype == torch.int8)
            for each in filter(torch.is_tensor, (*ours.tensors, *outputs))
        )
        agreed = bool(self.theirs and self.theirs.fn.detached)
        unmeant = not (wanted and returned) or (wrt_is_default and (agreed or updates or quantised))
        if unmeant and (self.ours.lacks_backward or (wanted and self.ours.refuses_backward)):
            self._differentiate([])
        elif wanted and wrt_is_default and not self.ours.fn.loans and self._updates_without_a_backward():
            self.warnings.append(
                "the function works in place and has no backward, and no input requires grad, "
                f"so only the outputs were checked. {SAY_FORWARD_ONLY}"
            )
            self._differentiate([])

    def _updates_without_a_backward(self) -> bool:
        declared = set(self.call.mutates) - set(self.call.pinned)
        return self.ours.overwrites_its_graph or (bool(declared) and self.ours.lacks_backward)

    def name_outputs_without_a_reference_gradient(self) -> None:
        ours, theirs = self.ours.tracked, self.theirs.tracked if self.theirs else []
        left = [f"output {at}" for at, pair in enumerate(zip(ours, theirs)) if pair == (True, False)]
        if left and any(theirs):
            self.warnings.append(
                f"{listed(left)} has a backward in the function and none in the reference, "
                "so no gradient through that was compared"
            )

    def name_state_that_the_backward_updates(self) -> None:
        """State is compared as the forward leaves it."""
        if not (self.theirs and self.ours.fn.kept and (updated := self.ours.updated_by_backward())):
            return
        if names := [self.call.names[at] for at in sorted(updated - self.theirs.updated_by_backward())]:
            self.warnings.append(
                f"the backward updates {listed(names)}, and the reference's does not: not compared. "
                "A checkpointed forward runs twice, and so do its updates"
            )

    def replay_random_numbers(self, seed: int, apart: bool) -> None:
        """A function that draws random numbers against a reference that draws none is simply wrong.

        `apart` sets the reference aside even if the two draw alike.
        """
        if self.op or not (self.theirs or self.ours).draws:
            return
        call, functions = self.call, [each.fn.fn for each in (self.ours, self.theirs) if each]
        seeds = Seeds(seed, call.device, Holdings(functions).generators)
        self.ours = Survey(self.ours.fn.but(seeds=seeds), call)
        self.theirs = self.theirs and self.theirs.again(seeds=seeds)
        for name, each in (("the function", self.ours), ("the reference", self.theirs)):
            if each and each.varies():
                raise Random(name)
        eager = self.ours.fn.but(eager=True)
        self.tapes = Tapes(eager, self.theirs and self.theirs.fn, call)
        # Compiled code has a way of its own to draw.
        uncompiled = self.ours.values
        with suppress(Exception):
            self.ours.outputs = UsersFunction().apply(self.ours.fn, call, own_tensors(call))
        compiled_alike = share_apart(uncompiled, self.ours.values) <= OTHER_DRAWS
        if self.theirs and (apart or not (compiled_alike and self._draw_alike(seeds))):
            self.drawing_otherwise = self.theirs.fn
            self.theirs, self.tapes = None, Tapes(eager, None, call)

    def _draw_alike(self, seeds: Seeds) -> bool:
        """Whether they give the same outputs, or else use up the same stretch of random numbers."""
        assert self.tapes and self.theirs
        call, draws, ends, outputs = self.call, {}, [], []  # type: ignore[var-annotated]
        for survey in (self.ours, self.theirs):
            try:
                with Replay(draws, records=True):
                    outputs.append(UsersFunction().apply(survey.fn.but(eager=True), call, own_tensors(call)))
            except Exception:
                return True
            ends.append({repr(each) for each in generator_states(call.device, seeds.generators)})
        return ends[0] == ends[1] or share_apart(*map(values_of, outputs)) <= OTHER_DRAWS
