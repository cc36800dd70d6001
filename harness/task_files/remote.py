"""A solution in another process, as a backend."""

import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np

from harness.backends.protocol import Backend, Run
from harness.backends.torch import TorchBackend
from harness.judge import crash_context
from harness.judge.elements import same_bits
from harness.model.call import Call
from harness.model.dtypes import DTYPES, Array
from harness.model.errors import Fault, users_code
from harness.model.finding import Sample
from harness.model.layouts import is_plain
from harness.oracles.protocol import Evaluation, Oracle
from harness.oracles.rounding.noise import Noise
from harness.process.isolation import Died, Process, Timeout
from harness.task_files.serving import Declined, DeviceUnusable, Server, serve
from harness.task_files.solution import Solution

# All that a call of the solution may raise in this process, unless it dies.
RAISED = (Declined, Fault)
# Importing or building a solution may compile its kernels.
_BUILDING_SECONDS = 600.0


class SolutionDied(BaseException):
    """No Exception, so that it ends every check and is never taken for a refusal."""

    def __init__(self, cause: str, lines: list[str], sample: Sample) -> None:
        self.cause, self.lines, self.sample = cause, lines, sample


class Connection:
    """To the `Server` in the solution's process."""

    def __init__(self, process: Process, example: Call, limit: float | None) -> None:
        self._process, self._example, self._limit = process, example, limit
        self._timeout = Timeout(limit)

    def call(self, work: Callable[..., Any], *args: Any, on: Call | None = None) -> Any:
        """`work(child, *args)`. Unless it runs `on` a call, it may take as long as a compiler does."""
        sample, started = crash_context.current() or Sample("output", on or self._example), time.monotonic()
        limit = self._timeout.seconds(on, bool(sample.variant)) if on else self._limit or _BUILDING_SECONDS
        try:
            answer = self._process.call(work, *args, timeout=limit)
        except Died as death:
            advice = ["if it is only slow, give --timeout"] if death.timed_out else []
            raise SolutionDied(death.cause, [*death.lines, *advice], sample) from None
        if on:
            self._timeout.took(time.monotonic() - started)
        if isinstance(answer, DeviceUnusable):
            raise SolutionDied(crash_context.DEVICE_LOST, [str(answer)], sample)
        if isinstance(answer, RAISED):
            raise answer
        return answer


class RemoteSolution(Backend):
    """The model as it was first built or, if `rebuilt`, as last rebuilt. `example` has its parameters."""

    name = "solution"
    dtypes = tuple(DTYPES)
    strides = True

    def __init__(self, connection: Connection, example: Call, rebuilt: bool = False) -> None:
        self.connection, self.example, self.rebuilt = connection, example, rebuilt
        self.in_float64 = _InFloat64(self)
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

    def ask(self, method: Callable[..., Any], *args: Any, on: Call | None = None) -> Any:
        """A method of `Solution`. Each Call is sent without the state that the solution has already."""
        released, self._released[:] = list(self._released), []
        sent = (self._as_sent(arg) if isinstance(arg, Call) else arg for arg in args)
        return self.connection.call(
            serve, Server.ask, self.rebuilt, released, self._poisoned, method, *sent, on=on
        )

    def forward(self, fn: Any, call: Call) -> Run:
        """`fn` is None for the solution. Any other is the task's own model, which runs in this process."""
        if fn is not None:
            return TorchBackend().forward(fn, call)
        if not self.can_take(call):
            raise NotImplementedError("the solution keeps the parameters that it was built with")
        other = _differs_in(call, self.example)
        try:
            run_id, outputs, devices = self.ask(Solution.run, call, self.before, on=call)
        except Declined as error:
            if other or self.may_refuse or repr(call.args) != repr(self.example.args):
                raise
            raise Fault(f"the forward raised {error}") from None
        self.took_other |= other
        pullback = partial(self.ask, Solution.pull, run_id, on=call)
        weakref.finalize(pullback, self._released.append, run_id)
        return Run(outputs, pullback, partial(self.ask, Solution.read_back, run_id, on=call), devices)

    def _is_as_built(self, call: Call, at: int) -> bool:
        return at in call.pinned and same_bits(call.arrays[at], self.example.arrays[at])

    def _as_sent(self, call: Call) -> Call:
        arrays = enumerate(call.arrays)
        return call.with_arrays(
            [np.empty(0, array.dtype) if self._is_as_built(call, at) else array for at, array in arrays]
        )

    def can_take(self, call: Call) -> bool:
        """Only its constructor can change what it may have packed or folded."""
        return all(
            self._is_as_built(call, at)
            or (at in self.trained and call.arrays[at].shape == self.example.arrays[at].shape)
            for at in self.example.pinned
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
        run = users_code()(partial(self._remote.ask, Solution.in_float64, call, on=call))
        return Evaluation(run(None), run)


def _differs_in(call: Call, example: Call) -> set[str]:
    """Which of "shapes" and "layout" differ. A solution may be specialised for the example's."""
    pairs = list(zip(call.arrays, example.arrays))
    if any(new.shape != old.shape for new, old in pairs):
        # The layouts of a large example are tried on a smaller copy.
        is_relaid = any(
            is_plain(new) != is_plain(old) and 1 not in new.shape for new, old in pairs if new.size
        )
        return {"shapes", "layout"} if is_relaid else {"shapes"}
    forms = (((array.strides, array.dtype, is_plain(array)) for array in pair) for pair in pairs)
    return {"layout"} if any(new != old for new, old in forms) else set()
