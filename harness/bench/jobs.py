"""One op at one size: verified first, and timed only if it passed."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from harness import engine
from harness.backends.loading import implementation
from harness.backends.protocol import Backend
from harness.backends.torch_flags import tf32_allowed
from harness.bench.passes import ProtocolPasses, ResidentPasses, keeps_tensors
from harness.bench.timing import Step, Timing, measure
from harness.failures.explain import explain
from harness.model.call import Call
from harness.model.case import CaseSet
from harness.model.errors import one_line
from harness.model.failure import Failure
from harness.model.finding import Sample
from harness.model.result import Result
from harness.model.settings import LEVELS, Settings

PHASES = ("forward", "backward")
VERIFICATION = Settings(checks=LEVELS["quick"])


@dataclass(frozen=True)
class Bench:
    """What the jobs of one run share."""

    backend: Backend
    eager: Backend
    device: str
    error_dir: Path
    replay_options: Sequence[str]
    # What the first failure of each group shrank to.
    shrunk: dict[str, Sample | None] = field(default_factory=dict)


@dataclass
class Row:
    result: Result
    shapes: list[list[int]]
    # By phase. Empty unless the result passed.
    times: dict[str, Timing] = field(default_factory=dict)
    torch_times: dict[str, Timing] = field(default_factory=dict)


class Job:
    def __init__(self, bench: Bench, case_set: CaseSet, case: str, dtype: str) -> None:
        self.bench, self.case_set, self.case, self.dtype = bench, case_set, case, dtype
        self.op = case_set.op.name

    def steps(self, on_start: Callable[["Job"], None], on_done: Callable[[Row], None]) -> list[Step]:
        """The two sides of each ratio are timed back to back, so that they meet the same machine."""

        def verify(_: Any) -> None:
            on_start(self)
            self._verify()

        def finish(_: Any) -> None:
            del self.call
            on_done(self.row)

        timings = [partial(self._time, phase, eager) for phase in PHASES for eager in (False, True)]
        return [verify, *timings, finish]

    def _verify(self) -> None:
        bench = self.bench
        task = engine.case_task(
            self.case_set, self.case, self.dtype, bench.backend, bench.device, VERIFICATION
        )
        result = engine.run(task)
        if result.status == "failed":
            explain(task, result, bench.error_dir, bench.replay_options, bench.shrunk)
        for outcome in result.checks.values():
            outcome.finding = None
        self.call: Call = task.call
        self.row = Row(result, [list(array.shape) for array in task.call.arrays])

    def _time(self, phase: str, eager: bool, benchmark: Any) -> None:
        row, result = self.row, self.row.result
        # A forward can pass on a backend that has no backward for it.
        outcome = result.checks.get("output" if phase == "forward" else "gradient")
        if result.status != "passed" or outcome is None or outcome.status != "passed":
            return
        times, backend = (row.torch_times, self.bench.eager) if eager else (row.times, self.bench.backend)
        try:
            times[phase] = self._measure(backend, phase, benchmark)
        except Exception as error:
            if eager:
                result.notes.append(f"eager torch has no {phase} time: {one_line(error)}")
            else:
                headline = f"the {phase} passed once, then raised {one_line(error)}"
                result.fail(Failure(headline, title=result.id))
                row.times, row.torch_times = {}, {}

    def _measure(self, backend: Backend, phase: str, benchmark: Any) -> Timing:
        fn = implementation(backend, self.op)
        if fn is None:
            raise NotImplementedError("PyTorch has no op of this name")
        # Both sides go the same way, so that both pay for transfers or neither does.
        kind: Any = ResidentPasses if keeps_tensors(self.bench.backend) else ProtocolPasses
        # A kernel that declares TF32 is timed beside a torch that may use it too.
        tf32 = backend is self.bench.eager and self.bench.backend.precision.get(self.op) == "tf32"
        with backend.session(self.bench.device), tf32_allowed() if tf32 else nullcontext():
            passes = kind(backend, fn, self.call)
            prepare = passes.prepare_backward if phase == "backward" else lambda: passes.forward
            return measure(benchmark, prepare)
