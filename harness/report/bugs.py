"""Failures, grouped by their likely cause."""

from dataclasses import dataclass

from harness.model.result import Result
from harness.report.comparison import FAILING
from harness.report.groups import grouped
from harness.report.matrix import in_dtype_order
from harness.report.messages import reason
from harness.report.text import counted, first_few


@dataclass(frozen=True)
class Bug:
    """Failures with one likely cause. The first has the most to say."""

    results: list[Result]

    @property
    def extent(self) -> str:
        """Where else it shows; empty for a lone failure."""
        others = self.results[1:]
        if not others:
            return ""
        dtypes = ", ".join(in_dtype_order(result.dtype for result in others))
        cases = first_few(sorted({result.case for result in others}), 4)
        return f"{counted(len(others), 'more item')} with the same likely cause: {cases} in {dtypes}"

    @property
    def onset(self) -> str:
        """The first wrong index that most of them share. It may be the kernel's block size."""
        maps = [found for result in self.results if (found := _wrong_from(result))]
        for axis in [*range(-1, -max(map(len, maps), default=0) - 1, -1), 0]:
            starts = [indices[axis] for indices in maps if len(indices) >= -axis]
            first = min(starts, default=0)
            if first and len(starts) == len(maps) and starts.count(first) > max(len(maps) / 2, 1):
                where = "the last axis" if axis == -1 else f"axis {axis}"
                return (
                    f"{starts.count(first)} of {counted(len(self.results), 'item')} first go wrong at index "
                    f"{first:,} of {where}"
                )
        return ""


def bugs_in(results: list[Result]) -> list[Bug]:
    failing = (result for result in results if result.status in FAILING)
    groups = grouped(failing, lambda result: (result.backend, result.device, _cause(result)))
    return [Bug(sorted(members, key=_least_telling)) for members in groups.values()]


def _wrong_from(result: Result) -> list[int]:
    starts = (result.heatmap or {}).get("starts")
    return starts if isinstance(starts, list) and all(type(start) is int for start in starts) else []


def _cause(result: Result) -> object:
    # A crash leaves no errors to diagnose, so those of one op that died alike go together.
    return result.group or ((result.op, reason(result)) if result.status == "crashed" else result.id)


def _least_telling(result: Result) -> tuple[bool, bool, int]:
    return result.saved is None, result.hint is None, -result.message.count("\n")
