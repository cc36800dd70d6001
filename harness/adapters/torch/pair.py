"""A function and its reference, each as it must be called for the two to be compared."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch

from harness.adapters.accounting import WAIVE_GRADIENTS
from harness.adapters.outputs import disagreement
from harness.adapters.randomness import Seeds, generator_states
from harness.adapters.torch.attributes import with_stored_results
from harness.adapters.torch.backend import UsersFunction
from harness.adapters.torch.captures import Captures
from harness.adapters.torch.effects import with_effects
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.matching import differing, is_weight
from harness.adapters.torch.oracles import OTHER_DRAWS
from harness.adapters.torch.paths import STATE, positions_by_path, state_path, value_name
from harness.adapters.torch.probe import Probe, effects_of, share_apart
from harness.adapters.torch.references import adapt_reference, carries_state, unshared
from harness.adapters.torch.whole_step import changed_by_backward
from harness.judge.observing import gradient_name
from harness.model.call import Call
from harness.model.errors import Refusal, UsageError, listed, one_line, users_code
from harness.model.obligations import Ledger
from harness.model.op import Op
from harness.model.settings import Settings
from harness.model.tree import slots_in
from harness.oracles.draws import Replay, Tapes
from harness.oracles.native_run import NativeRun, own_tensors
from harness.torch_private import has_accumulation_hooks
from harness.variants.grouping import names_of
from harness.variants.torch_contexts import in_mode

SAY_FORWARD_ONLY = 'If that is intended, say so with skip=["gradient"]'


class Random(Exception):
    """The function gives other outputs on each call whatever the seed, so no two runs can be compared."""

    def __init__(self, pair: "Pair") -> None:
        super().__init__("the function")
        self.pair = pair


class Pair:
    """`reference` is None without a reference, and for a catalogue op."""

    # Why the function's results cannot be paired with the reference's.
    misnamed: str | None = None

    def __init__(
        self,
        fn: Any,
        call: Call,
        given: Any,
        settings: Settings,
        share_constants: bool,
        writing: Sequence[Call],
    ) -> None:
        """With `share_constants`, the reference gives up even its constants for the function's."""
        self.settings, self.ledger = settings, Ledger()
        self.notes: list[str] = []
        self.op = given if isinstance(given, Op) else None
        if self.op and STATE in call.kwargs:
            raise UsageError(
                "a catalogue op cannot be the reference of a module with parameters: "
                "give a module, or a function"
            )
        candidate = FlatFunction(fn, call)
        reference = None if given is None or self.op else adapt_reference(given, candidate, call)
        if reference and carries_state(reference, call):
            self.notes.append(
                "the modules keep state in plain attributes, so each call started from the same"
            )
            candidate = candidate.replace(forgets=True)
        reference = reference and self._keeping_its_constants(candidate, reference, call, share_constants)
        candidate, reference, call = with_effects(
            candidate, reference, call, given is None, settings, self.owe, writing
        )
        if reference:
            candidate, reference, others = with_stored_results(candidate, reference, call)
            if others:
                self.notes.append(f"not compared, as only the reference stores it so: {listed(others)}")
        self.candidate = Probe(candidate, call, watched=given is None).with_gradients_returned()
        if reference and candidate.forms:
            reference = reference.replace(form=candidate.forms[0])
        self.reference = Probe(reference, call).with_gradients_returned() if reference else None
        if reference and candidate.forms and reference.forms:
            self.misnamed = disagreement(candidate.forms[0], reference.forms[0])
        self.tapes: Tapes | None = None
        # The reference, if it draws other random numbers than the function and so had to be set aside.
        self.drawing_otherwise: FlatFunction | None = None
        # Positions of the parameters that the reference has nothing for.
        self.unmatched: tuple[int, ...] = ()

    def owe(self, subject: str, remedy: str, reason: str, key: Hashable = None) -> None:
        self.ledger.owe(subject, remedy, reason, self.settings, key)

    def _keeping_its_constants(
        self, candidate: FlatFunction, reference: FlatFunction, call: Call, share_constants: bool
    ) -> FlatFunction:
        """Weights and statistics are the function's on both sides. A mask or a table is part of the code."""
        own = {name: each[0] for name, each in candidate.substitutions.items()}
        taken = differing(own, reference.substitutions)
        constants = [name for name in taken if not is_weight(own[name], reference.substitutions[name][0])]
        if constants:
            with in_mode(True, *reference.modules):
                effects = effects_of(reference, call)
            constants = [name for name in constants if state_path(name) not in effects.changed]
        constants = [name for name in constants if not self.settings.waives(value_name(name))]
        for name in constants if share_constants else ():
            reason = "the reference has other values there, and the two agree only once it is given these"
            self.owe(value_name(name), "if either will do, load one state_dict into both", reason)
        if taken := [name for name in taken if share_constants or name not in constants]:
            self.notes.append(f"the reference's weights were taken from the function: {listed(taken)}")
        return reference if share_constants else reference.replace(own_constants=constants)

    @property
    def call(self) -> Call:
        return self.candidate.call

    def _differentiate(self, wrt: list[int]) -> None:
        if (call := self.call.with_wrt(wrt)).wrt != self.call.wrt:
            self.candidate, self.reference = (
                self.candidate.again(call),
                self.reference and self.reference.again(call),
            )

    def leave_out_unreachable_parameters(self) -> None:
        call = self.call
        if strays := self.candidate.strays():
            shapes = listed([tuple(each.shape) for each in strays])
            reason = f"the function holds tensors that take a gradient, of shape {shapes}, out of reach"
            self.owe(
                "the gradient to held tensors", "pass them as inputs, or check the module itself", reason
            )
        for name, (captured, *_) in self.candidate.fn.substitutions.items():
            if has_accumulation_hooks(captured.tensor):
                subject, reason = (
                    f"the hook on {name}",
                    "it runs on the accumulated `.grad`, which a check leaves alone",
                )
                self.owe(subject, "use `register_hook` for what changes the gradient", reason)
        if not (self.reference and (lacking := unshared(self.reference.fn, call))):
            return
        positions = [at for at in slots_in([call.kwargs[STATE][name] for name in lacking]) if at in call.wrt]
        if not positions:
            return
        names = listed([call.names[at] for at in positions])
        modules = all(isinstance(each.fn.fn, torch.nn.Module) for each in (self.candidate, self.reference))
        if (
            modules
            and self.reference.outputs
            and share_apart(self.candidate.values, self.reference.values) > 0.5
        ):
            raise UsageError(
                f"the reference must have the module's parameters, by name, by value or in order: "
                f"it has none for {names}"
            )
        self.unmatched = tuple(positions)
        self._differentiate([at for at in call.wrt if at not in positions])

    def leave_out_waived_gradients(self) -> None:
        call = self.call
        self._differentiate([at for at in call.wrt if not self.settings.waives(gradient_name(call, at))])

    def owe_the_references_parameters(self) -> None:
        """Those that train in the reference, and are frozen or missing in the function."""
        if self.reference is None or self.reference.fn.detached:
            return
        call, reference = self.call, self.reference
        for name, (captured, *_) in reference.fn.substitutions.items():
            for at in slots_in(call.kwargs[STATE][name]) if captured.tensor.requires_grad else ():
                if (
                    at not in (*call.wrt, *self.unmatched)
                    and not self.candidate.fn.substitutions[name][0].tensor.requires_grad
                ):
                    reason = "it takes a gradient in the reference, and gets none in the function"
                    self.owe(gradient_name(call, at), "freeze it in the reference too", reason)
        spare = reference.strays()
        # Parameters that were packed into others are checked through those.
        if sum(each.numel() for each in spare) > sum(call.arrays[at].size for at in self.unmatched):
            names = {id(each.tensor): each.name for each in Captures(reference.fn.fn).tensors}
            for each in spare:
                reason = "it is a parameter of the reference alone"
                name = names.get(id(each), "held tensors")
                self.owe(f"the gradient to {name}", "give the function that parameter, or freeze it", reason)

    def choose_gradients(self) -> None:
        """Of all floating inputs, those that may have a gradient. A loss's class weights may not."""
        if self.op:
            return self._differentiate(list(self.call.wrt) if self.op.differentiable else [])
        probe, call = self.reference or self.candidate, self.call

        def refusal(each: Probe) -> Exception | None:
            # Any other exception from a backward under test is a fault.
            deliberate = self.reference or isinstance(each.backward_error, NotImplementedError)
            return each.error or (each.backward_error if deliberate else None)

        if len(call.wrt) < 2 or not (error := refusal(probe)):
            return None
        if probe.error and not probe.lacks_backward:
            return None
        singly = {at: Probe(probe.fn, call.with_wrt([at]), watched=False) for at in call.wrt}
        wrt = [at for at, each in singly.items() if not refusal(each)]
        if any(any(singly[at].tracked) for at in wrt) and len(wrt) < len(call.wrt):
            refused = [at for at in call.wrt if at not in wrt]
            if self.reference:
                self.notes.append(
                    f"the reference refuses a gradient to {names_of(call, refused)}, "
                    f"so none was compared: {one_line(error)}"
                )
            for at in refused if not self.reference else ():
                reason = f"the function refuses a gradient to {names_of(call, refused)} ({one_line(error)})"
                self.owe(gradient_name(call, at), "set requires_grad on the inputs that take one", reason)
            self._differentiate(wrt)
        return None

    def allow_for_no_backward(self, wanted: bool, wrt_is_default: bool) -> None:
        """Where nobody can have meant a gradient, none is asked for."""
        if not self.call.wrt:
            return
        if self.reference and (
            self.reference.lacks_backward or (wanted and self.reference.overwrites_its_graph)
        ):
            self.reference = self.reference.again(detached=True)
        candidate = (
            self.candidate
            if self.candidate.outputs is not None
            else self.candidate.again(self.call.with_wrt(()))
        )
        outputs = candidate.outputs or []
        returned = outputs[: len(outputs) - len(candidate.fn.written) - len(candidate.fn.kept)]
        # It answers in its arguments alone, as an optimizer step does.
        updates = all(any(each is other for other in outputs[len(returned) :]) for each in returned)
        quantised = any(
            each.element_size() == 1 and (each.is_floating_point() or each.dtype == torch.int8)
            for each in filter(torch.is_tensor, (*candidate.tensors, *outputs))
        )
        agreed = bool(self.reference and self.reference.fn.detached)
        unmeant = not (wanted and returned) or (wrt_is_default and (agreed or updates or quantised))
        # An optimizer step may be written without no_grad, if no input requires grad.
        is_step = wrt_is_default and not returned and self.candidate.overwrites_its_graph
        if unmeant and (
            self.candidate.lacks_backward or (wanted and (self.candidate.refuses_backward or is_step))
        ):
            self._differentiate([])
        elif (
            wanted
            and wrt_is_default
            and not self.candidate.fn.substitutions
            and self._updates_without_a_backward()
        ):
            reason = "the function works in place and has no backward, so only the outputs were checked"
            self.ledger.require("gradient", "any gradient", WAIVE_GRADIENTS, reason)
            self._differentiate([])

    def _updates_without_a_backward(self) -> bool:
        declared = set(self.call.mutates) - set(self.call.pinned)
        return self.candidate.overwrites_its_graph or (bool(declared) and self.candidate.lacks_backward)

    def owe_outputs_without_a_reference_gradient(self) -> None:
        candidate, reference = self.candidate.tracked, self.reference.tracked if self.reference else []
        for at, pair in enumerate(zip(candidate, reference)):
            if pair == (True, False) and any(reference):
                reason = f"output {at} has a backward in the function and none in the reference"
                self.owe(f"the gradient through output {at}", "detach it on both sides or on neither", reason)

    def state_that_a_backward_changes(self) -> list[str]:
        """Paths of what must be compared after a whole step. What cannot be is owed."""
        call, candidate, reference = self.call, self.candidate, self.reference
        if not (set(call.mutates) - set(call.wrt) and any(candidate.tracked)):
            return []
        positions = positions_by_path(call)
        paths = [
            path
            for path, at in positions.items()
            if at in call.mutates
            and at not in call.wrt
            and not self.settings.waives(value_name(call.names[at]))
        ]
        changed = changed_by_backward(candidate.fn, call, paths)
        compared = {*candidate.fn.kept, *(reference or candidate).fn.written}
        if reference and not reference.fn.detached:
            lacking = set(map(state_path, (*unshared(reference.fn, call), *reference.fn.own_constants)))
            other = [path for path in changed_by_backward(reference.fn, call, paths) if path not in lacking]
            changed = list(dict.fromkeys([*changed, *other]))
            compared |= {*other, *map(state_path, reference.fn.substitutions)}
        for path in (each for each in changed if each not in compared and (reference or self.op)):
            reason = "the function's backward updates it, and the reference's does not"
            self.owe(value_name(call.names[positions[path]]), "give a reference that updates it too", reason)
        return [path for path in changed if path in compared and not self.op]

    def replay_random_numbers(self, seed: int, apart: bool) -> None:
        """A function that draws random numbers against a reference that draws none is simply wrong.

        `apart` sets the reference aside even if the two draw alike.
        """
        if self.op or not (self.reference or self.candidate).draws:
            return
        call, functions = self.call, [each.fn.fn for each in (self.candidate, self.reference) if each]
        seeds = Seeds(seed, call.device, Captures(functions).generators)
        self.candidate = Probe(self.candidate.fn.replace(seeds=seeds), call)
        self.reference = self.reference and self.reference.again(seeds=seeds)
        if self.candidate.varies():
            raise Random(self)
        apart = apart or bool(self.reference and self.reference.varies())
        eager = self.candidate.fn.replace(eager=True)
        self.tapes = Tapes(eager, self.reference and self.reference.fn, call)
        # Compiled code has a way of its own to draw.
        uncompiled = self.candidate.values
        with suppress(Refusal), users_code():
            self.candidate.outputs = UsersFunction().apply(self.candidate.fn, call, own_tensors(call))
        compiled_alike = share_apart(uncompiled, self.candidate.values) <= OTHER_DRAWS
        if self.reference and (apart or not (compiled_alike and self._draw_alike(seeds))):
            self.drawing_otherwise = self.reference.fn
            self.reference, self.tapes = None, Tapes(eager, None, call)

    def _draw_alike(self, seeds: Seeds) -> bool:
        """Whether they give the same outputs, or else use up the same stretch of random numbers."""
        assert self.tapes and self.reference
        call, draws, ends, outputs = self.call, {}, [], []  # type: ignore[var-annotated]
        for probe in (self.candidate, self.reference):
            if (run := NativeRun(probe.fn, call).run(Replay(draws, records=True))).error:
                return True
            outputs.append(run.values)
            ends.append({repr(each) for each in generator_states(call.device, seeds.generators)})
        return ends[0] == ends[1] or share_apart(*outputs) <= OTHER_DRAWS
