"""The ways in which the harness says no."""

import difflib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.model.result import Result


class UsageError(ValueError):
    """The request cannot be carried out. It says nothing about any kernel."""


class VerificationError(AssertionError):
    """An implementation gave a wrong result."""

    def __init__(self, message: str, result: "Result | None" = None) -> None:
        super().__init__(message)
        self.result = result


class Unproved(VerificationError):
    """Nothing was wrong, but something was not compared."""


class Fault(RuntimeError):
    """What an implementation did is wrong on any input, such as killing its process: never a refusal."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a mistyped name, with the nearest real one."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0.5)
    advice = f"; did you mean {nearest[0]!r}?" if nearest else ""
    if len(names) <= 16:
        advice += f" (choose from {', '.join(names)})"
    return UsageError(f"unknown {kind} {name!r}{advice}")


def listed(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:4])) + (f" and {len(names) - 4} more" if names[4:] else "")


def one_line(error: BaseException) -> str:
    """An exception's class and the first line of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
