"""Where workers run. All that reaches into execnet's gateways and specs is here."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pytest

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


def kill_if_busy(node: Any) -> None:
    if not hasattr(node, "workeroutput") and node.gateway.hasreceiver():
        with suppress(OSError, EOFError):
            node.gateway._io.kill()


class Relays:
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
        self._group._gateways[:] = [each for each in self._group if each.spec.via not in lost]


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
