"""Which of a solution's tensors stands for which of the task's parameters and buffers.

Names decide where they can. Among several with the same values, trial runs do: they only choose the
pairing that the judge is then given.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.settings import PRECISIONS
from harness.task_files.origins import Origin
from harness.task_files.places import Place
from harness.task_files.problem import Problem, with_values
from harness.task_files.remote import RAISED, RemoteSolution
from harness.task_files.serving import Server, serve
from harness.task_files.solution import Binding, Solution

_MOST_TRIALS = 200
# A trial agrees with the task within so many roundoffs, or so many times the distance of the first build.
_ROUNDOFFS, _TIMES_AS_BUILT = 16, 8
Choice = dict[int, Origin]


class Pairing(NamedTuple):
    # The solution, built with the other values in whatever stands for them.
    trained: RemoteSolution
    places: dict[int, Place]
    # The positions that have other values there, and those of them that the solution has nothing for.
    varied: list[int]
    absent: list[int]
    # Why others could not be given theirs.
    obstacles: dict[int, str]
    # The solution's tensors that may stand for one of the task's in a form that was not recognised.
    unexplained: Collection[str]


class _GaveUp(Exception):
    pass


class Pairer:
    def __init__(self, problem: Problem, values: Mapping[int, Array], built: RemoteSolution) -> None:
        """`values` are the other values, by position."""
        self._problem, self._values, self._built = problem, values, built
        self._call = problem.call.with_wrt(())
        self._trials, self._near = 0, 0.0
        # The longest choice with which a trial agreed.
        self._deepest: Choice = {}

    def pair(self, stuck: Sequence[int]) -> Pairing:
        """`stuck` are the positions for which there are no other values."""
        obstacles = dict.fromkeys(stuck, "the task's Model has no finite output with other values")
        try:
            choice = self._choose() if self._values else {}
            remote = self._rebuilt(choice, self._values)
        except _GaveUp as why:
            choice, remote, obstacles = {}, self._built, obstacles | dict.fromkeys(self._values, str(why))
        places, unexplained = self._locate(remote, choice)
        for at in self._values:
            alike = [name for name, size in unexplained.items() if size >= self._values[at].size]
            if alike and at not in choice:
                obstacles.setdefault(at, f"the solution may hold it in another form, as {alike[0]}")
        varied = [at for at in self._values if at not in obstacles]
        # Those were never given to the solution, so only the task's side changes.
        remote = RemoteSolution(remote.connection, self._with(varied), remote.rebuilt)
        return Pairing(
            remote, places, varied, [at for at in varied if at not in choice], obstacles, unexplained
        )

    def _with(self, positions: Collection[int]) -> Call:
        return with_values(self._call, {at: self._values[at] for at in positions})

    def _rebuilt(self, choice: Choice, positions: Collection[int]) -> RemoteSolution:
        connection, changes = self._built.connection, [(choice[at], self._values[at]) for at in choice]
        try:
            if changes:
                connection.call(serve, Server.build, changes)
        except RAISED as error:
            raise _GaveUp(f"ModelNew cannot be built with other values: {error}") from None
        return RemoteSolution(connection, self._with(positions), rebuilt=bool(changes))

    def _locate(self, remote: RemoteSolution, choice: Choice) -> tuple[dict[int, Place], dict[str, int]]:
        call = remote.example
        names = {at: (at in choice and choice[at].name) or call.names[at] for at in call.pinned}
        return remote.ask(Solution.locate, {at: (names[at], call.arrays[at]) for at in call.pinned})  # type: ignore[no-any-return]

    def _choose(self) -> Choice:
        initial = {at: self._call.arrays[at] for at in self._values}
        try:
            found = self._built.connection.call(serve, Server.find_origins, initial)
        except RAISED as error:
            raise _GaveUp(f"ModelNew cannot be built a second time: {error}") from None
        candidates = _ranked(self._problem, found)
        guess = _completed({}, candidates)
        if all(len(origins) == 1 for origins in candidates.values()) and len(guess) == len(candidates):
            return guess
        roundoffs = [dtype_of(array).roundoff for array in self._call.arrays]
        roundoff = max(*roundoffs, PRECISIONS.get(self._problem.options.precision or "", 0.0))
        as_built = self._distance(self._built, {}, [])
        self._near = max(_ROUNDOFFS * roundoff, _TIMES_AS_BUILT * as_built)
        # No pairing can save a solution that is wrong as it was built.
        if as_built > max(0.05, _ROUNDOFFS * roundoff) or self._agrees(guess):
            return guess
        self._search({}, self._in_order_of_effect(list(candidates)), candidates)
        return _completed(self._deepest, candidates)

    def _search(self, choice: Choice, rest: Sequence[int], candidates: Mapping[int, list[Origin]]) -> bool:
        """Depth first, keeping the other values of those that are paired already."""
        self._deepest = max(self._deepest, choice, key=len)
        for origin in _free(candidates[rest[0]], choice) if rest else ():
            extended = choice | {rest[0]: origin}
            if self._agrees(extended) and self._search(extended, rest[1:], candidates):
                return True
        return not rest

    def _in_order_of_effect(self, positions: list[int]) -> list[int]:
        """Each changes some result, given those before it. Behind a gate of zero, any pairing would do."""
        order: list[int] = []
        before = self._problem.outputs(self._call, self._problem.updated)
        # A shift commutes with a factor of 1, so factors come first.
        pending = sorted(positions, key=lambda at: not self._call.arrays[at].any())
        while pending:
            count = len(order)
            for at in pending:
                after = self._problem.outputs(self._with([*order, at]), self._problem.updated)
                if distance(after, before) > self._near:
                    order, before = [*order, at], after
            pending = [at for at in pending if at not in order] if len(order) > count else []
        return order

    def _agrees(self, choice: Choice) -> bool:
        self._trials += 1
        if self._trials > _MOST_TRIALS:
            raise _GaveUp("too many of the solution's tensors could stand for it, under other names")
        try:
            remote = self._rebuilt(choice, choice)
        except _GaveUp:
            return False
        (places, _), state = (
            self._locate(remote, choice),
            [at for at in self._problem.updated if at in choice],
        )
        return set(state) <= places.keys() and self._distance(remote, places, state) <= self._near

    def _distance(self, remote: RemoteSolution, places: Mapping[int, Place], state: Sequence[int]) -> float:
        problem = self._problem
        try:
            remote.ask(Solution.bind, Binding(problem.effects.form, places, state, (), bool(problem.updated)))
            outputs = remote.forward(None, remote.example).outputs
        except RAISED:
            return np.inf
        return distance(outputs, problem.outputs(remote.example, state))


def distance(found: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest of each tensor's, as a share of its size."""
    if list(map(np.shape, found)) != list(map(np.shape, expected)):
        return np.inf
    shares = [0.0]
    for candidate, reference in zip(found, expected):
        finite = np.isfinite(reference)
        gap = np.linalg.norm(widen(candidate)[finite] * 1.0 - reference[finite])
        shares.append(float(gap / (np.linalg.norm(reference[finite] * 1.0) or 1.0)))
    return np.inf if np.isnan(shares).any() else max(shares)


