"""The evidence behind a failure: what was run, and where it differed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.model.call import Call
from harness.model.dtypes import Array, map_present


@dataclass(frozen=True)
class Policy:
    """What a variant tells the judge about itself."""

    # Whether its values were made up to be hard.
    extreme: bool = False
    # Whether its sizes were made up.
    resized: bool = False
    # Whether it is made to bring out rounding errors, so that a small one counts.
    tests_rounding: bool = False
    # Whether its cotangents have random signs. One sign brings out a sum that stalls.
    signed: bool = True
    # Whether few callers have such an input, so that any other failure is reported first.
    rare: bool = False
    # Whether the kernel may decline it by raising in the forward, and in the backward.
    forward_may_refuse: bool = True
    backward_may_refuse: bool = True
    # Where it may not, "not implemented" still counts as a refusal, unless this is unset.
    may_be_unimplemented: bool = True


@dataclass(frozen=True, eq=False)
class Sample:
    """The inputs and cotangents that one check ran on: all that is needed to run it again."""

    check: str
    call: Call
    # One per output, None for those that are not floating. None for the lot has them drawn afresh.
    cotangents: Sequence[Array | None] | None = None
    # The name that `skip` takes, such as "transposed" or "size-1"; empty for the example itself.
    variant: str = ""
    # The variant in words, such as "x transposed".
    detail: str = ""
    # It applies to a variant only. It is not stored: a check knows its variants by name.
    policy: Policy = Policy()

    def on_host(self) -> "Sample":
        """With NumPy arrays in place of any that live on a device."""
        arrays = *self.call.arrays, *(self.cotangents or ())
        if all(array is None or type(array) is np.ndarray for array in arrays):
            return self
        call = self.call.with_arrays(list(map(np.asarray, self.call.arrays)))
        return replace(
            self, call=call, cotangents=self.cotangents and map_present(np.asarray, self.cotangents)
        )


@dataclass(frozen=True, eq=False)
class Mismatch:
    """One tensor that is wrong. The arrays share a shape, and floating ones are 64-bit."""

    # "output", "gradient", "tangent" or "second derivative".
    kind: str
    # Position among the outputs or, for a gradient, among the call's arrays.
    position: int
    # As a message names it: "the gradient to x".
    subject: str
    actual: Array
    expected: Array
    bound: Array
    wrong: Array

    def is_within(self, bounds: float) -> bool:
        return bool((np.abs(self.actual * 1.0 - self.expected) <= bounds * self.bound)[self.wrong].all())

    def on_host(self) -> "Mismatch":
        arrays = map(np.asarray, (self.actual, self.expected, self.bound, self.wrong))
        return Mismatch(self.kind, self.position, self.subject, *arrays)


@dataclass(frozen=True, eq=False)
class Finding:
    sample: Sample
    # One line: "the gradient to x is wrong".
    headline: str
    # Empty where no values were compared: an exception, a wrong shape, an overwritten input.
    mismatches: Sequence[Mismatch] = ()
    # Further lines of the message.
    lines: Sequence[str] = ()
    # Whether the mismatches hold every wrong element, and not just one that a search has located.
    complete: bool = True
    # What the implementation raised, as its class and first line.
    raised: str | None = None
    # Whether it took the process or the device down, so that its inputs must not be run here again.
    fatal: bool = False
    # If a variant failed: the names that `skip` must hold for its check to pass.
    waiver: tuple[str, ...] = ()

    @property
    def kind(self) -> str | None:
        """That of the first wrong tensor."""
        return self.mismatches[0].kind if self.mismatches else None

    def has_no_value(self, kind: str = "output") -> bool:
        """Whether all that is wrong is NaN or infinity, which nobody takes for an answer, in such tensors."""
        return bool(self.mismatches) and all(
            mismatch.kind == kind and not np.isfinite(mismatch.actual[mismatch.wrong]).any()
            for mismatch in self.mismatches
        )
