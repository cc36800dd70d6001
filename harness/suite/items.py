"""The pytest item for one entry."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.model.errors import VerificationError
from harness.suite.selection import Entry

if TYPE_CHECKING:
    from harness.suite.worker import Worker


class CaseItem(pytest.Item):
    def __init__(self, *, entry: Entry, worker: "Worker", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.entry = entry
        self.worker = worker

    def runtest(self) -> None:
        result = self.worker.run(self)
        if result.status in ("failed", "crashed"):
            raise VerificationError(result.message)
        if result.status == "inconclusive" and self.worker.options.strict:
            raise VerificationError(f"inconclusive, which is a failure under --strict: {result.message}")
        if result.status == "known":
            pytest.xfail(result.message.partition("\n")[0])
        if result.status != "passed":
            pytest.skip(f"{result.status}: {result.message.removeprefix(f'{result.id}: ')}")

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, VerificationError | pytest.xfail.Exception):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
