"""Asking a failure's question again on other inputs, within a budget."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from harness import engine
from harness.backends.protocol import Run
from harness.engine import progress
from harness.failures.grouping import symptom
from harness.failures.heatmap import severity
from harness.model.call import Call
from harness.model.dtypes import Array, map_present, widen
from harness.model.finding import Finding, Mismatch, Sample
from harness.model.layouts import copy_with_layout
from harness.model.result import Outcome
from harness.variants.contract import example_contract
from harness.variants.dimensions import Resizer
from harness.variants.resizing import Group, resized
from harness.variants.validity import skip_reason

# An error nearer to its bound than this may come and go with any change, so experiments prove nothing.
CLEAR_OF_BOUND = 3.0


@dataclass(frozen=True)
class Budget:
    calls: int
    # Input elements, summed over the calls. Two calls on the failing example itself are always allowed.
    elements: int
    seconds: float


def element_count(call: Call) -> int:
    return sum(array.size for array in call.arrays)


class Reruns:
    """Once the budget is spent a comparison neither passes nor fails, so nothing can be concluded from it."""

    def __init__(self, task: engine.Task, finding: Finding, budget: Budget) -> None:
        self.task = task
        self.finding = finding
        self._calls = budget.calls
        self._elements = max(budget.elements, 2 * element_count(finding.sample.call))
        self._deadline = min(time.monotonic() + budget.seconds, task.deadline)
        # What the example shows, but for what the failing variant set out to break.
        self.contract = example_contract(task).kept_by(finding.sample.call)

    @property
    def spent(self) -> bool:
        return self._calls <= 0 or time.monotonic() > self._deadline

    def affords(self, elements: int) -> bool:
        return not self.spent and elements <= self._elements

    def _charge(self, call: Call) -> bool:
        """Pays for one run, if the call is a valid input that the budget allows."""
        if not (self.admits(call) and self.affords(element_count(call))):
            return False
        self._calls -= 1
        self._elements -= element_count(call)
        return True

    def admits(self, call: Call) -> bool:
        """Whether the call is a valid input. A case's reference refuses any that is not."""
        if self.spent or (self.task.treatment.infers_contract and not self.contract.holds(call)):
            return False
        with engine.session(self.task.backend, call.device):
            return skip_reason(self.task, call) is None

    def groups(self, call: Call) -> list[Group]:
        return Resizer(self.task, call, self.contract).safe_groups()

    def resized(self, call: Call, group: Group, size: int) -> list[Call]:
        return resized(call, group, size, self.contract)

    def cut_down(self, call: Call, limit: int, ladder: Sequence[int]) -> Call:
        with engine.session(self.task.backend, call.device):
            return call if self.spent else Resizer(self.task, call, self.contract).cut_down(limit, ladder)

    def ask(self, sample: Sample, in_full: bool = False) -> Outcome:
        task = replace(self.task, is_rerun=not in_full)
        with progress.shown(task, "explaining the failure"):
            return engine.recheck(task, sample) if self._charge(sample.call) else Outcome("skipped")

    def in_full(self, finding: Finding) -> Finding:
        """With all its wrong elements, if a rerun has located only one."""
        if finding.complete or finding is self.finding:
            return finding
        return self.fails(finding.sample, in_full=True) or finding

    def passes(self, sample: Sample) -> bool:
        return self.ask(sample).status == "passed"

    def fails(self, sample: Sample, in_full: bool = False) -> Finding | None:
        """The evidence, if the sample fails as the original did. Another symptom may be another bug."""
        found = self.ask(sample, in_full).finding
        if found is None:
            return None
        if not self.finding.mismatches:
            return found if symptom(found) == symptom(self.finding) else None
        mismatch = self.mismatch_in(found)
        if mismatch is None or (_finite(self.finding.mismatches[0]) and not _finite(mismatch)):
            return None
        return found

    def first_failing(self, samples: Iterable[Sample]) -> Finding | None:
        for sample in samples:
            if self.spent:
                break
            if found := self.fails(sample):
                return found
        return None

    def mismatch_in(self, finding: Finding | None) -> Mismatch | None:
        """The finding's mismatch for the tensor that was first wrong in the original."""
        wanted = [(first.kind, first.position) for first in self.finding.mismatches[:1]]
        mismatches = finding.mismatches if finding else ()
        return next((found for found in mismatches if (found.kind, found.position) in wanted), None)

    def is_marginal(self, finding: Finding) -> bool:
        mismatch = self.mismatch_in(finding)
        return mismatch is not None and bool(severity(mismatch).max() < CLEAR_OF_BOUND)

    @contextmanager
    def forward(self, call: Call) -> Iterator[Run]:
        """The implementation alone, for what needs no reference. It counts as one call."""
        if not self._charge(call):
            raise TimeoutError("the budget is spent, or the inputs are not valid")
        backend = self.task.backend
        with backend.session(call.device):
            private = call.with_arrays([copy_with_layout(array) for array in call.arrays])
            yield Run(*backend.forward(self.task.fn, private))

    def computed(self, sample: Sample, mismatch: Mismatch) -> Array:
        """What the implementation alone gives for the mismatch's output or gradient."""
        with self.forward(sample.call) as run:
            if mismatch.kind == "output":
                return np.array(run.outputs[mismatch.position])
            assert run.pullback is not None
            gradients = run.pullback(map_present(copy_with_layout, sample.cotangents or ()))
            return np.array(gradients[sample.call.wrt.index(mismatch.position)])

    def repeats(self, finding: Finding, sample: Sample) -> bool:
        """Whether a sample of the finding's values gives the same wrong bits, and so needs no comparison."""
        mismatch = self.mismatch_in(finding)
        if not (mismatch and mismatch.kind in ("output", "gradient") and self.task.oracle.independent):
            return False
        try:
            return np.array_equal(widen(self.computed(sample, mismatch)), mismatch.actual, equal_nan=True)
        except Exception:
            # The kernel raised, and the comparison will say what that means.
            return False


def _finite(mismatch: Mismatch) -> bool:
    """Whether some wrong element is a number, where a number was expected."""
    return bool(np.any(mismatch.wrong & np.isfinite(mismatch.actual) & np.isfinite(mismatch.expected)))
