"""What a verdict must have compared, listed before anything is, and ticked off as comparisons meet it."""

from collections.abc import Hashable
from dataclasses import dataclass

from harness.model.errors import listed


@dataclass
class Obligation:
    # As a message names it: "the gradient to x".
    subject: str
    # The one argument that supplies or waives it, as a clause: 'waive it with skip=["gradient to x"]'.
    remedy: str
    # Why it is still open.
    reason: str
    met: bool = False


class Ledger:
    """A result is a pass only once nothing here is open."""

    def __init__(self) -> None:
        self._obligations: dict[Hashable, Obligation] = {}

    def require(self, key: Hashable, subject: str, remedy: str, reason: str = "nothing reached it") -> None:
        self._obligations.setdefault(key, Obligation(subject, remedy, reason))

    def meet(self, key: Hashable) -> None:
        """Only for a comparison that could have failed, or for the user's own waiver."""
        if key in self._obligations:
            self._obligations[key].met = True

    def explain(self, key: Hashable, reason: str, remedy: str | None = None) -> None:
        """Say why a comparison did not meet it."""
        if obligation := self._obligations.get(key):
            obligation.reason, obligation.remedy = reason, remedy or obligation.remedy

    def is_open(self, key: Hashable) -> bool:
        return key in self._obligations and not self._obligations[key].met

    @property
    def open(self) -> dict[Hashable, Obligation]:
        return {key: obligation for key, obligation in self._obligations.items() if not obligation.met}

    def shortfalls(self) -> list[str]:
        """A sentence for each reason and remedy, as `Result.warnings` holds them."""
        subjects: dict[tuple[str, str], list[str]] = {}
        for obligation in self.open.values():
            subjects.setdefault((obligation.reason, obligation.remedy), []).append(obligation.subject)
        return [
            f"not compared: {listed(names)}, as {reason}; {remedy}"
            for (reason, remedy), names in subjects.items()
        ]