def _ranked(problem: Problem, found: Mapping[int, list[Origin]]) -> dict[int, list[Origin]]:
    """The origins that each may have, the likeliest first. Those that have none are left out."""
    names = problem.call.names
    # What has a parameter's own name is that parameter, as it is for `load_state_dict`.
    bound = {}
    for at, origins in found.items():
        named = [origin for origin in origins if origin.name == names[at]]
        if named and all(origin.is_whole and not origin.derived for origin in named):
            bound[at] = named[:1]
    taken, ranked = {names[at] for at in bound}, {}
    for at, origins in found.items():
        layer, leaf = problem.layer_of(at)
        is_stock = type(layer).__module__.startswith(torch.nn.modules.__name__)
        # A norm's running mean cannot stand for its bias.
        allowed = [
            origin
            for origin in origins
            if origin.name not in taken and not (is_stock and origin.stock_name not in (None, leaf))
        ]
        ranked[at] = bound.get(at) or sorted(allowed, key=lambda origin: _rank(origin, names[at]))
    return {at: origins for at, origins in ranked.items() if origins}


def _rank(origin: Origin, name: str) -> tuple[bool, ...]:
    leaf = origin.stock_name or (origin.name or "").rpartition(".")[2]
    doubtful = origin.derived or origin.overwritten
    return doubtful, origin.name != name, leaf != name.rpartition(".")[2], not origin.is_whole


def _free(origins: Sequence[Origin], choice: Choice) -> list[Origin]:
    used = {origin.elements for origin in choice.values()}
    return [origin for origin in origins if origin.elements not in used]


def _completed(choice: Choice, candidates: Mapping[int, list[Origin]]) -> Choice:
    choice = dict(choice)
    for at, origins in candidates.items():
        if at not in choice and (free := _free(origins, choice)):
            choice[at] = free[0]
    return choice
