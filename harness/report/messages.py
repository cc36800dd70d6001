"""All that takes a finished message apart. A result that was read from JSON has the text alone."""

import shlex

from harness.model.result import Result
from harness.report.coverage import why_no_numbers


def describe(result: Result) -> str:
    """The whole message, from the result's id to its replay command."""
    text = result.message.strip() or result.status
    if not text.startswith(result.id):
        text = f"{result.id}: {text}"
    return text if not result.replay or result.replay in text else f"{text}\n  {result.replay}"


def without_id(result: Result) -> str:
    return result.message.removeprefix(f"{result.id}:").strip()


def reason(result: Result) -> str:
    """The first line, without the id."""
    return why_no_numbers(result) or without_id(result).partition("\n")[0] or result.status


def details(result: Result) -> str:
    """The other lines, without their indent or the replay command."""
    lines = describe(result).split("\n")[1:]
    return "\n".join(line.removeprefix("  ") for line in lines if line.strip() not in ("", result.replay))


def point_at(result: Result, copy: str) -> None:
    """Make the result name a copy of its saved failure."""
    old, new = shlex.quote(str(result.saved)), shlex.quote(copy)
    result.saved, result.message = copy, result.message.replace(old, new)
    result.replay = result.replay and result.replay.replace(old, new)


def mark_unsaved(result: Result, why: str) -> None:
    """Put `why` in the place of the replay command."""
    result.message = result.message.replace(str(result.replay), why)
    result.saved = result.replay = None
