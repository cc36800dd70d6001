"""The state that a call starts in. Each rerun starts in it too, and the step gets its own back afterwards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from harness import torch_private
from harness.adapters.randomness import RandomState, generator_states, random_state_kept
from harness.auditing.reach import Reach, Variable, variable_of
from harness.auditing.reading import Span, device_of, memory_of, unobserved
from harness.auditing.schemas import tensors_in
from harness.model.objects import like_tuple

# A tensor that is merely within reach is copied up to this many bytes. Larger ones share a budget.
_SMALL, _BUDGET = 1 << 18, 1 << 27
Snapshot = list[tuple[Variable, Any]]


class State:
    """The variables, generators and memory within reach of `roots`, and any more that `track` is shown."""

    def __init__(self, roots: Mapping[str, Any], device: str | None = None) -> None:
        self.reach, self._settled = Reach(roots), False
        self.device = device or device_of(self.reach.tensors.values())
        self._random, self._undrawn = RandomState(self.device), generator_states(self.device)
        self._initial: Snapshot = [(variable, variable.read()) for variable in self.reach.variables]
        self._tracked: dict[Any, Any] = {}
        self._large: Snapshot = []
        budget = _BUDGET
        for tensor in self.reach.tensors.values():
            if tensor.is_leaf and tensor.requires_grad:
                self._add(id(tensor), tensor, _gradient(tensor))
            elif (memory := memory_of(tensor)) is not None and len(memory) <= max(_SMALL, budget):
                budget -= len(memory)
                self.track(tensor)

    def track(self, value: Any) -> None:
        """A tensor or a generator, just before the call may change it."""
        if not torch.is_tensor(value):
            self._add(id(value), value, variable_of(value))
        elif (memory := memory_of(value)) is not None:
            self._add(("memory", id(value)), value, _contents(value), len(memory) > _SMALL)

    def _add(self, key: Any, value: Any, variable: Variable | None, large: bool = False) -> None:
        if variable and key not in self._tracked:
            self._tracked[key] = value
            # Of two views of one buffer, the one that was read first must be written last.
            (self._large if large else self._initial).insert(0, (variable, variable.read()))
            if large and self._settled:
                self._initial.insert(0, self._large[0])

    def settle(self) -> None:
        """After the forward: of large tensors, keep the old values of only those that it changed."""
        self._initial[:0] = [
            (large, old) for large, old in self._large if not torch.equal(large.read()[0], old[0])
        ]
        self._large, self._settled = [(large, None) for large, _ in self._large], True

    def drawn_from(self) -> RandomState | None:
        """Where the global generators stood, if they have moved since."""
        return self._random if generator_states(self.device) != self._undrawn else None

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Around all reruns."""
        now = _snapshot([*self._initial, *self._large])
        try:
            with random_state_kept([self.device]):
                yield
        finally:
            _restore(now, {})

    def rerun(self, fn: Callable[[], Any], substitutes: Mapping[int, torch.Tensor]) -> Any:
        """`fn()` from the initial state, with other tensors in the place of some, by their ids."""
        _restore(self._initial, substitutes)
        returned = fn()
        if nodes := {output.grad_fn for output in tensors_in(returned)} - {None}:
            # Other reruns may come between this forward and its backward.
            after, passes = _snapshot(self._initial), set()

            def resume(_: Any) -> None:
                if (current := torch_private.current_graph_task_id()) not in passes:
                    passes.add(current)
                    _restore(after, {})

            for node in nodes:
                node.register_prehook(resume)  # type: ignore[union-attr]
        return returned


def _snapshot(earlier: Snapshot) -> Snapshot:
    with unobserved():
        return [(variable, variable.read()) for variable in dict(earlier)]


def _restore(snapshot: Snapshot, substitutes: Mapping[int, torch.Tensor]) -> None:
    def substituted(value: Any) -> Any:
        if not isinstance(value, tuple):
            return substitutes.get(id(value), value)
        parts = list(map(substituted, value))
        return value if all(new is old for new, old in zip(parts, value)) else like_tuple(value, parts)

    with unobserved():
        for variable, value in snapshot:
            variable.write(substituted(value) if substitutes else value)


def _contents(tensor: torch.Tensor) -> Variable:
    """Its bytes, and its version: autograd refuses a saved tensor that seems to have been written to."""
    span, counts = Span(tensor), not tensor.is_inference()

    def read() -> list[Any]:
        contents = tensor.new_empty(0, dtype=torch.uint8) if (now := span.memory()) is None else now.clone()
        return [contents, counts and torch_private.version_of(tensor)]

    def write(saved: Sequence[Any]) -> None:
        if len(saved[0]) and (now := span.memory()) is not None and not torch.equal(now, saved[0]):
            now.copy_(saved[0])
        if counts:
            torch_private.set_version_counters([tensor], [saved[1]])

    return Variable(read, write)


def _gradient(leaf: torch.Tensor) -> Variable:
    return Variable(lambda: [leaf.grad], lambda saved: setattr(leaf, "grad", saved[0]))
