"""Every reason for which a difference from the reference is let through. docs/bound.md explains each."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

_WITHHELD: ContextVar[frozenset[str]] = ContextVar("withheld", default=frozenset())
ALLOWANCES: dict[str, "Allowance"] = {}


@dataclass(frozen=True)
class Allowance:
    name: str
    reason: str
    # How much it gives, where that is one number.
    size: float = 1.0

    def __post_init__(self) -> None:
        ALLOWANCES[self.name] = self

    def __bool__(self) -> bool:
        return self.name not in _WITHHELD.get()

    @property
    def factor(self) -> float:
        return self.size if self else 1.0


@contextmanager
def withheld(*names: str) -> Iterator[None]:
    """Judge without these allowances, to show that a sound kernel needs them."""
    token = _WITHHELD.set(frozenset(names))
    try:
        yield
    finally:
        _WITHHELD.reset(token)


# Terms of the bound.
FLOOR = Allowance("floor", "an element that is small by chance has the error of its neighbours")
UNDERFLOW = Allowance("underflow", "a kernel may flush what is below the dtype's range to zero")
QUANTISATION = Allowance("quantisation", "an 8-bit float is the nearest to some value inside the bound")
HARD_VALUES = Allowance(
    "hard-values", "a saturating kernel keeps the error that it has at ordinary values", 2.0
)
OTHER_SIZES = Allowance("other-sizes", "errors grow with size inside kernels that we cannot see into", 3.0)
DECLARED = Allowance("declared-precision", "the user says that the kernel computes in a narrower dtype")
SLACK = Allowance("slack", "the user says that the kernel is approximate")

# Rounding errors beyond one for each intermediate result.
NARROW_REFERENCE = Allowance("narrow-reference", "the kernel may round where the reference itself does")
LONG_SUM = Allowance("long-sum", "a sum may be taken in any order", 0.2)
EQUAL_TERMS = Allowance("equal-terms", "each addition of the same term rounds the same way", 2.0**-6)
LOGSUMEXP = Allowance("logsumexp", "a softmax may be rebuilt from a saved logsumexp")
FACTORIZATION = Allowance("factorization", "a factorization's error is relative to the whole matrix")
FUSED_NORM = Allowance("fused-norm", "a fused norm may scale the input and its mean apart, and then subtract")
COORDINATES = Allowance(
    "coordinates", "an interpolation rounds its coordinates, which are larger than its weights"
)

# Elements that may lie outside the bound.
OVERFLOW = Allowance("overflow", "a value beyond the dtype's range is infinite, or saturates in 8 bits")
UNDEFINED = Allowance("undefined", "nothing is demanded where the mathematics has no value")
TIE = Allowance("tie", "any subgradient is right at a kink, and any of several tied indices")
WIDE_TIE = Allowance("wide-tie", "a gradient may go to any of more tied elements than can be sampled", 4)
NEAR_KINK = Allowance("near-kink", "a value that rounding may carry across a kink may take either side", 1.5)
SYMMETRIC = Allowance("symmetric", "off the symmetric matrices, the two sides are other functions")
OTHER_ALGORITHM = Allowance(
    "other-algorithm", "an algorithm that is right in float64 may round a little more", 2.0**10
)

# Finite differences.
DERIVATIVE = Allowance("derivative-formula", "no reference shows how a JVP or second derivative rounds", 4.0)
APPROXIMATION = Allowance("approximation", "an iterative kernel is not smooth to the last bit", 1e-8)

# Variants that failed, and are no fair test. A result lists each as excused.
CONTROL = Allowance("control", "the reference is about as wrong when it runs in the same dtypes", 8.0)
STOCK_HALF_SUM = Allowance("stock-half-sum", "PyTorch's own backward kernel sums in half precision")
NO_ANSWER = Allowance("no-answer", "outside what the example shows, NaN or infinity is a refusal")
EMPTY_ROW = Allowance("empty-row", "a row with nothing in it has a value only by convention")
STORED_ZERO = Allowance("stored-zero", "a dense reference cannot tell a stored zero from no entry")
FIXED_SIZE = Allowance("fixed-size", "a function may be written for sizes that the example shows")
SHORT_ROWS = Allowance("short-rows", "among very many short rows, some are ill-conditioned", 4.0)
SATURATED = Allowance("saturated", "a sigmoid, tanh or erf may round to its limit, as PyTorch's do")
NAN_CONVENTION = Allowance(
    "nan-convention", "a comparison with NaN is false, and sorting has no place for it"
)
UNIT_LENGTH = Allowance("unit-length", "a forward may take a row to be normalised, as it is in the example")
UNKNOWN_LABEL = Allowance("unknown-label", "a label that nobody names need not be ignored")
UNREAD_INPUT = Allowance("unread-input", "what the reference ignores cannot be kept in step with the rest")
REPEATS = Allowance("repeats", "repeated indices may have no single answer, or be ruled out by the example")
OWN_CONSTANTS = Allowance("own-constants", "a function that picks a limit by dtype is another one in float64")
AUTOCAST_CHOICE = Allowance("autocast-choice", "rounding to bfloat16 may change a choice, such as a top k")
MODE_UNKNOWN = Allowance("mode-unknown", "the reference has no answer for that way of calling it")

# What `harness check` lets through in a solution to a task file.
INEXACT_TASK = Allowance("inexact-task", "the task's own model misses the bound by about as much", 64.0)
IDLE_COUNT = Allowance("idle-count", "a batch norm with a momentum never reads its count of batches")

# What `harness.compare` lets through in an update.
BETAS = Allowance(
    "betas", "an optimizer may hold a decay of 0.999 in float32, and 1 - 0.999 loses bits", 2.0**10
)
