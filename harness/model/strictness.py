"""Handing a Result to the caller: returned if it is a pass, and raised if it is anything less."""

import warnings
from dataclasses import replace

from harness.model.result import Result

# Set by `pytest --harness-strict`, which overrules `strict=False`.
everywhere = False


class VerificationError(AssertionError):
    """A kernel gave a wrong result, or crashed. `result` has the details."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class Unproved(VerificationError):
    """Nothing was wrong, but something was not compared."""


def delivered(result: Result, strict: bool) -> Result:
    """Raises VerificationError for a failure. What was not compared raises Unproved, or only warns."""
    __tracebackhide__ = True
    if result.status == "failed":
        raise VerificationError(result.message, result)
    doubts = [f"{result.id}: {warning}" for warning in result.warnings]
    if result.status != "passed":
        doubts.insert(0, f"{result.id} is inconclusive: {result.message}")
    if doubts and (strict or everywhere):
        message = "\n".join(doubts)
        raise Unproved(message, replace(result, status="inconclusive", message=message))
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)
    return result
