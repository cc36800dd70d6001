"""Grouping results."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from harness.model.result import Result
from harness.report.text import first_few

Key = TypeVar("Key")
Groups = dict[Key, list[Result]]


def grouped(results: Iterable[Result], key: Callable[[Result], Key]) -> Groups[Key]:
    return indexed(results, lambda result: [key(result)])


def indexed(results: Iterable[Result], keys: Callable[[Result], Iterable[Key]]) -> Groups[Key]:
    """Each result under every one of its keys."""
    groups = defaultdict(list)
    for result in results:
        for key in keys(result):
            groups[key].append(result)
    return dict(groups)


def commonest_first(groups: Groups[Key]) -> Groups[Key]:
    return dict(sorted(groups.items(), key=lambda pair: -len(pair[1])))


def item_count(*groupings: Groups[Key]) -> int:
    return len({id(result) for groups in groupings for results in groups.values() for result in results})


def ops_of(results: list[Result], limit: int = 6) -> str:
    return first_few(sorted({result.op for result in results}), limit)
