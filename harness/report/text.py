"""Making any name or message safe to show, and wording counts."""

import re

# What XML 1.0 or UTF-8 cannot hold, what a terminal would obey, and what reorders the text around it.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """`text` with each control character but newline and tab spelled out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def clipped(text: str, limit: int) -> str:
    """`text` with its middle cut out if it is too long: a message ends with its replay command."""
    if len(text) <= limit:
        return text
    kept = (limit - 5) // 2
    return f"{text[:kept]} ... {text[-kept:]}"


def single_line(text: str, limit: int = 300) -> str:
    return clipped(" ".join(printable(text).split()), limit)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: list[str], limit: int) -> str:
    """Such as "add, mul and 3 more"."""
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
