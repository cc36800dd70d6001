"""What one item of a run is."""

from typing import NamedTuple

from harness.model.case import CaseSet, Invalid
from harness.suite.targets import Target


class Entry(NamedTuple):
    """One op, case, dtype, backend and device."""

    case_set: CaseSet
    case: str
    dtype: str
    target: Target
    device: str
    # The case's name in the id. It has a number if another case of the op has taken the name.
    label: str

    @property
    def op(self) -> str:
        return self.case_set.op.name

    @property
    def invalid(self) -> bool:
        return isinstance(self.case_set.cases[self.case], Invalid)

    @property
    def names(self) -> tuple[str, str, str, str]:
        """What a known issue picks it by."""
        return self.op, self.case, self.dtype, self.device

    @property
    def id(self) -> str:
        return f"{self.op}-{self.label}-{self.dtype}-{self.target.backend.name}-{self.device}"
