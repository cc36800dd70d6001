"""Following each NaN and infinity from the op that made it. Many are harmless, as in a mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from harness.auditing.reading import Worst, address, worst
from harness.auditing.schemas import tensors_in
from harness.auditing.tally import CountedCall

_SOURCES = {Worst.FINITE: "finite inputs", Worst.NAN: "a NaN that no op made"}


@dataclass(eq=False)
class Origin:
    call: CountedCall
    what: str
    inputs: str
    # Whether it reached a loss, a gradient of a parameter, or an update.
    spread: bool = False
    caught: bool = False

    @property
    def harmful(self) -> bool:
        return self.spread and not self.caught

    def __str__(self) -> str:
        at = f", at {', from '.join(self.call.site.lines)}" if self.call.site.lines else ""
        fate = "it reached the loss or a parameter" if self.spread else "it reached no loss or parameter"
        fate = "the loss scaler caught it" if self.caught else fate
        return f"{self.what} first arose from {self.inputs} in {self.call.entry.heading}{at}; {fate}"


class Origins:
    def __init__(self) -> None:
        self._found: dict[tuple[int, Worst], Origin] = {}
        # By buffer: where what it holds came from.
        self._carried: dict[int, Origin] = {}

    @property
    def first(self) -> Origin | None:
        """The first that did harm, or else the first."""
        return min(self._found.values(), key=lambda origin: not origin.harmful, default=None)

    def follow(self, call: CountedCall, inputs: Any, outputs: Any, held: Callable[[], Worst]) -> bool:
        """Note one call, and say whether it is an origin. `held` gives the worst in its inputs beforehand."""
        given = worst(outputs)
        if not given:
            for tensor in tensors_in(outputs) if self._carried else ():
                # Other parts of a larger buffer may hold one still.
                if address(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes():
                    self._carried.pop(address(tensor), None)
            return False
        before = held()
        carried = (self._carried.get(address(tensor)) for tensor in tensors_in(inputs))
        origin = next(filter(None, carried), None) if before else None
        scalar = all(tensor.numel() == 1 for tensor in tensors_in(outputs))
        reduces = scalar and any(tensor.numel() > 1 for tensor in tensors_in(inputs))
        # A mask's infinity is meant, and has no origin. The NaN or the loss that it turns into has.
        is_new = origin is None and (before < given or (before == Worst.NAN and reduces))
        if is_new:
            what = "a NaN" if given == Worst.NAN else "an infinity"
            source = _SOURCES.get(before, "an infinite input")
            origin = self._found.setdefault((id(call.entry), given), Origin(call, what, source))
        if origin is not None:
            self._carried |= {address(tensor): origin for tensor in tensors_in(outputs) if worst(tensor)}
            origin.spread |= scalar and call.site.phase == "forward"
        return is_new

    def copied(self, originals: Any, copies: Any) -> None:
        for old, new in zip(tensors_in(originals), tensors_in(copies)):
            if address(old) in self._carried:
                self._carried[address(new)] = self._carried[address(old)]

    def caught(self) -> None:
        """Note that a loss scaler looks for overflows in the gradients, and will call the update off."""
        for origin in self._found.values():
            origin.caught |= origin.call.site.phase == "backward"

    def arrived(self, value: Any) -> None:
        """Note that this is a parameter, its gradient or an optimizer's state."""
        for tensor in tensors_in(value) if self._carried else ():
            if address(tensor) in self._carried and worst(tensor):
                self._carried[address(tensor)].spread = True
