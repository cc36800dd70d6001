"""How a worker speaks to the controller: by calling methods of its Seat, here or over a channel.

Reports would not do, since they are lost in a crash, and pytest keeps every one in the worker's memory.
"""

from typing import Any, Protocol


class Link(Protocol):
    def tell(self, method: str, *args: Any) -> None: ...
    def ask(self, method: str, *args: Any) -> Any: ...


class DirectLink:
    def __init__(self, seat: object) -> None:
        self._seat = seat

    def tell(self, method: str, *args: Any) -> None:
        self.ask(method, *args)

    def ask(self, method: str, *args: Any) -> Any:
        return getattr(self._seat, method)(*args)


class ChannelLink:
    """Only plain builtins cross."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel

    def tell(self, method: str, *args: Any) -> None:
        self._channel.send((method, False, args))

    def ask(self, method: str, *args: Any) -> Any:
        self._channel.send((method, True, args))
        return self._channel.receive()
