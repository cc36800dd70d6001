"""What a function remembers between calls, in attributes, dicts, variables and `functools` caches.

A reference must not remember: a table from its float64 run would turn up in a later run, or in the caller's.
"""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from harness.adapters.torch.captures import Captures, Ref
from harness.model import objects

# A group of variables, and the new values that a call gave some of them.
Changes = list[tuple[Ref, dict[Any, Any]]]


class Caches:
    def __init__(self, fn: Any) -> None:
        holdings = Captures(fn)
        self._attributes, self._others, self._memos = holdings.attributes, holdings.tables, holdings.memos

    @contextmanager
    def watched(self) -> Iterator["Watch"]:
        watch = Watch(self._attributes, self._others, self._memos)
        try:
            yield watch
        finally:
            if watch.forgets:
                watch.undo()


class Watch:
    """One call's changes. They are undone if `forgets` is set by the end of the call."""

    def __init__(self, attributes: list[Ref], others: list[Ref], memos: list[Any]) -> None:
        self.forgets = False
        self.undone: Changes = []
        self._before = [(each, each.get(), True) for each in attributes]
        self._before += [(each, each.get(), False) for each in others]
        self._misses = [(each, each.cache_info().misses) for each in memos]

    def undo(self) -> None:
        for home, before, of_module in self._before:
            after = home.get()
            new = {key: each for key, each in after.items() if key not in before or before[key] is not each}
            # A count of calls, or a kernel that was built, is left alone.
            if new and (of_module or _has_tensors([*new.values()])):
                self.undone.append((home, new))
                home.set(before)
        for memo, misses in self._misses:
            if memo.cache_info().misses != misses and _has_tensors(gc.get_referents(memo)):
                memo.cache_clear()


def _has_tensors(values: list[Any]) -> bool:
    return bool(objects.leaves(values, torch.Tensor))


def redo(stack: ExitStack, changes: Changes) -> None:
    """Until `stack` is closed: a backward may read what its forward left."""
    for home, new in changes:
        before = home.get()
        stack.callback(_take_back, home, new, before)
        home.set(before | new)


def _take_back(home: Ref, new: dict[Any, Any], before: dict[Any, Any]) -> None:
    """The others, such as `training`, may have been set since."""
    others = {key: each for key, each in home.get().items() if key not in new}
    home.set(others | {key: before[key] for key in new if key in before})
