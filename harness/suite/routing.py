"""xdist's `load` scheduling, with each item kept from the workers that lack its device."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pytest
from xdist.scheduler import LoadScheduling


class DeviceScheduling(LoadScheduling):
    def __init__(
        self, config: pytest.Config, log: Any, out_of_reach: Callable[[Any], tuple[str, ...]]
    ) -> None:
        super().__init__(config, log)
        self._out_of_reach = out_of_reach

    def schedule(self) -> None:
        super().schedule()
        for node in self.nodes if self.collection else ():
            self.check_schedule(node)

    def check_schedule(self, node: Any, duration: float = 0) -> None:
        super().check_schedule(node, duration)
        # A worker holds its last item back until it has another, or is told that there is none for it.
        if len(self.node2pending[node]) < 2 and not node.shutting_down:
            node.shutdown()

    def _send_tests(self, node: Any, num: int) -> None:
        ids, endings = self.collection or [], self._out_of_reach(node)
        if endings and self._is_mixed():
            self.pending.sort(key=lambda index: ids[index].endswith(endings))
            num = sum(not ids[index].endswith(endings) for index in self.pending[:num])
        # A worker that has just died gives its items back once xdist has noticed.
        with suppress(OSError):
            super()._send_tests(node, num)

    def _is_mixed(self) -> bool:
        return len({self._out_of_reach(node) for node in self.node2collection}) > 1
