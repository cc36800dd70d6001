"""One call of a region under `torch.compile`, judged as a unit against its own eager code.

The eager code is first run on copies under the audit, forward and backward. So each of its ops and Functions
is judged as if nothing were compiled, and a wrong one cannot vouch for the code that was compiled from it.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from harness import torch_private
from harness.auditing import compiled_draws
from harness.auditing.effects import Effects
from harness.auditing.places import Place
from harness.auditing.reach import Reach
from harness.auditing.reading import Worst, address, copied, first_unreadable, twin, unobserved, viewed, worst
from harness.auditing.recorded import call_of, placed
from harness.auditing.schemas import signature
from harness.auditing.state import RandomState, State
from harness.auditing.unit_kernel import UnitKernel, autocast_on, on_own_leaves
from harness.auditing.unit_verdicts import Backward, UnitCall
from harness.auditing.units import Watchers
from harness.auditing.verdicts import Verdict, not_finite, not_judged, proves_nothing
from harness.backends.torch_arrays import to_tensor
from harness.judge.elements import same_bits
from harness.judge.observing import draw_cotangents
from harness.model.errors import listed, one_line
from harness.oracles.native_run import eagerly

_EAGER, _RESULT = "its eager code", "result"
_ACROSS_RANKS = ("torch.nn.parallel", "torch.distributed")


class ReachesOtherRanks(BaseException):
    """Stops a rerun before a collective, which the other ranks would not join."""


def label_of(fn: Any) -> str:
    fn = getattr(fn, "__wrapped__", fn)
    owner = getattr(fn, "__self__", fn)
    name = type(owner).__name__ if isinstance(owner, torch.nn.Module) else getattr(fn, "__name__", "")
    return f"torch.compile({name})"


class CompiledRegion:
    """Made before the step calls `compiled(*args, **kwargs)`; `finish` is called after."""

    def __init__(
        self, watchers: Watchers, place: Place, fn: Any, compile: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self._watchers, self._judge, self._place = watchers, watchers.judge, place
        self._fn, self._compile, self._label = fn, compile, label_of(fn)
        self._arguments = dict(zip(_names(fn, len(args)), args)), dict(kwargs)
        self._grad_enabled = torch.is_grad_enabled()
        self._problem: Verdict | None = None
        self._unit: UnitCall | None = None
        with unobserved():
            self._entry = self._judge.tally.count(place, self._label)
            self._key = signature([args, kwargs]), self._grad_enabled
            self._due = not place.recomputed and self._judge.is_due(self._entry, self._key, custom=True)
        try:
            self._problem = self._run_eagerly() if self._due else None
        except ReachesOtherRanks:
            self._problem = not_judged("it talks to other ranks")
        except Exception as error:
            self._problem = not_judged(f"its eager code raised {one_line(error)}")
        self.effects = Effects(())
        watchers.running.append(self.effects)

    def _reach(self, result: Any = None) -> dict[str, Any]:
        return {_RESULT: result, "": self._arguments[0], "kwargs": self._arguments[1], " ": self._fn}

    def _run_eagerly(self) -> Verdict | None:
        with unobserved():
            found = Reach(self._reach()).tensors.values()
            self._device = next(
                (each.device for each in found if not (each.is_cpu or each.is_meta)), torch.device("cpu")
            )
            self._state = state = State(self._reach(), str(self._device))
            if problem := _obstacle(state.reach):
                return problem
            self._drawn, self._autocast = RandomState(str(self._device)), autocast_on(self._device)
            first = {id(each): (name, each) for name, each in reversed(state.reach.tensors.items())}
            originals = {name: each for name, each in reversed(first.values()) if not first_unreadable(each)}
            copies = {name: twin(each).requires_grad_(each.requires_grad) for name, each in originals.items()}
            self._eager = effects = Effects(copies, state)
        effects.is_rerun = True
        self._watchers.running.append(effects)
        with ExitStack() as stack:
            stack.callback(self._watchers.running.remove, effects)
            stack.enter_context(state.kept())
            # Under checkpointing, what it saves would be counted as the step's.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x))
            with unobserved():
                lent = {name: _like(each, originals[name]) for name, each in copies.items()}
            with eagerly():
                after = self._call(self._fn, originals, lent)
                self._draws = list(effects.draws)
                self._choose(originals, lent, after)
                if effects.trained:
                    return not_judged("it uses a parameter that cannot be found from its code")
                self._pull([after[name] for name in self._outputs])
        with unobserved():
            state.settle()
            self._arrays = {name: copied(each) for name, each in self._inputs.items()}
            return not_finite() if worst(list(self._inputs.values())) == Worst.NAN else None

    def _call(self, fn: Any, originals: dict[str, Any], lent: dict[str, Any]) -> dict[str, torch.Tensor]:
        """All tensors within reach afterwards, by path."""
        substitutes = {id(each): lent[name] for name, each in originals.items()}
        for name, each in lent.items():
            if f"{name}.grad" in lent:
                each.grad = lent[f"{name}.grad"]

        def run() -> dict[str, torch.Tensor]:
            with torch.set_grad_enabled(self._grad_enabled):
                result = fn(*self._arguments[0].values(), **self._arguments[1])
            with unobserved():
                return Reach(self._reach(result)).tensors

        return self._state.rerun(run, substitutes)  # type: ignore[no-any-return]

    def _choose(self, originals: dict[str, Any], lent: dict[str, Any], after: dict[str, Any]) -> None:
        """Its inputs are the tensors that it used. Its outputs are those that it made or wrote to."""
        with unobserved():
            returned = {id(each) for name, each in after.items() if name.startswith(_RESULT)}
            used = [
                name
                for name, each in lent.items()
                if address(each) in self._eager.used or id(each) in returned
            ]
            self._inputs = {name: originals[name] for name in used}
            self._written = [
                name for name in used if not same_bits(viewed(lent[name]), viewed(originals[name]))
            ]
            old = {id(each) for each in (*lent.values(), *self._state.reach.tensors.values())}
            old -= returned | {id(lent[name]) for name in self._written}
            first = {id(each): name for name, each in reversed(after.items()) if id(each) not in old}
            self._outputs = [
                name
                for name, each in after.items()
                if name.startswith(_RESULT) or first.get(id(each)) == name
            ]
            # A region that holds a whole training step has taken its gradients itself.
            self._trains = any(
                each.grad is not lent.get(f"{name}.grad")
                or f"{name}.grad" in self._written
                or name in self._written
                for name, each in lent.items()
                if each.is_leaf and each.requires_grad
            )

    def _pull(self, outputs: Sequence[torch.Tensor]) -> None:
        tracked = [each for each in outputs if each.grad_fn is not None]
        if tracked and not self._trains:
            with unobserved():
                arrays = draw_cotangents(list(map(viewed, tracked)), None, seed=1)
                weights = [to_tensor(g, str(y.device)) for g, y in zip(arrays, tracked) if g is not None]
            # As a step's own backward, it is outside autocast.
            with torch.autocast(self._device.type, enabled=False):
                torch.autograd.backward(tracked, weights)

    def finish(self, ended: bool, result: Any) -> None:
        self._watchers.running.remove(self.effects)
        if not self._due:
            return
        with unobserved():
            if not ended:
                self._problem = self._problem or not_judged("it did not run to its end")
            elif not self._problem:
                self._problem = self._build(Reach(self._reach(result)).tensors)
            verdict = self._settle(self._place, self._of_forward)
            if verdict.outcome.status == "passed":
                self._judge.spend(self._entry, self._key)

    def _build(self, after: dict[str, torch.Tensor]) -> Verdict | None:
        inputs = self._inputs
        if lacking := [name for name in self._outputs if name not in after]:
            return not_judged(f"its eager code gives {listed(lacking)}, which the compiled code does not")
        # The compiled code may write where the eager code does not.
        changed = [name for name, each in inputs.items() if not same_bits(viewed(each), self._arrays[name])]
        self._written = list(dict.fromkeys([*self._written, *changed]))
        self._outputs += [name for name in changed if name in after and name not in self._outputs]
        outputs, buffers = [after[name] for name in self._outputs], list(map(address, inputs.values()))
        if any(buffers.count(address(inputs[name])) > 1 for name in self._written):
            return not_judged("it writes to memory that two of its inputs share")
        if why := first_unreadable(outputs) if outputs else "it gives no tensor":
            return not_judged(why)
        if not any(each.numel() for each in outputs):
            return proves_nothing("its tensors are empty")
        tracked = [each.grad_fn is not None and not self._trains for each in outputs]
        call = call_of(self._label, [list(self._arrays.values())], {}, [""])
        wrt = tuple(at for at, each in enumerate(inputs.values()) if each.requires_grad and any(tracked))
        call = placed(
            replace(call, names=tuple(name.strip(" .") for name in inputs), wrt=wrt), inputs.values()
        )
        me, self._drew = weakref.ref(self), self._drawn.has_moved
        kernel = UnitKernel(_Rerun(me, compiled=True), str(self._device), (), self._autocast)
        precision = self._eager.precision(bool(self._autocast))
        arrays = list(map(copied, outputs))
        self._unit = UnitCall(kernel, call, arrays, _Rerun(me, compiled=False), precision, _EAGER, False)
        self._cotangents = [each if is_tracked else None for each, is_tracked in zip(arrays, tracked)]
        for node in {each.grad_fn for each, is_tracked in zip(outputs, tracked) if is_tracked}:
            node.register_prehook(self._before_backward)  # type: ignore[union-attr]
        return None

    def rerun(self, tensors: list[torch.Tensor], compiled: bool, numbers: Any) -> list[torch.Tensor]:
        fn = self._compile(self._fn) if compiled else partial(compiled_draws.with_numbers, numbers, self._fn)

        def run(leaves: list[torch.Tensor]) -> list[torch.Tensor]:
            if self._drew and numbers is None:
                self._drawn.restore()
            lent = {}
            for at, (name, original) in enumerate(self._inputs.items()):
                leaf = leaves[at].detach().clone() if name in self._written else leaves[at]
                # The compiler's guards must find what they found in the step.
                lent[name] = leaves[at] = _like(leaf, original)
                if name in self._written and not original.is_leaf:
                    lent[name] = lent[name].clone()
            after = self._call(fn, self._inputs, lent)
            return [after[name] if differentiated else after[name].detach() for name in self._outputs]

        differentiated = any(each.requires_grad for each in tensors)
        return on_own_leaves(run, tensors)

    def _of_forward(self, unit: UnitCall) -> Verdict:
        if self.effects.seeds and self._draws:
            # The compiler has a generator of its own. Only a pass shows that its numbers were matched.
            numbers = compiled_draws.numbers(self.effects.seeds, self._draws)
            matched = replace(unit, reference=replace(unit.reference, numbers=numbers))
            if (verdict := matched.of_forward()).outcome.status == "passed":
                unit.reference = matched.reference
                return verdict
            self._problem = not_judged("its random numbers could not be matched with those of its eager code")
            return self._problem
        return unit.of_forward()

    def _before_backward(self, _: Any) -> None:
        if self._unit is None or self._judge.closed:
            return
        with unobserved():
            place = replace(self._place, phase="backward")
            self._entry = self._judge.tally.count(place, self._label)
            self._settle(place, lambda unit: unit.of_backward(Backward(self._cotangents)))
        self._unit = None
        del self._state, self._arrays, self._cotangents, self._inputs, self._arguments, self._eager

    def _settle(self, place: Place, decide: Callable[[UnitCall], Verdict]) -> Verdict:
        if self._problem or not self._unit:
            assert self._problem
            self._judge.record(self._entry, place, self._problem)
            return self._problem
        with self._state.kept():
            verdict = self._judge.verdict(partial(decide, self._unit))
        if verdict.outcome.status == "failed" and len(self._outputs) > 1 and place.phase != "backward":
            names = (f"{at} is {name.strip(' .')}" for at, name in enumerate(self._outputs[:8]))
            verdict.lines.append(f"of its outputs, {', '.join(names)}")
        self._judge.record(self._entry, place, verdict, (place.owner, self._key))
        return verdict


@dataclass(frozen=True, eq=False)
class _Rerun:
    # Weak, or the engine would take all within the region's reach for this function's own parameters.
    region: "weakref.ref[CompiledRegion]"
    compiled: bool
    numbers: Any = None

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        region = self.region()
        assert region is not None
        return region.rerun(list(tensors), self.compiled, self.numbers)


def _obstacle(reach: Reach) -> Verdict | None:
    if reach.iterators:
        return not_judged(f"running it again would advance {listed(reach.iterators)}")
    kinds = (kind for each in reach.modules for kind in type(each).__mro__)
    if wrapper := next((kind for kind in kinds if kind.__module__.startswith(_ACROSS_RANKS)), None):
        return not_judged(f"{wrapper.__name__} is compiled with it, and talks to other ranks")
    why = first_unreadable([each for each in reach.tensors.values() if each.requires_grad])
    return not_judged(why) if why else None


def _like(tensor: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """A leaf over the same memory, of the original's class and with its attributes."""
    leaf: torch.Tensor
    if isinstance(original, torch.nn.Parameter):
        leaf = torch_private.make_subclass(type(original), tensor.detach(), original.requires_grad)
    else:
        leaf = tensor.detach().requires_grad_(original.requires_grad)
    vars(leaf).update(vars(original))
    return leaf


def _names(fn: Any, count: int) -> list[str]:
    owner = getattr(fn := getattr(fn, "__wrapped__", fn), "__self__", fn)
    try:
        parameters = inspect.signature(owner.forward if isinstance(owner, torch.nn.Module) else fn).parameters
    except (TypeError, ValueError):
        parameters = {}  # type: ignore[assignment]
    names = [each.name for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return names + [f"input {at}" for at in range(len(names), count)]
