"""How a worker speaks to the controller: by calling methods of its WorkerProxy, here or over a channel.

Reports would not do, since they are lost in a crash, and pytest keeps every one in the worker's memory.
"""

from typing import Any, Protocol


class Connection(Protocol):
    def notify(self, method: str, *args: Any) -> None: ...
    def call(self, method: str, *args: Any) -> Any: ...


class DirectConnection:
    def __init__(self, proxy: object) -> None:
        self._proxy = proxy

    def notify(self, method: str, *args: Any) -> None:
        self.call(method, *args)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._proxy, method)(*args)


class ChannelConnection:
    """Only plain builtins cross."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel

    def notify(self, method: str, *args: Any) -> None:
        self._channel.send((method, False, args))

    def call(self, method: str, *args: Any) -> Any:
        self._channel.send((method, True, args))
        return self._channel.receive()
