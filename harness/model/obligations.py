"""What a verdict must have compared, listed before anything is, and ticked off as comparisons meet it."""

from collections.abc import Hashable
from dataclasses import dataclass

from harness.model.errors import listed
from harness.model.failure import as_skip
from harness.model.settings import Settings


@dataclass
class Obligation:
    # As a message names it: "the gradient to x".
    subject: str
    # How to supply it, as a clause: "pass the tensor as an input".
    remedy: str
    # Why it is still open.
    reason: str
    met: bool = False
    # What `skip` takes to waive it. If None, `remedy` names the argument that does.
    waiver: str | None = None


class Ledger:
    """A result is a pass only once nothing here is open."""

    def __init__(self) -> None:
        self._obligations: dict[Hashable, Obligation] = {}

    def require(self, key: Hashable, subject: str, remedy: str, reason: str = "nothing reached it") -> None:
        self._obligations.setdefault(key, Obligation(subject, remedy, reason))

    def owe(self, subject: str, remedy: str, reason: str, settings: Settings, key: Hashable = None) -> None:
        """Require what `skip` can waive by name, such as "gradient to x". By default it is its own key."""
        waived, waiver = settings.waives(subject), subject.removeprefix("the ")
        self._obligations.setdefault(key or subject, Obligation(subject, remedy, reason, waived, waiver))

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

    @property
    def subjects(self) -> list[str]:
        return [obligation.subject for obligation in self._obligations.values()]

    def shortfalls(self) -> list[str]:
        """A sentence for each reason and remedy, as `Result.warnings` holds them."""
        groups: dict[tuple[str, str], dict[str, str | None]] = {}
        for owed in self.open.values():
            groups.setdefault((owed.reason, owed.remedy), {})[owed.subject] = owed.waiver
        sentences = []
        for (reason, remedy), subjects in groups.items():
            if waivers := list(filter(None, subjects.values())):
                remedy += f", or waive it with {as_skip(waivers)}"
            sentences.append(f"not compared: {listed(list(subjects))}, as {reason}; {remedy}")
        return sentences
