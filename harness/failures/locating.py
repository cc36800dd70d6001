"""Where two runs first part: the earliest module whose output differs, or the latest whose gradient does.

Both runs note the first input and output of each module call, and the gradients to those.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from harness import torch_private
from harness.judge.taped import Compared, array_of, held_in, judge
from harness.model.errors import listed
from harness.model.tree import require_shallow
from harness.oracles.tape import Mark, Tape, is_plain
from harness.oracles.tape_replay import replay

_MOST_ROWS = 256


@dataclass(eq=False)
class Point:
    """A tensor that enters or leaves a module. Its values are whatever the trace's `keep` makes of them."""

    module: Any
    is_output: bool
    # The modules that were running, outermost first.
    within: tuple[Any, ...]
    value: Any
    # Whether it was made in grad mode, so that no gradient means a zero one.
    tracked: bool
    gradient: Any = None
    # Counts up as the backward reaches tensors. Points that share it are one tensor.
    reached: int = -1


class Trace:
    def __init__(self, keep: Callable[[torch.Tensor], Any]) -> None:
        self.points: list[Point] = []
        # The outputs of the calls that checkpointing repeats in the backward.
        self.recomputed: list[Point] = []
        self._keep, self._clock = keep, count()
        self._running: list[torch.nn.Module] = []
        self._sharing: dict[tuple[Any, int], list[Point]] = {}

    def enter(self, module: torch.nn.Module, args: Any) -> None:
        self._note(module, False, args)
        self._running.append(module)

    def leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if self._running[-1:] == [module]:
            self._running.pop()
            self._note(module, True, output)

    def _note(self, module: torch.nn.Module, is_output: bool, value: Any) -> None:
        require_shallow(value, f"{'the result' if is_output else 'an argument'} of {type(module).__name__}")
        tensors = filter(torch.is_tensor, torch_private.tree_leaves(value))
        tensor = next((x for x in tensors if x.is_floating_point() and x.numel() and is_plain(x)), None)
        if tensor is None:
            return
        if torch_private.current_graph_task_id() != -1:
            self.recomputed += [Point(module, True, (), self._keep(tensor), False)] if is_output else []
            return
        point = Point(module, is_output, tuple(self._running), self._keep(tensor), torch.is_grad_enabled())
        self.points.append(point)
        if tensor.grad_fn is None:
            point.tracked &= not tensor.requires_grad
        elif sharing := self._sharing.get(edge := (tensor.grad_fn, tensor.output_nr)):
            sharing.append(point)
        else:
            tensor.register_hook(
                partial(_reach, self._sharing.setdefault(edge, [point]), self._keep, self._clock)
            )

    @contextmanager
    def of_every_module(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self.enter),
            register_module_forward_hook(self.leave, always_call=True),
        ):
            yield


def _reach(points: list[Point], keep: Callable[[Any], Any], clock: Iterator[int], gradient: Any) -> None:
    if gradient is not None:
        kept, now = keep(gradient), next(clock)
        for point in points:
            point.gradient, point.reached = kept, now


class Named(Protocol):
    @property
    def name(self) -> str:
        """As `named_modules` has it in the candidate."""

    @property
    def kind(self) -> str:
        """Its class."""


class Place(NamedTuple):
    # None for code outside any module.
    module: "Named | None"
    words: str
    is_forward: bool = False


