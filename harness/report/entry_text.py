"""Known-issues entries as TOML, with the symptoms that a run has measured."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from harness.backends.symptoms import Pin, Symptom
from harness.model.result import Result
from harness.report.text import printable

# On a measured size, for other seeds and machines.
HEADROOM = 1.5
_MESSAGE_LENGTH = 100


def completed_entries(results: Iterable[Result]) -> list[str]:
    """Each entry that is too vague for the failures that it names, with their symptoms filled in."""
    found: dict[tuple[str, str], tuple[dict[str, Any], list[Symptom]]] = {}
    for result in results:
        for vague in result.vague_entries:
            key = vague["place"], json.dumps(vague["entry"])
            found.setdefault(key, (vague["entry"], []))[1].extend(vague["symptoms"])
    return [
        entry_text(entry | {"symptoms": [*entry.get("symptoms", ()), *pins(symptoms)]}, [place])
        for (place, _), (entry, symptoms) in found.items()
    ]


def entry_text(entry: Mapping[str, Any], comments: Iterable[str] = ()) -> str:
    """The reason comes last."""
    lines = [*(f"# {printable(line)}" for text in comments for line in text.split("\n")), "[[issue]]"]
    for key in sorted(entry, key=lambda key: key == "reason"):
        if key == "symptoms" and entry[key][1:]:
            lines += ["symptoms = [", *(f"    {_toml(pin)}," for pin in entry[key]), "]"]
        else:
            lines.append(_pair(key, entry[key]))
    return "\n".join(lines)


def in_ascii(text: str) -> str:
    """The same TOML, for a stream that takes nothing else."""
    return "".join(char if char.isascii() else _escape(char) for char in text)


def pins(symptoms: Iterable[Symptom]) -> list[dict[str, Any]]:
    """The fewest pins that describe `symptoms`."""
    found: dict[tuple[Any, ...], dict[str, Any]] = {}
    for symptom in symptoms:
        pin: dict[str, Any] = {
            key: _shown(symptom[key]) for key in ("tensor", "kind", "message", "variant") if key in symptom
        }
        if "message" in pin:
            pin["message"] = _pattern(pin["message"])
        pin = found.setdefault(tuple(pin.items()), pin)
        if "size" in symptom:
            size = _rounded_up(symptom["size"] * HEADROOM)
            pin["size"] = max(pin.get("size", 0), size if symptom["kind"] == "value" else min(size, 1.0))
    return [found[key] for key in sorted(found)]


def _shown(text: str) -> str:
    """With a wildcard for each character that cannot be shown."""
    return "".join(char if printable(char) == char else "*" for char in text)


def _pattern(message: str) -> str:
    """Without the shapes and other numbers, which differ from case to case, unless they are all it says."""
    headline, colon, detail = message.partition(": ")
    headline = re.sub(r"\([\d, ]*\)", "(*)", headline)
    pattern = headline + colon + re.sub(r"\b(0x[0-9a-f]+|\d+)\b([-+., ]+\d+\b)*", "*", detail)
    if len(pattern) > _MESSAGE_LENGTH:
        pattern = f"{pattern[:_MESSAGE_LENGTH].rstrip('*')}*"
    return message if Pin(message=pattern).is_vague else pattern


def _rounded_up(size: float) -> float:
    size = max(size, 1e-300)
    step = 10.0 ** (math.floor(math.log10(size)) - 1)
    return float(f"{math.ceil(size / step - 1e-9) * step:.2g}")


def _pair(key: str, value: Any) -> str:
    return f"{key if re.fullmatch('[A-Za-z0-9_-]+', key) else _toml(key)} = {_toml(value)}"


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_pair(*pair) for pair in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if printable(char) == char else _escape(char) for char in text)


def _escape(character: str) -> str:
    return f"\\u{ord(character):04x}" if ord(character) < 0x10000 else f"\\U{ord(character):08x}"
