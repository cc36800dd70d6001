"""Ranks that gave no answer, in words."""

import signal
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.model.errors import Fault
from harness.process.isolation import Died, Raised


class RankError(RuntimeError):
    """A rank raised. On a variant that is a refusal, as any function's exception is."""


class RankLacks(RankError, NotImplementedError):
    """A rank raised NotImplementedError."""


class RanksStuck(Fault):
    """A rank did not finish. To try again would cost another timeout."""


@dataclass(frozen=True)
class Waiting:
    """In place of the reply of a rank that is still at work."""

    stack: str


def ranks_in_words(ranks: Iterable[int]) -> str:
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def _event(reply: Any, stage: str) -> str:
    if isinstance(reply, Died):
        code = reply.code
        return f"died (signal {-code}, {signal.strsignal(-code)})" if code < 0 else f"died (exit code {code})"
    if isinstance(reply, Raised):
        return f"raised {reply.summary}"
    return "did not finish" if isinstance(reply, Waiting) else f"finished the {stage}"


def error_for(replies: Sequence[Any], stage: str, timeout: float, recoverable: bool) -> Exception | None:
    """Unless the ranks are `recoverable`, one left waiting by another's exception is lost for good."""
    causes = [reply for kind in (Died, Raised, Waiting) for reply in replies if isinstance(reply, kind)]
    if not causes:
        return None
    cause, alike = causes[0], defaultdict(list)
    for rank, reply in enumerate(replies):
        alike[_event(reply, stage), getattr(reply, "stack", "")].append(rank)
    blamed = [rank for rank, reply in enumerate(replies) if _event(reply, stage) == _event(cause, stage)]
    lines = [f"{ranks_in_words(blamed)} of {len(replies)} {_event(cause, stage)}"]
    if not isinstance(cause, Raised):
        lines[0] = f"in the {stage}, {lines[0]}"
    if isinstance(cause, Waiting):
        lines[0] += f" within {timeout:g} s"
        if finished := [rank for rank in range(len(replies)) if rank not in blamed]:
            lines[0] += f": did {ranks_in_words(finished)} leave out a collective?"
        lines.append("if it is only slow, give harness.sharded a longer timeout")
    for (event, stack), ranks in alike.items():
        if len(alike) > 1:
            lines.append(f"{ranks_in_words(ranks)} {event}")
        lines += stack.splitlines()
    message, stuck = "\n".join(lines), isinstance(causes[-1], Waiting)
    if isinstance(cause, Died):
        return Fault(message)
    if not isinstance(cause, Raised) or (stuck and not recoverable):
        return RanksStuck(message)
    return (RankLacks if cause.not_implemented else RankError)(message)