@dataclass
class Locator:
    tape: Tape
    roundoff: float
    # The reference's points hold marks on the tape, and the candidate's tensors.
    reference: Sequence[Point]
    candidate: Sequence[Point]
    # One for each module of either side and its counterpart.
    names: Mapping[Any, Named]
    # Whether the gradient to some module's output was compared, and agreed.
    gradients_agreed: bool = False
    _values: dict[Mark, torch.Tensor] = field(default_factory=dict)

    def place(
        self, wrong: Sequence[Mark], owners: Collection[Named] = (), recomputed: Sequence[Point] = ()
    ) -> Place | None:
        """`wrong` are the results that differ, and `owners` the modules whose parameters' gradients do."""
        relevant = {0, *self.tape.leading_to(wrong)}
        points = [at for at in self.reference if at.module in self.names and at.value.position in relevant]
        marks = [mark for at in points for mark in (at.value, at.gradient) if mark]
        self._values = {marks[at]: value.float() for at, value in replay(self.tape, marks, None)}
        theirs: dict[tuple[Named | None, bool], list[Point]] = {}
        for point in self.candidate:
            theirs.setdefault((self.names.get(point.module), point.is_output), []).append(point)
        forward, backward = {}, {}
        for point in points:
            value, gradient = self._aligned(
                point, theirs.get((self.names[point.module], point.is_output), [])
            )
            if value is not None:
                forward[point] = self._compared(point.value, value, self._unread(point))
            if gradient is not None:
                backward[point] = gradient
        place = self._in_the_forward(forward) or self._in_recomputing(recomputed)
        return place or self._in_the_backward(backward, owners)

    def _in_recomputing(self, recomputed: Sequence[Point]) -> Place | None:
        for again in (point for point in recomputed if point.module in self.names):
            firsts = [at.value for at in self.candidate if at.module == again.module and at.is_output]
            value = again.value.double().nan_to_num(0, 0, 0)
            errors = [(value - x.nan_to_num(0, 0, 0)).norm() for x in firsts if x.shape == value.shape]
            if errors and min(errors) > held_in(self.roundoff) * value.norm():
                return Place(
                    self.names[again.module], "it gives another output when the backward recomputes it"
                )
        return None

    def _in_the_forward(self, compared: dict[Point, Compared]) -> Place | None:
        """A difference that a later module's output no longer shows was another way to the same result."""
        judge(self.tape, compared.values(), self.roundoff)
        # Zeros, or one mean, agree whatever came before.
        right = [at.value for at, seen in compared.items() if seen.stats.nonzero > 1 and not seen.is_wrong]
        mended = set(self.tape.leading_to(right))
        for point, tensor in compared.items():
            if tensor.is_wrong and point.value.position not in mended:
                module = self.names[point.module] if point.is_output else self._around(point)
                subject = "its output" if point.is_output else self._subject(point)
                return Place(module, f"{subject} is the first that differs", is_forward=True)
        return None

    def _in_the_backward(
        self, gradients: dict[Point, torch.Tensor], owners: Collection[Named]
    ) -> Place | None:
        points = sorted(gradients, key=lambda point: (point.reached, not point.is_output))
        if not points:
            return None
        # Either run may scale its loss, and undo that later.
        scale = float(self._values[points[0].gradient].norm() / gradients[points[0]].norm())
        scale = scale if 0 < scale < np.inf else 1.0
        compared = [self._compared(point.gradient, gradients[point] * scale) for point in points]
        judge(self.tape, compared, self.roundoff)
        for point, tensor in zip(points, compared):
            if tensor.is_wrong:
                how = "differs" if tensor.actual.any() else "is missing"
                return self._behind([at for at in points if at.reached == point.reached], how)
            self.gradients_agreed = True
            if point.is_output and (name := self.names[point.module]) in owners:
                return Place(name, "the gradient to its output agrees, and that to its parameters does not")
        return None

    def _behind(self, points: list[Point], how: str) -> Place:
        """From the points of one tensor. Its gradient comes from whatever reads it."""
        readers = [point for point in points if not point.is_output]
        outermost = [point for point in readers if len(point.within) == len(readers[0].within)]
        if len(outermost) == 1:
            inner = [self.names[point.module].name for point in readers[1:]]
            hint = f"; inside it, that goes to {listed(inner)}" if inner else ""
            return Place(
                self.names[readers[0].module], f"the gradient to its input is the first that {how}{hint}"
            )
        point = min(points, key=lambda at: len(at.within))
        return Place(self._around(point), f"the gradient to {self._subject(point)} is the first that {how}")

    def _subject(self, point: Point) -> str:
        name = self.names[point.module].name or "the model"
        return f"the {'output' if point.is_output else 'input'} of {name}"

    def _around(self, point: Point) -> Named | None:
        return next((self.names[module] for module in point.within[::-1] if module in self.names), None)

    def _aligned(self, point: Point, theirs: list[Point]) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The candidate's values and gradients, row for row. It may split, pack or order its batch."""
        rows = _rows(self._values[point.value])
        theirs = [at for at in theirs if _rows(at.value).shape[1] == rows.shape[1]]
        if not theirs or (self._values[point.value].ndim == 0 and len(theirs) > 1):
            return None, None
        pool = torch.cat([_rows(at.value).to(rows) for at in theirs])
        calls = [at for at in self.reference if at.module is point.module and at.is_output == point.is_output]
        counts = [int(np.prod(at.value.view.shape[:-1])) for at in calls]
        start = sum(counts[: calls.index(point)])
        own = slice(start, start + len(rows))
        if [at.value.view.shape for at in calls] != [tuple(at.value.shape) for at in theirs]:
            some = slice(None, None, -(-len(rows) // _MOST_ROWS))
            nearest = rows.clone()
            nearest[some] = pool[torch.cdist(rows[some].double(), pool.double()).argmin(1)]
            far = (nearest[some] - rows[some]).norm() + held_in(self.roundoff) * rows[some].norm()
            if sum(counts) != len(pool) or (pool[own][some] - rows[some]).norm() > 2 * far:
                return nearest, None
        if point.gradient is None or not all(at.tracked for at in theirs):
            return pool[own], None
        gradients = [torch.zeros_like(at.value) if at.gradient is None else at.gradient for at in theirs]
        return pool[own], torch.cat([_rows(gradient).to(rows) for gradient in gradients])[own]

    def _unread(self, point: Point) -> torch.Tensor | None:
        """The rows that nothing depends on, such as those of padding."""
        if point.gradient is None:
            return None
        gradient = self._values[point.gradient]
        unread = (gradient == 0).all(-1, keepdim=True).expand_as(gradient)
        return unread if unread.any() and not unread.all() else None

    def _compared(self, mark: Mark, actual: torch.Tensor, unread: torch.Tensor | None = None) -> Compared:
        expected = self._values[mark]
        arrays = array_of(actual.reshape(expected.shape)), array_of(expected)
        undefined = None if unread is None else array_of(unread)
        return Compared(
            "", mark, *arrays, held_in(self.roundoff, mark.view.memory.dtype), undefined=undefined
        )


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
