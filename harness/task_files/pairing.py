"""Which of a solution's tensors stands for which of the task's parameters and buffers.

Names decide where they can. Among several with the same values, trial runs do: they only choose the
pairing that the judge is then given.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from harness.backends.torch_arrays import to_tensor
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.settings import PRECISIONS
from harness.task_files.origins import Origin
from harness.task_files.places import Place
from harness.task_files.problem import Problem
from harness.task_files.remote import Connection, RemoteSolution
from harness.task_files.serving import Raised
from harness.task_files.solution import Binding
from harness.task_files.soundness import Habits
from harness.task_files.training import Trained
from harness.task_files.values import outputs_on_host

_MOST_TRIALS = 200
# A trial agrees with the task within so many roundoffs, or so many times the distance of the first build.
_ROUNDOFFS, _TIMES_AS_BUILT = 16, 8
Choice = dict[int, Origin]


@dataclass
class Pairing:
    # The solution, built with the other values in whatever stands for them.
    trained: RemoteSolution
    places: dict[int, Place]
    # The positions that have other values there, and those of them that the solution has nothing for.
    varied: list[int] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)
    # Why others could not be given theirs.
    obstacles: dict[int, str] = field(default_factory=dict)
    # The solution's tensors that may stand for one of the task's in a form that was not recognised.
    unexplained: Sequence[str] = ()


class _GaveUp(Exception):
    pass


def pair(problem: Problem, habits: Habits, trained: Trained, built: RemoteSolution) -> Pairing:
    return _Pairer(problem, habits, trained, built).pair()


class _Pairer:
    def __init__(self, problem: Problem, habits: Habits, trained: Trained, built: RemoteSolution) -> None:
        self._problem, self._habits, self._trained, self._built = problem, habits, trained, built
        self._connection: Connection = built.connection
        self._call = problem.call.with_wrt(())
        self._state = habits.state(self._call)
        self._trials, self._near = 0, 0.0
        # The longest choice with which a trial agreed.
        self._deepest: Choice = {}

    def pair(self) -> Pairing:
        varied, call = self._trained.varied, self._call
        obstacles = dict.fromkeys(
            self._trained.stuck, "the task's Model has no finite output with other values"
        )
        try:
            choice = self._choose() if varied else {}
            remote = self._rebuilt(choice, varied)
        except _GaveUp as why:
            choice, remote, obstacles = {}, self._built, obstacles | dict.fromkeys(varied, str(why))
        places = self._locate(remote, choice)
        unexplained = remote.ask("unexplained_constants", list(places.values()))
        absent = [at for at in varied if at not in choice and at not in obstacles]
        for at in absent:
            if alike := [name for name, size in unexplained.items() if size >= call.arrays[at].size]:
                obstacles[at] = f"the solution may hold it in another form, as {alike[0]}"
        varied = [at for at in varied if at not in obstacles]
        # Those were never given to the solution, so only the task's side changes.
        remote = RemoteSolution(self._connection, self._with(varied), remote.rebuilt)
        return Pairing(
            remote, places, varied, [at for at in absent if at in varied], obstacles, [*unexplained]
        )

    def _with(self, positions: Collection[int]) -> Call:
        pairs = enumerate(zip(self._call.arrays, self._trained.call.arrays))
        return self._call.with_arrays([new if at in positions else old for at, (old, new) in pairs])

    def _rebuilt(self, choice: Choice, positions: Collection[int]) -> RemoteSolution:
        changes = [(origin, self._trained.call.arrays[at]) for at, origin in choice.items()]
        if changes and (raised := self._connection.build("rebuild", changes)):
            raise _GaveUp(f"ModelNew cannot be built with other values: {raised.error}")
        return RemoteSolution(self._connection, self._with(positions), rebuilt=bool(changes))

    def _locate(self, remote: RemoteSolution, choice: Choice) -> dict[int, Place]:
        call = remote.example
        names = {at: (at in choice and choice[at].name) or call.names[at] for at in call.pinned}
        return remote.ask("locate", {at: (names[at], call.arrays[at]) for at in call.pinned})  # type: ignore[no-any-return]

    def _choose(self) -> Choice:
        found = self._connection.build(
            "find_origins", {at: self._call.arrays[at] for at in self._trained.varied}
        )
        if isinstance(found, Raised):
            raise _GaveUp(f"ModelNew cannot be built a second time: {found.error}")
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
        before = self._expected(self._call, self._state)
        # A shift commutes with a factor of 1, so factors come first.
        pending = sorted(positions, key=lambda at: not self._call.arrays[at].any())
        while pending:
            count = len(order)
            for at in pending:
                after = self._expected(self._with([*order, at]), self._state)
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
        places, state = self._locate(remote, choice), [at for at in self._state if at in choice]
        return set(state) <= places.keys() and self._distance(remote, places, state) <= self._near

    def _distance(self, remote: RemoteSolution, places: Mapping[int, Place], state: Sequence[int]) -> float:
        written = {at: to_tensor(self._call.arrays[at]).dtype for at in state}
        remote.ask("bind", Binding(self._habits.labels, places, written, resets=bool(self._state)))
        try:
            outputs = remote.forward(None, remote.example).outputs
        except Exception:
            return np.inf
        return distance(outputs, self._expected(remote.example, state))

    def _expected(self, call: Call, state: Sequence[int]) -> list[Array]:
        return outputs_on_host(self._problem.reference(state), call)


def distance(found: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest of each tensor's, as a share of its size."""
    if [each.shape for each in found] != [each.shape for each in expected]:
        return np.inf
    shares = [0.0]
    for ours, theirs in zip(found, expected):
        finite = np.isfinite(theirs)
        gap = np.linalg.norm(widen(ours)[finite] * 1.0 - theirs[finite])
        shares.append(float(gap / (np.linalg.norm(theirs[finite] * 1.0) or 1.0)))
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
        owner, _, leaf = names[at].rpartition(".")
        is_stock = type(problem.model.get_submodule(owner)).__module__.startswith(torch.nn.modules.__name__)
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
