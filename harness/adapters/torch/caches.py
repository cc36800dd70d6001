"""What a function remembers between calls, in attributes, dicts, variables and `functools` caches.

A reference must not remember: a table from its float64 run would turn up in a later run, or in the caller's.
"""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from operator import is_
from typing import Any

import torch

from harness.adapters.torch.captures import Captures, Ref
from harness.model import objects

# A group of variables, and the new values that a call gave some of them.
Changes = list[tuple[Ref, dict[Any, Any]]]


class Watch:
    """The changes since it was made. They are undone if `forgets` is set when `watching` ends."""

    def __init__(self, captures: Captures, forgets: bool, counts: bool = False) -> None:
        """With `counts`, plain numbers outside a module are undone too."""
        self.forgets = forgets
        self.undone: Changes = []
        self._before = [(ref, ref.get(), True) for ref in captures.attributes]
        self._before += [(ref, ref.get(), counts) for ref in captures.tables]
        self._misses = [(memo, memo.cache_info().misses) for memo in captures.memos]

    def undo(self) -> None:
        for ref, before, wholly in self._before:
            after = ref.get()
            if after.keys() == before.keys() and all(map(is_, after.values(), before.values())):
                continue
            new = {key: after[key] for key in after if key not in before or before[key] is not after[key]}
            # A count of calls, or a kernel that was built, is left alone.
            gone = [before[key] for key in before.keys() - after.keys()]
            if (new or gone) and (wholly or _has_tensors([*new.values(), *gone])):
                self.undone.append((ref, new))
                ref.set(before)
        for memo, misses in self._misses:
            if memo.cache_info().misses != misses:
                _clear_of_tensors(memo)


@contextmanager
def watching(captures: Captures, forgets: bool = True, counts: bool = False) -> Iterator[Watch]:
    watch = Watch(captures, forgets, counts)
    try:
        yield watch
    finally:
        if watch.forgets:
            watch.undo()


@contextmanager
def left_as_found(*functions: Any) -> Iterator[None]:
    """A function may cache what it computed, and that must not be a float64 or made-up tensor afterwards."""
    with ExitStack() as stack:
        for captures in map(Captures, functions):
            for ref in captures.attributes:
                stack.callback(ref.set, ref.get())
            for generator in captures.generators:
                stack.callback(generator.set_state, generator.get_state())
            for memo, refs in captures.memos.items():
                if not _has_tensors(gc.get_referents(memo)):
                    stack.callback(_clear_of_tensors, memo)
                    continue
                # Entries cannot be put back, so the check fills an empty twin.
                twin = lru_cache(**memo.cache_parameters())(memo.__wrapped__)
                for ref in refs:
                    stack.callback(ref.set, memo)
                    ref.set(twin)
        yield


def _clear_of_tensors(memo: Any) -> None:
    if _has_tensors(gc.get_referents(memo)):
        memo.cache_clear()


def _has_tensors(values: list[Any]) -> bool:
    return bool(objects.leaves(values, torch.Tensor))


def redo(stack: ExitStack, changes: Changes) -> None:
    """Until `stack` is closed: a backward may read what its forward left."""
    for ref, new in changes:
        before = ref.get()
        stack.callback(_take_back, ref, new, before)
        ref.set(before | new)


def _take_back(ref: Ref, new: dict[Any, Any], before: dict[Any, Any]) -> None:
    """The others, such as `training`, may have been set since."""
    others = {key: value for key, value in ref.get().items() if key not in new}
    ref.set(others | {key: before[key] for key in new if key in before})
