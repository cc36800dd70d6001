"""All that reaches into the private parts of pytest-xdist and execnet."""

import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pytest
from xdist.scheduler import LoadScheduling

from harness.model.errors import UsageError, one_line

# What xdist reports when a worker's process ends without a word.
_VANISHED = "Not properly terminated"
_XDIST_FOLDER = "pyexecnetcache"
_ANSWER_SECONDS = 30


def name_of(spec: Any) -> str:
    """Empty for this machine."""
    return str(spec.via or spec.ssh or spec.vagrant_ssh or (spec.socket or "").rpartition(":")[0])


def is_remote(spec: Any) -> bool:
    return bool(name_of(spec) or spec.chdir)


def exit_code(node: Any, error: object) -> int | None:
    with suppress(OSError, EOFError):
        return node.gateway._io.wait() if error == _VANISHED else None
    return None


def process_of(node: Any) -> "subprocess.Popen[bytes]":
    """That of a worker on this machine."""
    return node.gateway._io.popen  # type: ignore[no-any-return]


def silence(config: pytest.Config) -> None:
    config.pluginmanager.unregister(name="terminaldistreporter")
    session: Any = config.pluginmanager.get_plugin("dsession")
    if session:
        session.terminal = None


def kill_if_busy(node: Any) -> None:
    if not hasattr(node, "workeroutput") and node.gateway.hasreceiver():
        with suppress(OSError, EOFError):
            node.gateway._io.kill()


def queued_after(item: pytest.Item) -> list[pytest.Item]:
    """The items that this process is to run next, in order."""
    items = item.session.items
    for plugin in item.config.pluginmanager.get_plugins():
        # It is sent as source, so its class is not the one that could be imported.
        if type(plugin).__name__ == "WorkerInteractor":
            worker: Any = plugin
            with worker.torun.lock() as queue:
                return [items[at] for at in (worker.nextitem_index, *queue) if isinstance(at, int)]
    return items[items.index(item) + 1 :]


class SocketServers:
    """Makes each `socket=` worker a child of its server, which it would otherwise take down in a crash."""

    def __init__(self, config: pytest.Config, specs: Sequence[Any]) -> None:
        session: Any = config.pluginmanager.get_plugin("dsession")
        manager = session.nodemanager
        self._group = manager.group
        # A host that has the harness has pytest, so xdist need not copy it there, nor needs a folder for it.
        roots = manager.roots = [
            root for root in getattr(manager, "roots", []) if root.name not in ("pytest", "_pytest")
        ]
        servers: dict[str, Any] = {}
        self._servers: dict[int, Any] = {}
        for spec in specs:
            if spec.chdir == _XDIST_FOLDER and not roots:
                spec.chdir = None
            if spec.socket and not spec.installvia:
                if spec.socket not in servers:
                    servers[spec.socket] = _connect(manager.group, spec.socket, f"server{len(servers)}")
                server = self._servers[id(spec)] = servers[spec.socket]
                spec.socket, spec.popen, spec.via = None, True, server.id

    def started(self, spec: Any) -> None:
        """xdist is about to give any `popen` worker this machine's sys.path."""
        if id(spec) in self._servers:
            spec.popen = None

    def can_restart(self, spec: Any) -> bool:
        if id(spec) not in self._servers:
            return True
        spec.popen = True
        return _answers(self._servers[id(spec)])

    def forget_the_lost(self) -> None:
        """execnet would ask a server that is gone to end its workers, and raise."""
        lost = {server.id for server in set(self._servers.values()) if not _answers(server)}
        self._group._gateways[:] = [gateway for gateway in self._group if gateway.spec.via not in lost]


def _answers(server: Any) -> bool:
    try:
        server.remote_exec("pass").waitclose(_ANSWER_SECONDS)
    except (OSError, EOFError):
        return False
    return True


def _connect(group: Any, address: str, name: str) -> Any:
    try:
        return group.makegateway(f"socket={address}//id={name}//execmodel=thread")
    except Exception as error:
        raise UsageError(f"cannot reach a socket server at {address}: {one_line(error)}") from None


class DeviceScheduling(LoadScheduling):
    """xdist's `load` scheduling, with each item kept from the workers that lack its device."""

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
