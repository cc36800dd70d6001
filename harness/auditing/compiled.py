"""One call of a region under `torch.compile`, judged as a whole against its own eager code.

The eager code is first run on copies under the audit, forward and backward. So each of its ops and Functions
is judged as if nothing were compiled, and a wrong one cannot vouch for the code that was compiled from it.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from harness import torch_private
from harness.adapters.signatures import positional_names
from harness.auditing import compiled_draws
from harness.auditing.custom_kernel import CustomKernel, autocast_on, on_own_leaves
from harness.auditing.custom_verdicts import Backward, CustomCall, Decide, settle
from harness.auditing.effects import Effects
from harness.auditing.reach import Reach
from harness.auditing.reading import Worst, address, copied, first_unreadable, twin, unobserved, viewed, worst
from harness.auditing.recorded import Rerun, call_of
from harness.auditing.schemas import signature
from harness.auditing.state import State
from harness.auditing.tally import CountedCall
from harness.auditing.verdicts import EMPTY, Verdict, not_finite, not_judged, proves_nothing
from harness.auditing.watchers import IN_A_GRAPH, Watchers
from harness.backends.torch_arrays import to_tensor
from harness.judge.elements import same_bits
from harness.judge.observing import draw_cotangents
from harness.model.errors import listed, one_line
from harness.oracles.native_run import eagerly

_RESULT = "result"
_OTHER_NUMBERS = "its random numbers could not be matched with those of its eager code"
_ACROSS_RANKS = ("torch.nn.parallel", "torch.distributed")
# Tensors by the paths that lead to them from the region's code, arguments and result.
ByPath = dict[str, torch.Tensor]


class ReachesOtherRanks(BaseException):
    """Stops a rerun before a collective, which the other ranks would not join."""


class CompiledRegion:
    """Made before the step calls `compiled(*args, **kwargs)`; `finish` is called after."""

    def __init__(
        self, watchers: Watchers, fn: Any, compile: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self._watchers, self._scheduler, self._fn, self._compile = watchers, watchers.scheduler, fn, compile
        source = getattr(fn, "__wrapped__", fn)
        if isinstance(module := getattr(source, "__self__", source), torch.nn.Module):
            source, name = module, type(module).__name__
        else:
            name = getattr(source, "__name__", "")
        self._args, self._kwargs = dict(zip(positional_names(len(args), source), args)), dict(kwargs)
        self._grad_enabled, site = torch.is_grad_enabled(), self._scheduler.sites.here(node_ahead=True)
        with unobserved():
            form = signature([args, kwargs]), self._grad_enabled
            self._counted = self._scheduler.count(site, f"torch.compile({name})", form)
            self._due = not site.recomputed and self._scheduler.is_due(self._counted, custom=True)
        # The call for the engine, or why it cannot be judged.
        self._call: CustomCall | Verdict | None
        try:
            self._call = self._run_eagerly() if self._due else None
        except ReachesOtherRanks:
            self._call = not_judged("it talks to other ranks")
        except Exception as error:
            self._call = not_judged(f"its eager code raised {one_line(error)}")
        self._effects = Effects(())
        # From its second call on it would capture a graph, which it cannot do in the thread that judges it.
        graphed = (getattr(compile, "compiler_config", None) or {}).get("triton.cudagraphs")
        if graphed and self._due and not self._call and self._state.device != "cpu":
            self._effects.obstacle = IN_A_GRAPH
        watchers.running.append(self._effects)

    def _roots(self, result: Any = None) -> dict[str, Any]:
        return {_RESULT: result, "": self._args, "kwargs": self._kwargs, " ": self._fn}

    def _run_eagerly(self) -> Verdict | None:
        with unobserved():
            self._state = state = State(self._roots())
            if why := _obstacle(state.reach):
                return not_judged(why)
            self._autocast = autocast_on(state.device)
            found = {path: state.reach.tensors[path] for path in state.reach.nearest_paths.values()}
            originals = {path: tensor for path, tensor in found.items() if not first_unreadable(tensor)}
            copies = {path: _like(twin(tensor), tensor) for path, tensor in originals.items()}
            self._eager = effects = Effects(copies, state)
        effects.is_rerun = True
        self._watchers.running.append(effects)
        with ExitStack() as stack:
            stack.callback(self._watchers.running.remove, effects)
            stack.enter_context(state.kept())
            # Under checkpointing, what it saves would be counted as the step's.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x))
            stack.enter_context(eagerly())
            after = self._run(self._fn, originals, copies)
            self._draws = list(effects.draws)
            with unobserved():
                self._choose(originals, copies, after)
            if effects.trained:
                return not_judged("it uses a parameter that cannot be found from its code")
            self._run_backward([after[path] for path in self._outputs if after[path].grad_fn is not None])
        with unobserved():
            state.settle()
            self._arrays = {path: copied(tensor) for path, tensor in self._inputs.items()}
            return not_finite() if worst(list(self._inputs.values())) == Worst.NAN else None

    def _run(self, fn: Any, originals: ByPath, copies: ByPath) -> ByPath:
        """With the copies in the place of the originals. It gives all tensors within reach afterwards."""
        for path, tensor in copies.items():
            if f"{path}.grad" in copies:
                tensor.grad = copies[f"{path}.grad"]

        def run() -> ByPath:
            with torch.set_grad_enabled(self._grad_enabled):
                result = fn(*self._args.values(), **self._kwargs)
            with unobserved():
                return Reach(self._roots(result)).tensors

        return self._state.rerun(run, {id(tensor): copies[path] for path, tensor in originals.items()})

    def _choose(self, originals: ByPath, copies: ByPath, after: ByPath) -> None:
        """Its inputs are the tensors that it used. Its outputs are those that it made or wrote to."""
        returned = {id(tensor) for path, tensor in after.items() if path.startswith(_RESULT)}
        used = [path for path, x in copies.items() if address(x) in self._eager.used or id(x) in returned]
        self._inputs = {path: originals[path] for path in used}
        self._written = {
            path for path in used if not same_bits(viewed(copies[path]), viewed(originals[path]))
        }
        old = set(map(id, (*copies.values(), *self._state.reach.tensors.values())))
        old -= returned | {id(copies[path]) for path in self._written}
        first = {id(tensor): path for path, tensor in reversed(after.items()) if id(tensor) not in old}
        self._outputs = [
            path for path, y in after.items() if path.startswith(_RESULT) or first.get(id(y)) == path
        ]
        # A region that holds a whole training step has taken its gradients itself.
        self._trains = any(
            leaf.grad is not copies.get(f"{path}.grad") or {path, f"{path}.grad"} & self._written
            for path, leaf in copies.items()
            if leaf.is_leaf and leaf.requires_grad
        )

    def _run_backward(self, outputs: Sequence[torch.Tensor]) -> None:
        if outputs and not self._trains:
            with unobserved():
                arrays = draw_cotangents(list(map(viewed, outputs)), None, seed=1)
                cotangents = [to_tensor(g, str(y.device)) for g, y in zip(arrays, outputs) if g is not None]
            # As a step's own backward, it is outside autocast.
            with torch.autocast(torch.device(self._state.device).type, enabled=False):
                torch.autograd.backward(outputs, cotangents)

    def finish(self, ended: bool, result: Any) -> None:
        self._watchers.running.remove(self._effects)
        if not self._due:
            return
        with unobserved():
            if not self._call:
                why = self._effects.obstacle if ended else "it did not run to its end"
                self._call = not_judged(why) if why else self._build(result)
            if self._settle(self._counted, self._of_forward).passed:
                self._scheduler.spend(self._counted)

    def _build(self, result: Any) -> CustomCall | Verdict:
        inputs, after = self._inputs, Reach(self._roots(result)).tensors
        if lacking := [path for path in self._outputs if path not in after]:
            return not_judged(f"its eager code gives {listed(lacking)}, which the compiled code does not")
        # The compiled code may write where the eager code does not.
        changed = [path for path, x in inputs.items() if not same_bits(viewed(x), self._arrays[path])]
        self._written.update(changed)
        self._outputs += [path for path in changed if path in after and path not in self._outputs]
        outputs, buffers = [after[path] for path in self._outputs], list(map(address, inputs.values()))
        if any(buffers.count(address(inputs[path])) > 1 for path in self._written):
            return not_judged("it writes to memory that two of its inputs share")
        if why := first_unreadable(outputs) if outputs else "it gives no tensor":
            return not_judged(why)
        if not any(output.numel() for output in outputs):
            return proves_nothing(EMPTY)
        arrays, nodes = list(map(copied, outputs)), [None if self._trains else y.grad_fn for y in outputs]
        self._cotangents = [array if node else None for array, node in zip(arrays, nodes)]
        for node in filter(None, set(nodes)):
            node.register_prehook(self._before_backward)
        call = call_of(self._counted.entry.op, [list(self._arrays.values())], {}, [""])
        wrt = tuple(at for at, x in enumerate(inputs.values()) if x.requires_grad and any(nodes))
        call = replace(call, names=tuple(path.strip(" .") for path in inputs), wrt=wrt)
        state, self._drew = self._state, self._state.drawn_from()
        compiled, eager = (partial(_rerun, weakref.ref(self), compiled=flag) for flag in (True, False))
        kernel = CustomKernel(compiled, state.device, (), self._autocast)
        call = Rerun.beside(list(inputs.values())).placed(call)
        return CustomCall(kernel, call, arrays, eager, state, self._eager, "its eager code")

    def rerun(self, tensors: list[torch.Tensor], compiled: bool, numbers: Any) -> list[torch.Tensor]:
        fn = self._compile(self._fn) if compiled else self._fn
        differentiated = any(tensor.requires_grad for tensor in tensors)

        def drawing(*args: Any, **kwargs: Any) -> Any:
            with nullcontext() if numbers is None else compiled_draws.Drawing(numbers):
                return fn(*args, **kwargs)

        def run(leaves: list[torch.Tensor]) -> list[torch.Tensor]:
            if self._drew and numbers is None:
                self._drew.restore()
            copies = {}
            for at, (path, original) in enumerate(self._inputs.items()):
                is_written = path in self._written
                # The compiler's guards must find what they found in the step.
                leaves[at] = _like(leaves[at].detach().clone() if is_written else leaves[at], original)
                copies[path] = leaves[at].clone() if is_written and not original.is_leaf else leaves[at]
            after = self._run(drawing, self._inputs, copies)
            return [after[path] if differentiated else after[path].detach() for path in self._outputs]

        return on_own_leaves(run, tensors)

    def _of_forward(self, call: CustomCall) -> Verdict:
        if self._effects.seeds and self._draws:
            # The compiler has a generator of its own. Only a pass shows that its numbers were matched.
            numbers = compiled_draws.numbers(self._effects.seeds, self._draws)
            call.reference = partial(call.reference, numbers=numbers)
            if not (verdict := call.of_forward()).passed:
                verdict = self._call = not_judged(_OTHER_NUMBERS)
            return verdict
        if (verdict := call.of_forward()).failed and len(self._outputs) > 1:
            names = (f"{at} is {path.strip(' .')}" for at, path in enumerate(self._outputs[:8]))
            return verdict.remarking(f"of its outputs, {', '.join(names)}")
        return verdict

    def _before_backward(self, _: Any) -> None:
        if self._call is None or self._scheduler.closed or self._watchers.met_a_capture():
            return
        with unobserved():
            entry, site, form = self._counted
            counted = self._scheduler.count(site.in_backward, entry.op, form)
            self._settle(counted, lambda call: call.of_backward(Backward(self._cotangents)))
        self._call = None
        del self._state, self._arrays, self._cotangents, self._inputs, self._args, self._kwargs, self._eager

    def _settle(self, counted: CountedCall, decide: Decide) -> Verdict:
        assert self._call
        return settle(self._scheduler, self._call, counted, decide, (counted.site.owner, counted.signature))


def _rerun(region: Callable[[], Any], tensors: Any, *, compiled: bool, numbers: Any = None) -> Any:
    """`region` is weak, or the engine would take all within its reach for this function's own parameters."""
    return region().rerun(list(tensors), compiled, numbers)


def _obstacle(reach: Reach) -> str | None:
    if reach.iterators:
        return f"running it again would advance {listed(reach.iterators)}"
    kinds = (kind for module in reach.modules for kind in type(module).__mro__)
    if wrapper := next((kind for kind in kinds if kind.__module__.startswith(_ACROSS_RANKS)), None):
        return f"{wrapper.__name__} is compiled with it, and talks to other ranks"
    return first_unreadable([tensor for tensor in reach.tensors.values() if tensor.requires_grad])


def _like(tensor: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """A leaf over the same memory, of the original's class and with its attributes."""
    leaf: torch.Tensor
    if isinstance(original, torch.nn.Parameter):
        leaf = torch_private.make_subclass(type(original), tensor.detach(), original.requires_grad)
    else:
        leaf = tensor.detach().requires_grad_(original.requires_grad)
    vars(leaf).update(vars(original))
    return leaf
