"""The pytest item for one entry."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from harness.model.errors import encodable
from harness.model.result import Result
from harness.model.strictness import VerificationError
from harness.report.coverage import shortfall
from harness.report.messages import reason, without_id
from harness.suite.entries import Entry


class CaseItem(pytest.Item):
    def __init__(
        self, *, entry: Entry, run: Callable[["CaseItem"], Result], strict: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.entry = entry
        self._run, self._strict = run, strict

    def runtest(self) -> None:
        result = self._run(self)
        if result.status in ("failed", "crashed"):
            raise VerificationError(result.message)
        if self._strict and result.status == "inconclusive":
            raise VerificationError(f"inconclusive, which is a failure under --strict: {result.message}")
        if self._strict and result.warnings:
            raise VerificationError(f"a warning, which is a failure under --strict: {result.warnings[0]}")
        if result.status == "known":
            pytest.xfail(encodable(reason(result)))
        if result.status != "passed":
            pytest.skip(encodable(f"{result.status}: {without_id(result)}"))
        if why := shortfall(result):
            pytest.skip(encodable(why))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, VerificationError | pytest.xfail.Exception):
            return encodable(str(excinfo.value))
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
