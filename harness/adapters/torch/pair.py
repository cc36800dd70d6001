"""A function and its reference, each as it must be called for the two to be compared."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch

from harness.adapters.accounting import WAIVE_GRADIENTS
from harness.adapters.outputs import disagreement
from harness.adapters.randomness import Seeds, generator_states
from harness.adapters.torch.attempt import Attempt
from harness.adapters.torch.backend import UsersFunction
from harness.adapters.torch.captures import Captures
from harness.adapters.torch.derived import as_found_each_time, keeps_state
from harness.adapters.torch.effects import with_effects
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.matching import differs, is_weight
from harness.adapters.torch.oracles import OTHER_DRAWS
from harness.adapters.torch.paths import STATE, state_path, value_name
from harness.adapters.torch.probe import Probe, effects_of, share_apart
from harness.adapters.torch.references import adapt_reference, carries_state, with_stored_results
from harness.judge.observing import gradient_name
from harness.model.call import Call
from harness.model.errors import Refusal, UsageError, listed, one_line, users_code
from harness.model.obligations import Ledger
from harness.model.op import Op
from harness.model.tree import slots_in
from harness.oracles import autograd_graph
from harness.oracles.draws import Replay, Tapes
from harness.oracles.native_run import NativeRun, own_tensors
from harness.torch_private import has_accumulation_hooks
from harness.variants.grouping import names_of
from harness.variants.torch_contexts import in_mode


class Random(Exception):
    """The function gives other outputs on each call whatever the seed, so no two runs can be compared."""

    def __init__(self, pair: "Pair") -> None:
        super().__init__("the function")
        self.pair = pair


class Pair:
    """A Probe of each side. `reference` is None without a reference, and for a catalogue op."""

    # Why the function's results cannot be paired with the reference's.
    misnamed: str | None = None
    tapes: Tapes | None = None
    # The reference, if it draws other random numbers than the function and so had to be set aside.
    drawing_otherwise: FlatFunction | None = None
    # Positions of the parameters that the reference has nothing for.
    unmatched: tuple[int, ...] = ()

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self.settings, self.ledger = attempt, attempt.settings, Ledger()
        self.owe = partial(self.ledger.owe, settings=self.settings)
        self.notes: list[str] = []
        self.op = attempt.reference if isinstance(attempt.reference, Op) else None
        candidate, reference, call = self._flat_functions()
        self.candidate = Probe(candidate, call, watched=attempt.reference is None).with_gradients_returned()
        if reference and candidate.forms:
            reference = reference.replace(order=candidate.forms[0])
        self.reference = Probe(reference, call).with_gradients_returned() if reference else None
        if reference and candidate.forms and reference.forms:
            self.misnamed = disagreement(candidate.forms[0], reference.forms[0])

    @property
    def call(self) -> Call:
        return self.candidate.call

    def _flat_functions(self) -> tuple[FlatFunction, FlatFunction | None, Call]:
        """Both sides with the same weights, and with all that they change as further outputs."""
        attempt, call = self._attempt, self._attempt.call
        if self.op and STATE in call.kwargs:
            problem = "a catalogue op cannot be the reference of a module with parameters"
            raise UsageError(f"{problem}: give a module, or a function")
        candidate, reference = (
            as_found_each_time(FlatFunction(attempt.fn, call), call, attempt.training),
            None,
        )
        if attempt.reference is not None and not self.op:
            reference = adapt_reference(attempt.reference, candidate, call)
            reference = as_found_each_time(reference, call, attempt.training)
            if keeps_state(reference, call):
                candidate, reference = (
                    fn.replace(keeps_state=True, forgets=True) for fn in (candidate, reference)
                )
            if carries_state(reference, call):
                note = "the modules keep state in plain attributes, so each call started from the same"
                self.notes.append(note)
                candidate = candidate.replace(forgets=True)
            reference = reference.replace(own_constants=self._own_constants(candidate, reference))
        candidate, reference, call = with_effects(candidate, reference, attempt, self.owe)
        if reference:
            candidate, reference, others = with_stored_results(candidate, reference, call)
            if others:
                self.notes.append(f"not compared, as only the reference stores it so: {listed(others)}")
        return candidate, reference, call

    def _own_constants(self, candidate: FlatFunction, reference: FlatFunction) -> list[str]:
        """Weights and statistics are the function's on both sides. A mask or a table is part of the code."""
        given, own = candidate.captured, reference.captured
        differing = [name for name in own if differs(given[name], own[name])]
        constants = [name for name in differing if not is_weight(given[name], own[name])]
        if constants:
            with in_mode(True, *reference.modules):
                statistics = effects_of(reference, self._attempt.call).changed
            constants = [name for name in constants if state_path(name) not in statistics]
        constants = [name for name in constants if not self.settings.waives(value_name(name))]
        if self._attempt.share_constants:
            reason = "the reference has other values there, and the two agree only once it is given these"
            for name in constants:
                self.owe(value_name(name), "if either will do, load one state_dict into both", reason)
            constants = []
        if taken := [name for name in differing if name not in constants]:
            self.notes.append(f"the reference's weights were taken from the function: {listed(taken)}")
            reference.is_reweighted = True
        return constants

    def choose_gradients(self) -> None:
        """Narrow `call.wrt` to what can be compared. What should have been is owed."""
        call, wanted = self.call, self.settings.wants_gradients
        self._differentiate([at for at in call.wrt if not self.settings.waives(gradient_name(call, at))])
        if wanted:
            self._owe_unreachable_gradients()
            self._leave_out_unmatched_parameters()
        if self._attempt.wrt_is_default:
            self._leave_out_refused_gradients()
        if self.call.wrt:
            self._allow_for_no_backward(wanted, self._attempt.wrt_is_default)
        if wanted and self.reference:
            if not self.reference.fn.detached:
                self._owe_the_references_parameters(self.reference)
            self._owe_outputs_without_a_reference_gradient(self.reference.tracked)

    @property
    def is_step(self) -> bool:
        def only_updates(run: Probe) -> bool:
            updates = len(run.fn.written) + len(run.fn.kept) + len(run.fn.counters)
            return 0 < len(run.outputs or ()) == updates and not any(run.tracked)

        return self.reference is not None and only_updates(self.candidate) and only_updates(self.reference)

    def _differentiate(self, wrt: Sequence[int]) -> None:
        if (call := self.call.with_wrt(wrt)).wrt != self.call.wrt:
            self.candidate = self.candidate.again(call)
            self.reference = self.reference and self.reference.again(call)

    def _owe_unreachable_gradients(self) -> None:
        if strays := self.candidate.strays():
            shapes = listed([tuple(tensor.shape) for tensor in strays])
            reason = f"the function holds tensors that take a gradient, of shape {shapes}, out of reach"
            remedy = "pass them as inputs, or check the module itself"
            self.owe("the gradient to held tensors", remedy, reason)
        for name, captured in self.candidate.fn.captured.items():
            if has_accumulation_hooks(captured.tensor):
                reason = "it runs on the accumulated `.grad`, which a check leaves alone"
                self.owe(f"the hook on {name}", "use `register_hook` for what changes the gradient", reason)

    def _leave_out_unmatched_parameters(self) -> None:
        call, candidate, reference = self.call, self.candidate, self.reference
        lacking = reference.fn.unshared(call) if reference else []
        positions = [at for at in slots_in([call.kwargs[STATE][name] for name in lacking]) if at in call.wrt]
        if not (reference and positions):
            return
        modules = all(isinstance(probe.fn.fn, torch.nn.Module) for probe in (candidate, reference))
        if modules and reference.outputs and share_apart(candidate.values, reference.values) > 0.5:
            raise UsageError(
                f"the reference must have the module's parameters, by name, by value or in order: "
                f"it has none for {listed([call.names[at] for at in positions])}"
            )
        self.unmatched = tuple(positions)
        self._differentiate([at for at in call.wrt if at not in positions])

    def _leave_out_refused_gradients(self) -> None:
        """Not every floating input has a gradient: a loss's class weights have none."""
        probe, call = self.reference or self.candidate, self.call
        if self.op:
            self._differentiate(call.wrt if self.op.differentiable else ())
            return

        def refusal(run: Probe) -> Exception | None:
            # Any other exception from a backward under test is a fault.
            deliberate = self.reference or isinstance(run.backward_error, NotImplementedError)
            return run.error or (run.backward_error if deliberate else None)

        if len(call.wrt) < 2 or not (error := refusal(probe)) or (probe.error and not probe.lacks_backward):
            return
        singly = {at: Probe(probe.fn, call.with_wrt([at]), watched=False) for at in call.wrt}
        refused = [at for at in call.wrt if refusal(singly[at])]
        wrt = [at for at in call.wrt if at not in refused]
        if not (refused and any(any(singly[at].tracked) for at in wrt)):
            return
        refuses = f"refuses a gradient to {names_of(call, refused)}"
        if self.reference:
            self.notes.append(f"the reference {refuses}, so none was compared: {one_line(error)}")
        else:
            reason = f"the function {refuses} ({one_line(error)})"
            for at in refused:
                self.owe(gradient_name(call, at), "set requires_grad on the inputs that take one", reason)
        self._differentiate(wrt)

    def _allow_for_no_backward(self, wanted: bool, by_default: bool) -> None:
        """Where nobody can have meant a gradient, none is asked for."""
        candidate, reference, call = self.candidate, self.reference, self.call
        if reference and (reference.lacks_backward or (wanted and reference.overwrites_its_graph)):
            self.reference = reference = reference.again(detached=True)
        run = candidate if candidate.outputs is not None else candidate.again(call.with_wrt(()))
        outputs = run.outputs or []
        returned = outputs[: len(outputs) - len(run.fn.written) - len(run.fn.kept)]
        # It answers in its arguments alone, as an optimizer step does.
        updates = set(map(id, returned)) <= set(map(id, outputs[len(returned) :]))
        quantised = any(map(_is_quantised, filter(torch.is_tensor, (*run.tensors, *outputs))))
        agreed = bool(reference and reference.fn.detached)
        unmeant = not (wanted and returned) or (by_default and (agreed or updates or quantised))
        # An optimizer step may be written without no_grad, if no input requires grad.
        is_step = by_default and not returned and candidate.overwrites_its_graph
        # Several of PyTorch's ops for lists of parameters, which only optimizers use, have no sound backward.
        nodes = autograd_graph.nodes(candidate.outputs) if by_default else []
        if any("Foreach" in node.name() for node in nodes) and not any(map(autograd_graph.is_custom, nodes)):
            unmeant, is_step = (True, True) if candidate.backward_error else (unmeant, is_step)
        # Nor has anybody meant the gradient that autograd happens to record for a step with state.
        has_state = not returned and len(run.fn.written) > 1
        is_step |= by_default and has_state and not any(map(autograd_graph.is_custom, nodes))
        if unmeant and (candidate.lacks_backward or (wanted and (candidate.refuses_backward or is_step))):
            self._differentiate(())
        elif wanted and by_default and not candidate.fn.substitutions:
            declared = set(call.mutates) - set(call.pinned)
            if candidate.overwrites_its_graph or (declared and candidate.lacks_backward):
                reason = "the function works in place and has no backward, so only the outputs were checked"
                self.ledger.require("gradient", "any gradient", WAIVE_GRADIENTS, reason)
                self._differentiate(())

    def _owe_the_references_parameters(self, reference: Probe) -> None:
        """Those that train in the reference, and are frozen or missing in the function."""
        call, own = self.call, self.candidate.fn.captured
        for name, captured in reference.fn.captured.items():
            if captured.tensor.requires_grad and not own[name].tensor.requires_grad:
                reason = "it takes a gradient in the reference, and gets none in the function"
                for at in slots_in(call.kwargs[STATE][name]):
                    if at not in (*call.wrt, *self.unmatched):
                        self.owe(gradient_name(call, at), "freeze it in the reference too", reason)
        spare = reference.strays()
        # Parameters that were packed into others are checked through those.
        if sum(tensor.numel() for tensor in spare) > sum(call.arrays[at].size for at in self.unmatched):
            names = {id(captured.tensor): captured.name for captured in Captures(reference.fn.fn).tensors}
            reason = "it is a parameter of the reference alone"
            for name in (names.get(id(tensor), "held tensors") for tensor in spare):
                self.owe(f"the gradient to {name}", "give the function that parameter, or freeze it", reason)

    def _owe_outputs_without_a_reference_gradient(self, tracked: list[bool]) -> None:
        fn = self.candidate.fn
        # Nobody has meant a gradient through a step that only updates its arguments, and marks none.
        if self._attempt.wrt_is_default and len(tracked) == len(fn.written) + len(fn.kept):
            return
        for at, sides in enumerate(zip(self.candidate.tracked, tracked)):
            if sides == (True, False) and any(tracked):
                reason = f"output {at} has a backward in the function and none in the reference"
                self.owe(f"the gradient through output {at}", "detach it on both sides or on neither", reason)

    def replay_random_numbers(self) -> None:
        """A function that draws random numbers against a reference that draws none is simply wrong."""
        if self.op or not (self.reference or self.candidate).draws:
            return
        call, functions = self.call, [probe.fn.fn for probe in (self.candidate, self.reference) if probe]
        seeds = Seeds(self.settings.seed, call.device, Captures(functions).generators)
        self.candidate = candidate = Probe(self.candidate.fn.replace(seeds=seeds), call)
        self.reference = reference = self.reference and self.reference.again(seeds=seeds)
        if candidate.varies():
            raise Random(self)
        apart = self._attempt.draws_apart or bool(reference and reference.varies())
        eager = candidate.fn.replace(eager=True)
        self.tapes = Tapes(eager, reference and reference.fn, call)
        # Compiled code has a way of its own to draw.
        uncompiled = candidate.values
        with suppress(Refusal), users_code():
            candidate.outputs = UsersFunction().apply(candidate.fn, call, own_tensors(call))
        compiled_alike = share_apart(uncompiled, candidate.values) <= OTHER_DRAWS
        if reference and (apart or not (compiled_alike and _draw_alike(candidate, reference, seeds))):
            self.drawing_otherwise = reference.fn
            self.reference, self.tapes = None, Tapes(eager, None, call)


def _is_quantised(tensor: torch.Tensor) -> bool:
    return tensor.element_size() == 1 and (tensor.is_floating_point() or tensor.dtype == torch.int8)


def _draw_alike(candidate: Probe, reference: Probe, seeds: Seeds) -> bool:
    """Whether they give the same outputs, or else use up the same stretch of random numbers."""
    call, draws, ends, outputs = candidate.call, {}, [], []  # type: ignore[var-annotated]
    for probe in (candidate, reference):
        if (run := NativeRun(probe.fn, call).run(Replay(draws, records=True))).error:
            return True
        outputs.append(run.values)
        ends.append(set(map(repr, generator_states(call.device, seeds.generators))))
    return ends[0] == ends[1] or share_apart(*outputs) <= OTHER_DRAWS
