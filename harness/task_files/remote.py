"""A solution in another process, as a backend."""

import itertools
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from harness.backends.protocol import Arrays, Backend, Run
from harness.backends.torch import TorchBackend
from harness.judge import crash_context
from harness.model.call import Call
from harness.model.dtypes import DTYPES, Array
from harness.model.errors import Fault, Refusal
from harness.model.finding import Sample
from harness.model.layouts import is_plain
from harness.oracles.protocol import Evaluation, Oracle
from harness.oracles.rounding.noise import Noise
from harness.process.isolation import Died, Process, Timeout
from harness.task_files import serving
from harness.task_files.serving import Raised

# Importing or building a solution may compile its kernels.
_BUILDING_SECONDS = 600.0
_numbers = itertools.count()


class SolutionDied(BaseException):
    """No Exception, so that it ends every check and is never taken for a refusal."""

    def __init__(self, cause: str, lines: list[str], sample: Sample) -> None:
        self.cause, self.lines, self.sample = cause, lines, sample


class Declined(Exception):
    pass


class Connection:
    """To the `serving.Server` in the solution's process."""

    def __init__(self, process: Process, example: Call, timeout: float | None) -> None:
        self._process, self._example, self._timeout = process, example, timeout
        self._patience = Timeout(timeout)

    def start(self, setup: serving.Setup) -> None:
        self._call(serving.start, None, setup)

    def build(self, method: str, *args: Any) -> Any:
        """A method of the server that may take as long as a compiler does."""
        return self._call(serving.serve, None, method, *args)

    def run(self, call: Call, *args: Any) -> Any:
        started = time.monotonic()
        answer = self._call(serving.serve, call, "ask", *args)
        self._patience.took(time.monotonic() - started)
        return answer

    def _call(self, work: Callable[..., Any], call: Call | None, *args: Any) -> Any:
        sample = crash_context.current() or Sample("output", call or self._example)
        limit = self._patience.seconds(call, bool(sample.variant)) if call else self._timeout
        try:
            answer = self._process.call(work, *args, timeout=limit or _BUILDING_SECONDS)
        except Died as death:
            advice = ["if it is only slow, give --timeout"] if death.timed_out else []
            raise SolutionDied(death.cause, [*death.lines, *advice], sample) from None
        if isinstance(answer, Raised) and answer.device_lost:
            raise SolutionDied(crash_context.DEVICE_LOST, [answer.error], sample)
        return answer


class RemoteSolution(Backend):
    """The model as it was first built or, if `rebuilt`, as last rebuilt. `example` has its parameters."""

    name = "solution"
    dtypes = tuple(DTYPES)
    strides = True

    def __init__(self, connection: Connection, example: Call, rebuilt: bool = False) -> None:
        self.connection, self.example, self.rebuilt = connection, example, rebuilt
        self._released: list[int] = []
        self._poisoned = False
        # If set, each forward gets tensors that have just been through the solution with these values.
        self.before: Call | None = None
        # The positions of the parameters that it gives a gradient. Only these can change once it is built.
        self.trained: Collection[int] = ()
        # Whether it may raise on inputs of the example's form.
        self.may_refuse = False
        # Which of "shapes" and "layout" it has taken others of than the example's.
        self.took_other: set[str] = set()

    def ask(self, method: str, *args: Any, on: Call | None = None) -> Any:
        """A method of `solution.Solution`, which runs `on` this call or the example."""
        released, self._released[:] = list(self._released), []
        return self.connection.run(on or self.example, self.rebuilt, released, method, *args)

    def forward(self, fn: Any, call: Call) -> Run:
        """`fn` is None for the solution. Any other is the task's own model, which runs in this process."""
        if fn is not None:
            return TorchBackend().forward(fn, call)
        if not self.can_take(call):
            raise NotImplementedError("the solution keeps the parameters that it was built with")
        number, before = next(_numbers), self.before and self.as_sent(self.before)
        answer = self.ask("run", number, self.as_sent(call), before, self._poisoned, on=call)
        if isinstance(answer, Raised):
            if answer.fault:
                raise Fault(answer.error)
            if _form(call) == _form(self.example) and not self.may_refuse:
                raise Fault(f"the forward raised {answer.error}")
            raise Declined(answer.error)
        if any(ours.shape != theirs.shape for ours, theirs in zip(call.arrays, self.example.arrays)):
            self.took_other.add("shapes")
        elif _form(call)[1] != _form(self.example)[1]:
            self.took_other.add("layout")

        def pullback(cotangents: Arrays) -> Arrays:
            gradients = self.ask("pull", number, cotangents, self._poisoned, on=call)
            if isinstance(gradients, Raised):
                raise (Fault if gradients.fault else Declined)(gradients.error)
            return gradients  # type: ignore[no-any-return]

        weakref.finalize(pullback, self._released.append, number)
        return Run(answer[0], pullback, lambda: self.ask("read_back", number, on=call), answer[1])

    @property
    def in_float64(self) -> Oracle:
        return _InFloat64(self)

    def _as_built(self, call: Call, at: int) -> bool:
        ours, theirs = call.arrays[at], self.example.arrays[at]
        return ours is theirs or (ours.shape == theirs.shape and ours.tobytes() == theirs.tobytes())

    def can_take(self, call: Call) -> bool:
        """Only its constructor can change what it may have packed or folded."""
        return all(
            self._as_built(call, at)
            or (at in self.trained and call.arrays[at].shape == self.example.arrays[at].shape)
            for at in self.example.pinned
        )

    def as_sent(self, call: Call) -> Call:
        """Without the state that the solution has already."""
        return call.with_arrays(
            [
                np.empty(0, each.dtype) if at in call.pinned and self._as_built(call, at) else each
                for at, each in enumerate(call.arrays)
            ]
        )

    def device_problem(self, device: str) -> str | None:
        return None

    def session(self, device: str) -> AbstractContextManager[Any]:
        """For the task's model, which runs in this process."""
        return TorchBackend().session(device)

    @contextmanager
    def poisoned_memory(self) -> Iterator[None]:
        self._poisoned = True
        try:
            yield
        finally:
            self._poisoned = False


class _InFloat64(Oracle):
    """The solution itself, which tells another algorithm's rounding from a wrong formula."""

    def __init__(self, remote: RemoteSolution) -> None:
        self._remote = remote

    def evaluate(self, call: Call, arrays: Sequence[Array], noise: Noise | None = None) -> Evaluation:
        def run(cotangents: Arrays | None) -> Any:
            answer = self._remote.ask("in_float64", self._remote.as_sent(call), cotangents, on=call)
            if isinstance(answer, Raised):
                raise Refusal(Declined(answer.error))
            return answer

        return Evaluation(run(None), run)


def _form(call: Call) -> Any:
    """All that a solution may be specialised for."""
    return repr(call.args), [(each.shape, each.strides, each.dtype, is_plain(each)) for each in call.arrays]
