"""Showing a backend the calls of its next items, if it has a `prepare`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import pytest

from harness.backends.protocol import Backend
from harness.model.call import Call
from harness.suite import judging, known_crashes
from harness.suite.items import CaseItem

ITEMS_AHEAD = 32


class Lookahead:
    def __init__(self) -> None:
        self._shown: list[CaseItem] = []
        self._paused_for = 0

    def pause(self) -> None:
        """A crash may have come from preparing a later item, which is then left to crash alone."""
        self._paused_for = ITEMS_AHEAD

    def reach(self, item: CaseItem, restart_clock: Callable[[], None]) -> None:
        backend = item.entry.target.backend
        self._paused_for -= 1
        if type(backend).prepare is Backend.prepare or self._paused_for >= 0 or item in self._shown:
            return
        from harness.suite.xdist_internals import queued_after

        later = (other for other in queued_after(item) if isinstance(other, CaseItem))
        alike = (other for other in later if other.entry.target is item.entry.target)
        self._shown = [item, *islice(alike, ITEMS_AHEAD - 1)]
        with warnings.catch_warnings(action="ignore"):
            backend.prepare(self._calls(restart_clock))
        restart_clock()

    def _calls(self, restart_clock: Callable[[], None]) -> Iterator[tuple[Any, Call]]:
        for entry in (item.entry for item in self._shown):
            restart_clock()
            if entry.invalid or entry.target.devices[entry.device] or known_crashes.expected(entry):
                continue
            task = None
            # A case that cannot be built is reported by its own item.
            with suppress(Exception, pytest.skip.Exception):
                task = judging.task_for(entry)
            if task and task.fn is not None and not task.declared.left_out:
                yield task.fn, task.call if task.wants_gradients else task.call.with_wrt(())
