"""One build of the solution against the task's model, as a Task for the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.adapters.torch.plan import task_for
from harness.backends.torch_arrays import to_tensor
from harness.judge.task import Task
from harness.model.obligations import Ledger
from harness.task_files.outputs import output_names
from harness.task_files.places import Place
from harness.task_files.problem import Problem
from harness.task_files.remote import RemoteSolution
from harness.task_files.solution import Binding
from harness.task_files.soundness import Habits


class Trial(NamedTuple):
    task: Task
    remote: RemoteSolution
    # As a message names them. The last are the tensors at `written`, as the call leaves them.
    outputs: list[str]
    written: Sequence[int]

    @property
    def returned(self) -> list[str]:
        return self.outputs[: len(self.outputs) - len(self.written)]


class Trials:
    def __init__(self, problem: Problem, habits: Habits, wrt: Sequence[int]) -> None:
        self._problem, self._habits = problem, habits
        mutates = tuple(at for at in habits.written if at not in problem.call.pinned)
        self.call = replace(problem.call, mutates=mutates).with_wrt(wrt)
        self._tasks: dict[tuple[tuple[int, ...], bool], Task] = {}

    def against_itself(self, written: Sequence[int], evaluating: bool = False) -> Task:
        """The task of checking the model against itself. The solution is then put in its place."""
        if (key := (tuple(written), evaluating)) not in self._tasks:
            ours, theirs = (self._problem.reference(written, evaluating) for _ in range(2))
            settings = self._problem.options.settings(bool(self.call.wrt))
            task = task_for(ours, replace(self.call, mutates=()), theirs, settings)
            self._tasks[key] = replace(task, call=self.call)
        return self._tasks[key]

    def binding(self, habits: Habits, places: Mapping[int, Place]) -> Binding:
        """It has all that the solution holds and that is not waived compared after each call."""
        problem, call = self._problem, self.call
        held = [
            at
            for at, name in enumerate(call.names)
            if (at in places or at not in call.pinned) and not problem.options.waives(name)
        ]
        written = {at: to_tensor(call.arrays[at]).dtype for at in held if at in habits.written}
        unwritten = {at: call.names[at] for at in held if at not in written and at in problem.buffers}
        return Binding(habits.labels, places, written, unwritten, bool(self._habits.state(call)))

    def trial(
        self,
        remote: RemoteSolution,
        binding: Binding,
        wrt: Sequence[int],
        ledger: Ledger,
        evaluating: bool = False,
    ) -> Trial:
        """The engine lists the call's outputs and gradients in `ledger`, and ticks them off there."""
        written = list(binding.written)
        remote.trained = [at for at in wrt if at not in written]
        task = replace(
            self.against_itself(written, evaluating),
            call=self.call.with_arrays(remote.example.arrays).with_wrt(wrt),
            settings=self._problem.options.settings(bool(wrt)),
            backend=remote,
            fn=None,
            assume=remote.can_take,
            ledger=ledger,
            unshared=tuple(at for at in self.call.pinned if at not in remote.trained),
        )
        names = [*output_names(binding.labels), *map(self._problem.after_the_call, written)]
        return Trial(task, remote, names, written)
