"""The ways in which the harness says no."""

import difflib
import traceback
from collections.abc import Iterable, Sequence
from contextlib import ContextDecorator


class UsageError(ValueError):
    """The request cannot be carried out. It says nothing about any kernel."""


class TooDeep(UsageError):
    """A value is nested beyond the limit. Never a refusal, though results are walked inside `users_code`."""


class Fault(RuntimeError):
    """What an implementation did is wrong on any input, such as killing its process: never a refusal."""


class Refusal(Exception):
    """The user's code raised `error`. The engine catches this and nothing broader, so its own bugs show."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error

    def __str__(self) -> str:
        return one_line(self.error)


class users_code(ContextDecorator):
    """Around a call of a kernel, a reference or a predicate: what that raises becomes a Refusal."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if isinstance(error, Exception) and not (
            isinstance(error, Refusal | TooDeep) or _is_bug_in_a_mode(error)
        ):
            raise Refusal(error) from error


def _is_bug_in_a_mode(error: Exception) -> bool:
    """Our dispatch modes run inside the user's code. A RuntimeError there is torch's, about their tensors."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return (
        not isinstance(error, RuntimeError | UsageError)
        and str(frames[-1].f_globals.get("__name__")).startswith(("harness.oracles.", "harness.checks."))
        and any(frame.f_code.co_name == "__torch_dispatch__" for frame in frames)
    )


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a mistyped name, with the nearest real one."""
    names = sorted(set(known))
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0.5)
    advice = f"; did you mean {nearest[0]!r}?" if nearest else ""
    if len(names) <= 16:
        advice += f" (choose from {', '.join(names)})"
    return UsageError(f"unknown {kind} {name!r}{advice}")


def listed(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:4])) + (f" and {len(names) - 4} more" if names[4:] else "")


def encodable(text: str) -> str:
    """`text` with each lone surrogate spelled out, as no file or pipe takes one."""
    return text.encode(errors="backslashreplace").decode()


def one_line(error: BaseException) -> str:
    """An exception's class and the first line of its message."""
    error = error.error if isinstance(error, Refusal) else error
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {encodable(lines[0][:300])}" if lines else type(error).__name__
