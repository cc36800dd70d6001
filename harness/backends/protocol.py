"""What a backend is: a forward that returns its outputs and a pullback. All else is optional."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from harness.backends.declarations import Conventions, Limits
from harness.model.call import Call, Rule
from harness.model.dtypes import BOOL, INTEGERS, WIDE_FLOATS, Array
from harness.model.tree import Slot

Arrays = Sequence[Array | None]


class NoGraph(NotImplementedError):
    """The gradients are constants to the framework, so second derivatives would silently be zero."""


class Run(NamedTuple):
    """A finished forward. A plain `(outputs, pullback)` pair does as well."""

    # As NumPy arrays, with bfloat16 as `ml_dtypes.bfloat16`.
    outputs: Sequence[Array]
    # From one cotangent per output (None for those that are not floating) to one gradient per entry of
    # `call.wrt`, where None means zero. It may be called more than once.
    pullback: Callable[[Arrays], Arrays] | None
    # The present contents of the inputs, the outputs and the last cotangents. Needed only by a backend that
    # works on copies: otherwise the arrays themselves are looked at.
    read_back: Callable[[], tuple[Arrays, Arrays, Arrays]] | None = None
    # The device of each output.
    devices: Sequence[str] | None = None


class Backend:
    """Subclass this, list `ops` and write `forward`."""

    # Op name to implementation. Only these ops are run.
    ops: Mapping[str, Any] = {}
    # What it runs in. A report lists the other dtypes as not run.
    dtypes: Collection[str] = WIDE_FLOATS + INTEGERS + BOOL
    # The devices tried by default.
    devices: Sequence[str] = ("cpu",)
    # Whether `forward` honours the strides of the arrays that it is given. If not, they are always dense.
    strides: bool = False
    # The default level; "quick" for a backend that compiles slowly.
    level: str = "standard"
    # By op: what its kernel computes in, if that is coarser than its dtype.
    precision: Mapping[str, str] = {}
    # By op: a factor on the bound, for a knowingly approximate kernel.
    slack: Mapping[str, float] = {}
    # By op: the inputs that its kernel takes. Cases are fitted to them.
    limits: Mapping[str, Limits] = {}
    # Where it departs from PyTorch on purpose.
    conventions: Conventions = Conventions()
    # Ops that must refuse invalid input with the same exception class as the reference.
    pinned_errors: Collection[str] = ()
    # Its known-issues file, relative to the file that defines the class.
    known_issues: Path | str | None = None
    # Whether its kernels lie below `ops`, which may or may not reach them. `kernel_calls` then tells.
    overrides_kernels: bool = False

    @property
    def name(self) -> str:
        """Its name in ids and reports."""
        return type(self).__name__

    def forward(self, fn: Any, call: Call) -> Run | tuple[Sequence[Array], Callable[[Arrays], Arrays] | None]:
        """Run `fn`, the entry of `ops`, on `call.arrays`."""
        raise NotImplementedError("the backend has no forward")

    def prepare(self, calls: Iterable[tuple[Any, Call]]) -> None:
        """Is shown `(fn, call)` for the next few items, so that one run of a compiler can serve them."""

    def jvp(self, fn: Any, call: Call, tangents: Sequence[Array]) -> Arrays:
        """Each output's tangent, given one for each of `call.wrt`."""
        raise NotImplementedError("the backend has no forward mode")

    def second_order(
        self, fn: Any, call: Call, cotangents: Arrays, tangents: Sequence[Array]
    ) -> tuple[Arrays, Arrays]:
        """The gradients of sum(tangents * pullback(cotangents)): to `call.wrt`, and to each cotangent."""
        raise NotImplementedError("the backend has no second derivatives")

    def derivative(self, weights: Arrays, forward: bool) -> Rule:
        """For `higher-order`: the JVP for these tangents, or the VJP for weights * (2 + tanh(outputs)).

        A cotangent depends on the output, as a loss's does, so that derivatives in the cotangent count too.
        """
        raise NotImplementedError("the backend has no higher derivatives")

    def is_unsupported(self, error: Exception) -> bool:
        """Whether an exception means "not implemented". Any other one on a valid case is a failure."""
        return isinstance(error, NotImplementedError)

    def device_problem(self, device: str) -> str | None:
        """Why `device` cannot be used on this machine, or None if it can."""
        return None if device in self.devices else f"{self.name} runs on {', '.join(self.devices)} only"

    def session(self, device: str) -> AbstractContextManager[Any]:
        """Entered around each item: the place to set global flags and restore them."""
        return nullcontext()

    def refusing_on_the_host(self, device: str) -> AbstractContextManager[Any]:
        """While entered, a value out of range should raise, and not trip an assert on the device."""
        return nullcontext()

    def seed(self, seed: int, device: str) -> None:
        """Called before each item of a run, so that a random op draws the same in any order of items."""

    def poisoned_memory(self) -> AbstractContextManager[Any]:
        """While entered, freshly allocated memory holds NaN."""
        raise NotImplementedError("the backend cannot poison fresh memory")

    def echo(self, array: Array, device: str) -> tuple[Array, str | None]:
        """For the self-check: `array` after a trip through the framework, and the device that it reached."""
        run = Run(*self.forward(lambda x: x, Call("echo", (Slot(0),), {}, [array], ("x",), (), device)))
        return run.outputs[0], run.devices[0] if run.devices else None

    def kernel_calls(self, fn: Any, call: Call, forms: bool) -> Mapping[str, int]:
        """How often the call runs each overridden kernel, with or without its in-place and out= `forms`."""
        return {}

    def versions(self) -> dict[str, str]:
        """Package name to version, for reports and for known-issues entries."""
        return {}
