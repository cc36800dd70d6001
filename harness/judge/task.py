"""One call of one implementation, with all that is needed to judge it."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from harness.backends.protocol import Backend
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.model.obligations import Ledger
from harness.model.result import Outcome, Result
from harness.model.settings import Settings
from harness.model.structure import Structure
from harness.oracles.protocol import Oracle

Value = TypeVar("Value")


@dataclass(frozen=True)
class Treatment:
    """How the engine treats a task. A user's function gets all of this, and an op with a definition none."""

    # What the function may rely on is read from its example, since nothing declares it.
    infers_contract: bool
    # The example is meant to show every tensor, and is the only one. A case may be trivial on purpose.
    stands_alone: bool
    # The function may round more than its reference, if it is right in float64.
    allows_other_algorithm: bool
    # Its own ops are watched, and variants are tried for the slips of hand-written kernels.
    looks_inside: bool
    # Somebody waits for the result, and can waive a variant with `skip`.
    is_interactive: bool


USERS_FUNCTION = Treatment(True, True, True, True, True)
DEFINED_OP = Treatment(False, False, False, False, False)


@dataclass
class Context:
    """What one check has learnt so far. A task that is derived from another shares its context."""

    started: float = field(default_factory=time.monotonic)
    # Whether the reference runs on the CPU as well as on the example's device, once that is known.
    runs_on_cpu: bool | None = None
    # Whether the function has given the reference's very bits whenever that was tried.
    repeats_reference: bool = True
    # By position: the example's own values, where the call that variants start from has others.
    initial_values: dict[int, Array] = field(default_factory=dict)
    # The changes of arguments, by path, that have passed so far or that the function has refused.
    sound_changes: list[dict[str, Any]] = field(default_factory=list)
    # The variants that have failed so far.
    failed_variants: set[str] = field(default_factory=set)
    # What `Task.once` has computed.
    facts: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Task:
    id: str
    # Only a name, for results and saved failures.
    case: str
    dtype: str
    call: Call
    backend: Backend
    # The backend's entry for the op.
    fn: Any
    oracle: Oracle
    settings: Settings
    treatment: Treatment = USERS_FUNCTION
    # Whether the call must be refused.
    invalid: bool = False
    # False where the gradient is on purpose not the derivative.
    derivative: bool = True
    # False if its gradient is only a chain of PyTorch's own rules.
    has_own_backward: bool = True
    # Positions that reach a rejection sampler. Its gradient is a quantile's, which its draws do not follow.
    sampled: tuple[int, ...] = ()
    # What every input of the harness's making must satisfy. It is given a Call on the CPU.
    assume: Callable[[Call], bool] | None = None
    # The `time.monotonic()` after which no variant is started and no failure is explained further.
    deadline: float = math.inf
    # Whether `settings.precision` is that of autocast, which leaves float64 alone.
    autocast: bool = False
    # What must be compared. Each comparison ticks off what it could have failed on.
    ledger: Ledger = field(default_factory=Ledger)
    # Positions of the tensors that variants leave alone, such as those that the reference is not given.
    unshared: tuple[int, ...] = ()
    # By position among the outputs: the state that the call updates, and that was finite before it.
    finite_state: Mapping[int, str] = field(default_factory=dict)
    # If a backward changes state: the same call as a whole step, with that state for its outputs.
    whole_step: "Task | None" = None
    # For a module: the verdict on a call in training mode, which needs a task of its own.
    in_training: Callable[[Call], Outcome] | None = None
    # The outputs of a call, and the same call from the state that it leaves, if that is another.
    advance: Callable[[Call], tuple[Sequence[Array], Call | None]] | None = None
    # Is shown each valid variant before it is compared.
    on_variant: Callable[[Call], None] | None = None
    # What tangents and finite differences keep of a call's input, given its position.
    structure: Callable[["Task", Call, int], Structure] = lambda *_: Structure()
    # Whether the verdict is a failure already, so that the answer only decides a hint or a waiver.
    is_rerun: bool = False
    context: Context = field(default_factory=Context)

    def once(self, compute: Callable[["Task"], Value]) -> Value:
        """`compute(self)`, for a fact about the example and its reference."""
        key, facts = (compute, self.call, self.oracle), self.context.facts
        if key not in facts:
            facts[key] = compute(self)
        return facts[key]  # type: ignore[no-any-return]

    def result(self, status: str, checks: dict[str, Outcome] | None = None) -> Result:
        names = self.id, self.call.op, self.case, self.dtype, self.backend.name, self.call.device
        return Result(*names, status, checks or {})

    @property
    def wants_gradients(self) -> bool:
        return self.settings.wants_gradients

    @property
    def needs_differences(self) -> bool:
        """Whether only finite differences can say that a gradient is right."""
        return not self.oracle.independent and "gradcheck" not in self.settings.skip
