"""Which checks run, and how."""

import math
from dataclasses import dataclass

from harness.model.errors import UsageError, unknown_name

CHECKS = (
    "output",
    "gradient",
    "gradcheck",
    "torch-gradcheck",
    "forward-mode",
    "second-order",
    "higher-order",
    "layout",
    "state",
    "modes",
    "shapes",
    "values",
    "forms",
    "errors",
)
# A catalogue's cases are checked to second order in reverse mode, and no further.
_OF_CASES = tuple(check for check in CHECKS if check != "higher-order")
HIGHEST_ORDER = 6
LEVELS = {
    "quick": ("output", "gradient"),
    "standard": tuple(check for check in _OF_CASES if check not in ("modes", "shapes", "values")),
    "thorough": _OF_CASES,
}
# In `skip`, a submodule's name or class follows this.
BACKWARD_OF = "backward of "
QUICK_CASES_PER_OP = 3
THOROUGH_SEEDS = 3
# The other checks derive their own inputs, or ask what no seed changes, so the first seed does for them.
CHECKS_OF_EVERY_SEED = ("output", "gradient", "gradcheck", "forward-mode", "second-order")

# The unit roundoff of each precision that a kernel may declare. TF32 may truncate, so it has a whole step.
PRECISIONS = {
    "float64": 2.0**-53,
    "float32": 2.0**-24,
    "tf32": 2.0**-10,
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
}


@dataclass(frozen=True)
class Settings:
    checks: tuple[str, ...] = LEVELS["standard"]
    # Whether the user named the checks. If not, one that adds nothing in this dtype is skipped.
    named: bool = False
    # Variants and tensors to leave out, by name.
    skip: frozenset[str] = frozenset()
    # The highest that `higher-order` tries.
    order: int = 2
    seed: int = 0
    precision: str | None = None
    slack: float = 1.0
    # Whether anything that was asked for and not compared is an error.
    strict: bool = False
    # Seconds for variants and for explaining a failure. None means no limit.
    budget: float | None = None
    # Whether the checks run in another process.
    isolate: bool = False

    def __post_init__(self) -> None:
        for check in self.checks:
            if check not in CHECKS:
                raise unknown_name("check", check, CHECKS)
        if self.precision is not None and self.precision not in PRECISIONS:
            raise unknown_name("precision", self.precision, PRECISIONS)
        if not (isinstance(self.slack, int | float) and 0 < self.slack < math.inf):
            raise UsageError(f"slack must be a positive, finite number, not {self.slack!r}")
        if self.budget is not None and not (isinstance(self.budget, int | float) and self.budget >= 0):
            raise UsageError(f"budget must be a number of seconds, 0 or more, not {self.budget!r}")
        if not isinstance(self.seed, int) or self.seed < 0:
            raise UsageError(f"seed must be a whole number, 0 or more, not {self.seed!r}")

    @property
    def wants_gradients(self) -> bool:
        return "gradient" not in self.skip and self.checks != ("output",)

    @property
    def waived_backwards(self) -> list[str]:
        return sorted(name.removeprefix(BACKWARD_OF) for name in self.skip if name.startswith(BACKWARD_OF))

    def waives(self, subject: str) -> bool:
        """Whether `skip` names this tensor, such as "the gradient to x", or something that holds it."""
        return any(holds(skipped, subject.removeprefix("the ")) for skipped in self.skip)


def holds(outer: str, name: str) -> bool:
    """Whether `outer` names this tensor, or a module or container that it is in."""
    return name == outer or name.startswith((f"{outer}.", f"{outer}["))
