"""A run's options: those given, over the defaults in `[tool.harness]`."""

import difflib
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from harness.model.errors import UsageError, unknown_name
from harness.model.schemas import validated
from harness.model.toml_files import read_toml

_LISTS = ("paths", "backend", "device", "dtype", "op", "check", "known")
# What `[tool.harness]` may hold.
_KEYS = (*_LISTS, "level", "out", "seed", "timeout", "strict", "workers")
# What decides which items run, and their verdicts.
_SELECTING = (*_LISTS, "level", "seed")
Names = Annotated[list[str], "a string or a list of strings"]


@dataclass(frozen=True)
class Options:
    """Plain data, so that it crosses to any worker."""

    paths: Names = field(default_factory=list)
    backend: Names = field(default_factory=list)
    device: Names = field(default_factory=list)
    dtype: Names = field(default_factory=list)
    op: Names = field(default_factory=list)
    check: Names = field(default_factory=list)
    known: Names = field(default_factory=list)
    level: Annotated[str | None, "a string"] = None
    seed: Annotated[int, "a whole number"] = 0
    out: Annotated[str, "a string"] = "reports"
    # By default only the ops that the user named or wrote need compared numbers; with False, none does.
    strict: Annotated[bool | None, "true or false"] = None
    # 0 is no limit, and None the default.
    timeout: Annotated[float | None, "a number of seconds"] = None
    shard: str | None = None
    resume: bool = False
    draft_known: str | None = None
    workers: Annotated[int | str, 'a whole number or "auto"'] = 1

    @property
    def shard_numbers(self) -> tuple[int, int] | None:
        if self.shard is None:
            return None
        match = re.fullmatch(r"(\d+)/(\d+)", self.shard)
        if not (match and 1 <= int(match[1]) <= int(match[2])):
            raise UsageError(f"the shard must be I/N with I from 1 to N, as in 2/4, not {self.shard!r}")
        return int(match[1]), int(match[2])

    @property
    def selection(self) -> dict[str, Any]:
        """What the shards of one run have in common."""
        chosen = {key: value for key, value in asdict(self).items() if key in _SELECTING}
        return {key: sorted(value) if key in _LISTS else value for key, value in chosen.items()}

    def validate(self) -> None:
        """Refuse all that can be refused without importing a backend or a case."""
        from harness.model.dtypes import dtype_named
        from harness.model.settings import LEVELS, Settings

        for name in self.dtype:
            dtype_named(name)
        Settings(checks=tuple(self.check), seed=self.seed)
        if self.level is not None and self.level not in LEVELS:
            raise unknown_name("level", self.level, LEVELS)
        if self.timeout is not None and not 0 <= self.timeout < math.inf:
            raise UsageError(f"the timeout must be a number of seconds, or 0 for none, not {self.timeout}")
        if not re.fullmatch(r"\d+|auto", str(self.workers)):
            raise UsageError(f'the workers must be a whole number or "auto", not {self.workers!r}')
        for key in (*_LISTS, "out"):
            if "" in (getattr(self, key) if key in _LISTS else [self.out]):
                raise UsageError(f"the option `{key}` is empty; is a variable unset?")
        _ = self.shard_numbers


def resolve(given: Mapping[str, Any], folder: Path) -> Options:
    """The options for a run started in `folder`. What is None or empty in `given` was not given."""
    values = _defaults(folder) | {key: value for key, value in given.items() if value not in (None, [], ())}
    for key, kind, words in (("seed", int, "a whole number"), ("timeout", float, "a number of seconds")):
        try:
            values |= {key: kind(values[key])} if key in values else {}
        except ValueError:
            raise UsageError(f"the {key} must be {words}, not {values[key]!r}") from None
    values |= {key: list(dict.fromkeys(values[key])) for key in _LISTS if key in values}
    options = Options(**values)
    options.validate()
    return options


def _defaults(folder: Path) -> dict[str, Any]:
    """`[tool.harness]` of the nearest pyproject.toml, with its paths made relative to `folder`."""
    file = next(filter(Path.is_file, (path / "pyproject.toml" for path in (folder, *folder.parents))), None)
    if file is None:
        return {}
    document = read_toml(file, str(file))
    for path in _near_misses(document):
        name = ".".join(key if "." not in key else f'"{key}"' for key in path)
        raise UsageError(f"[{name}] in {file} would be ignored: the table is called [tool.harness]")
    tools = document.get("tool")
    table = tools.get("harness", {}) if isinstance(tools, dict) else {}
    try:
        if not isinstance(table, dict):
            raise UsageError("it must be a table")
        lone = {key: [value] for key, value in table.items() if key in _LISTS and isinstance(value, str)}
        values = validated(Options, table | lone, keys=_KEYS)
    except UsageError as error:
        raise UsageError(f"[tool.harness] in {file}: {error}") from None

    def rebased(path: str) -> str:
        return path if not path or os.path.isabs(path) else os.path.relpath(file.parent / path, folder)

    for key in values.keys() & {"paths", "known"}:
        values[key] = list(map(rebased, values[key]))
    if "backend" in values:
        values["backend"] = [rebased(spec) if ".py:" in spec else spec for spec in values["backend"]]
    if "out" in values:
        values["out"] = rebased(values["out"])
    return values


def _near_misses(table: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The tables that were meant for [tool.harness], by their name or by their name and keys."""
    for key, value in table.items():
        here = (*path, key)
        for inner in value if isinstance(value, list) else [value]:
            if here == ("tool", "harness") or not isinstance(inner, dict):
                continue
            words = re.findall("[a-z]+", re.sub(r"tools?|grad(ient)?s?", " ", key.lower()))
            alike = [word for word in words if difflib.get_close_matches(word, ["harness"], cutoff=0.82)]
            # Deeper down, or in a longer name, it may be a dependency, an environment or another tool.
            by_name = len(here) <= 2 and len(words) == 1 and inner is value
            option_keys = sum(name.lower() in _KEYS for name in inner)
            if alike and (by_name or option_keys > len(inner) / 2):
                yield here
            yield from _near_misses(inner, here)
