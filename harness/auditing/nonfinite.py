"""Following each NaN and infinity from the op that made it. Many are harmless, as in a mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from harness.auditing.reading import Worst, address, worst
from harness.auditing.schemas import tensors_in
from harness.auditing.tally import Entry


@dataclass(eq=False)
class Origin:
    entry: Entry
    lines: tuple[str, ...]
    what: str
    inputs: str
    # Whether it reached a loss, a gradient of a parameter, or an update.
    spread: bool = False
    caught: bool = False

    @property
    def harmful(self) -> bool:
        return self.spread and not self.caught

    def __str__(self) -> str:
        at = f", at {', from '.join(self.lines)}" * bool(self.lines)
        fate = "it reached the loss or a parameter" if self.spread else "it reached no loss or parameter"
        fate = "the loss scaler caught it" if self.caught else fate
        return f"{self.what} first arose from {self.inputs} in {self.entry.heading}{at}; {fate}"


class Origins:
    def __init__(self) -> None:
        self._found: dict[tuple[int, Worst], Origin] = {}
        # By buffer: where what it holds came from.
        self._carried: dict[int, Origin] = {}

    @property
    def first(self) -> Origin | None:
        """The first that did harm, or else the first."""
        return min(self._found.values(), key=lambda each: not each.harmful, default=None)

    def follow(
        self, entry: Entry, lines: tuple[str, ...], inputs: Any, outputs: Any, held: Callable[[], Worst]
    ) -> bool:
        """Note one call, and say whether it is an origin. `held` gives the worst in its inputs beforehand."""
        given = worst(outputs)
        if not given:
            for each in tensors_in(outputs) if self._carried else ():
                # Other parts of a larger buffer may hold one still.
                if address(each) and each.nbytes == each.untyped_storage().nbytes():
                    self._carried.pop(address(each), None)
            return False
        before = held()
        carriers = (each for each in tensors_in(inputs) if address(each) in self._carried)
        origin = next((self._carried[address(each)] for each in carriers), None) if before else None
        # A mask's infinity is meant, and has no origin. The NaN or the loss that it turns into has.
        scalar = all(each.numel() == 1 for each in tensors_in(outputs))
        meant = before == Worst.MINUS_INFINITY and given == before
        reduces = scalar and any(each.numel() > 1 for each in tensors_in(inputs))
        is_new = origin is None and (
            not before or (before < given and not meant) or (before == Worst.NAN and reduces)
        )
        if is_new:
            what = "a NaN" if given == Worst.NAN else "an infinity"
            source = ("finite inputs", "an infinite input", "an infinite input", "a NaN that no op made")[
                before
            ]
            origin = self._found.setdefault((id(entry), given), Origin(entry, lines, what, source))
        if origin is not None:
            self._carried |= {address(each): origin for each in tensors_in(outputs) if worst(each)}
            origin.spread |= scalar and entry.phase == "forward"
        return is_new

    def copied(self, originals: Any, copies: Any) -> None:
        for old, new in zip(tensors_in(originals), tensors_in(copies)):
            if address(old) in self._carried:
                self._carried[address(new)] = self._carried[address(old)]

    def caught(self) -> None:
        """Note that a loss scaler looks for overflows in the gradients, and will call the update off."""
        for origin in self._found.values():
            origin.caught |= origin.entry.phase == "backward"

    def arrived(self, value: Any) -> None:
        """Note that this is a parameter, its gradient or an optimizer's state."""
        for each in tensors_in(value) if self._carried else ():
            if address(each) in self._carried and worst(each):
                self._carried[address(each)].spread = True
