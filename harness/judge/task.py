"""One call of one implementation, with all that is needed to judge it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from harness.backends.protocol import Backend
from harness.model.call import Call
from harness.model.obligations import Ledger
from harness.model.settings import Settings
from harness.oracles.protocol import Oracle


@dataclass(frozen=True, eq=False)
class Task:
    id: str
    case: str
    dtype: str
    call: Call
    backend: Backend
    # The backend's entry for the op.
    fn: Any
    oracle: Oracle
    settings: Settings
    # Whether the call must be refused.
    invalid: bool = False
    # False where the gradient is on purpose not the derivative.
    derivative: bool = True
    # What every input of the harness's making must satisfy. It is given a Call on the CPU.
    assume: Callable[[Call], bool] | None = None
    # The `time.monotonic()` after which no variant is started and no failure is explained further.
    deadline: float = math.inf
    # Whether `settings.precision` is that of autocast, which leaves float64 alone.
    autocast: bool = False
    # What must be compared. Each comparison ticks off what it could have failed on.
    ledger: Ledger = field(default_factory=Ledger)
    # Positions of the tensors that the reference is not given, and which variants therefore leave alone.
    unshared: tuple[int, ...] = ()
    # By position among the outputs: the state that the call updates, and that was finite before it.
    finite_state: Mapping[int, str] = field(default_factory=dict)
    # If a backward changes state: the same call as a whole step, with that state for its outputs.
    whole_step: "Task | None" = None
    # Is shown each valid variant before it is compared.
    on_variant: Callable[[Call], None] | None = None

    @property
    def wants_gradients(self) -> bool:
        return "gradient" not in self.settings.skip and self.settings.checks != ("output",)

    @property
    def needs_differences(self) -> bool:
        """Whether only finite differences can say that a gradient is right."""
        return not self.oracle.independent and "gradcheck" not in self.settings.skip
