"""Ranks that gave no answer, in words."""

import signal
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from traceback import FrameSummary, StackSummary
from typing import Any

from harness.model.errors import Fault, one_line

_MOST_FRAMES = 12


class RankError(RuntimeError):
    """A rank raised. On a variant that is a refusal, as any function's exception is."""


class RankLacks(RankError, NotImplementedError):
    """A rank raised NotImplementedError."""


class RanksStuck(Fault):
    """A rank did not finish. To try again would cost another timeout."""


@dataclass(frozen=True)
class Silence:
    """What a rank has in place of a reply."""

    what: str
    stack: str


@dataclass(frozen=True)
class Raised(Silence):
    not_implemented: bool

    @classmethod
    def of(cls, error: Exception, frames: Sequence[FrameSummary]) -> "Raised":
        rest = "".join(f"{line}\n" for line in str(error).strip().splitlines()[1:_MOST_FRAMES])
        return cls(
            f"raised {one_line(error)}", stack_text(frames) + rest, isinstance(error, NotImplementedError)
        )


class Waiting(Silence):
    @classmethod
    def at(cls, frames: Sequence[FrameSummary]) -> "Waiting":
        return cls("did not finish", stack_text(frames))


class Died(Silence):
    @classmethod
    def of(cls, code: int, frames: Sequence[FrameSummary]) -> "Died":
        cause = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        return cls(f"died ({cause})", stack_text(frames))


def stack_text(frames: Sequence[FrameSummary]) -> str:
    """The frames below the harness's own, outermost first."""
    own = [at for at, frame in enumerate(frames) if Path(frame.filename).parent == Path(__file__).parent]
    below = list(frames[own[-1] + 1 :] if own else frames) or list(frames[-1:])
    if len(below) > _MOST_FRAMES:
        below = below[: _MOST_FRAMES // 2] + below[-_MOST_FRAMES // 2 :]
    return "".join(
        StackSummary.from_list([(f.filename, f.lineno or 0, f.name, f.line) for f in below]).format()
    )


def ranks_in_words(ranks: Iterable[int]) -> str:
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def error_for(replies: Sequence[Any], stage: str, timeout: float, recoverable: bool) -> Exception | None:
    """Unless the ranks are `recoverable`, one left waiting by another's exception is lost for good."""
    alike: dict[Silence | None, list[int]] = defaultdict(list)
    for rank, reply in enumerate(replies):
        alike[reply if isinstance(reply, Silence) else None].append(rank)
    causes = [each for kind in (Died, Raised, Waiting) for each in alike if isinstance(each, kind)]
    if not causes:
        return None
    cause = causes[0]
    blamed = [rank for rank, reply in enumerate(replies) if getattr(reply, "what", None) == cause.what]
    lines = [f"{ranks_in_words(blamed)} of {len(replies)} {cause.what}"]
    if not isinstance(cause, Raised):
        lines[0] = f"in the {stage}, {lines[0]}"
    if isinstance(cause, Waiting):
        lines[0] += f" within {timeout:g} s"
        if None in alike:
            lines[0] += f": did {ranks_in_words(alike[None])} leave out a collective?"
        lines.append("if it is only slow, give harness.sharded a longer timeout")
    for silence, ranks in alike.items():
        if len(alike) > 1:
            lines.append(f"{ranks_in_words(ranks)} {silence.what if silence else f'finished the {stage}'}")
        lines += silence.stack.splitlines() if silence else []
    message, stuck = "\n".join(lines), any(isinstance(each, Waiting) for each in causes)
    if isinstance(cause, Died):
        return Fault(message)
    if not isinstance(cause, Raised) or (stuck and not recoverable):
        return RanksStuck(message)
    return (RankLacks if cause.not_implemented else RankError)(message)
