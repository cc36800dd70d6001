"""Every reason for which a difference from the reference is let through.

The docstring under each says what it lets through. With the comments, they make up docs/allowances.md.
"""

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
"""The floor term of the bound."""
UNDERFLOW = Allowance("underflow", "a kernel may flush what is below the dtype's range to zero")
"""The underflow term of the bound."""
QUANTISATION = Allowance("quantisation", "an 8-bit float is the nearest to some value inside the bound")
"""An fp8 output may be any value inside the bound, rounded to nearest. Truncating fails."""
HARD_VALUES = Allowance(
    "hard-values", "a saturating kernel keeps the error that it has at ordinary values", 2.0
)
"""A factor of {size} and an uncapped floor, on variants with extreme values."""
OTHER_SIZES = Allowance("other-sizes", "errors grow with size inside kernels that we cannot see into", 3.0)
"""A factor of {size}, on variants of other sizes."""
DECLARED = Allowance("declared-precision", "the user says that the kernel computes in a narrower dtype")
"""The rounding error of the dtype that is passed as `precision`."""
SLACK = Allowance("slack", "the user says that the kernel is approximate")
"""The factor that is passed as `slack`."""

# Rounding errors beyond one for each intermediate result.
NARROW_REFERENCE = Allowance("narrow-reference", "the kernel may round where the reference itself does")
"""Rounding in a narrower dtype, at the steps where the reference casts to it."""
LONG_SUM = Allowance("long-sum", "a sum may be taken in any order", 0.2)
"""{size} x sqrt(n) x `e`, of float32 at the coarsest, for a sum of n terms. Scatters, Fourier transforms
and a batch norm's statistics are sums too."""
EQUAL_TERMS = Allowance("equal-terms", "each addition of the same term rounds the same way", 2.0**-6)
"""sqrt(n x r) unit roundoffs of the partial sums, and at most {size} of them, where each of n terms recurs
r times, 64 or more. A resized variant in which an index recurs r > 1,024 times may be off by r roundoffs."""
LOGSUMEXP = Allowance("logsumexp", "a softmax may be rebuilt from a saved logsumexp")
"""An error in a softmax or its logarithm that grows with the row's largest logit; in CTC, with the loss."""
FACTORIZATION = Allowance("factorization", "a factorization's error is relative to the whole matrix")
"""An error relative to the whole matrix, which grows with its side as a long sum's does."""
FUSED_NORM = Allowance("fused-norm", "a fused norm may scale the input and its mean apart, and then subtract")
"""The rounding of mean / deviation, as an absolute error."""
COORDINATES = Allowance(
    "coordinates", "an interpolation rounds its coordinates, which are larger than its weights"
)
"""The rounding of pixel coordinates in an interpolation."""

# Elements that may lie outside the bound.
OVERFLOW = Allowance("overflow", "a value beyond the dtype's range is infinite, or saturates in 8 bits")
"""Infinity where expected value plus bound is beyond the dtype; in fp8 also the largest number, or NaN.
Against a catalogue op, such a variant is excused if its only wrong values are infinite or NaN. Against
another reference, only if the right values exceed 2^40 or it refuses the input in the working dtypes."""
UNDEFINED = Allowance("undefined", "nothing is demanded where the mathematics has no value")
"""Any gradient that depends on a NaN, a pole or an overflow, and on a variant any such output. On one with
other sizes or extreme values, a gradient beyond a quarter of the dtype's range."""
TIE = Allowance("tie", "any subgradient is right at a kink, and any of several tied indices")
"""Any subgradient, and any of several tied indices. A variant is excused if a top k or a sort takes the
first or last of equal elements where the reference takes another."""
WIDE_TIE = Allowance("wide-tie", "a gradient may go to any of more tied elements than can be sampled", 4)
"""When {size} or more inputs tie, the gradient may go to any of them, if its sum is right. When 16 or more
tie, a top k may also order them in any way."""
NEAR_KINK = Allowance("near-kink", "a value that rounding may carry across a kink may take either side", 1.5)
"""What the reference gives when each step is really rounded, or {size} times the jump that such errors
cause. In `compare`, the reference takes the run's top k or argmax if the scores are within rounding."""
SYMMETRIC = Allowance("symmetric", "off the symmetric matrices, the two sides are other functions")
"""Any asymmetric part in the gradient to a symmetric matrix, if the two forwards differ on an asymmetric
one, as a Cholesky and an LU solve do."""
OTHER_ALGORITHM = Allowance(
    "other-algorithm", "an algorithm that is right in float64 may round a little more", 2.0**10
)
"""A relative error of up to {size} unit roundoffs in float32 that vanishes when the kernel runs in
float64; for a tensor that cancels to zero, relative to the inputs. On a variant 8 times that, or 3 bounds
in any dtype. Never for a catalogue case, or a kernel that casts to a narrower dtype."""

# Finite differences.
DERIVATIVE = Allowance("derivative-formula", "no reference shows how a JVP or second derivative rounds", 4.0)
"""{size} times the bound, in forward mode and second order."""
APPROXIMATION = Allowance("approximation", "an iterative kernel is not smooth to the last bit", 1e-8)
"""A relative error of {size} against finite differences."""

# Excuses for a variant that failed and was no fair test.
CONTROL = Allowance("control", "the reference is about as wrong when it runs in the same dtypes", 8.0)
"""The reference, run in the same dtypes, is wrong there too, by at least 1/{size} as much."""
STOCK_HALF_SUM = Allowance("stock-half-sum", "PyTorch's own backward kernel sums in half precision")
"""A resized variant passes once PyTorch's own half-precision backward kernels run in float32. `compare`
runs them so too."""
NO_ANSWER = Allowance("no-answer", "outside what the example shows, NaN or infinity is a refusal")
"""The input is outside the example's contract, or the reference is infinite there, and the only wrong
outputs are NaN or infinite. So `p * p.log()` may stand for `xlogy(p, p)`. Also autograd's own NaN
gradient for -inf in a chain of `logsumexp`."""
EMPTY_ROW = Allowance("empty-row", "a row with nothing in it has a value only by convention")
"""A row is all masked or a sequence is empty, and the function gives zero or NaN; or a query deep in a
model sees no key, and the two agree once its softmax is zero. With an empty axis: a backward that raises, a
softmax or a NaN gradient along an inner one, or another shape, unless an empty batch gains rows or
a sum is lost."""
STORED_ZERO = Allowance("stored-zero", "a dense reference cannot tell a stored zero from no entry")
"""The reference takes a stored zero for no entry, and the two agree once the zeros are tiny values."""
FIXED_SIZE = Allowance("fixed-size", "a function may be written for sizes that the example shows")
"""The function needs three coordinates, an even axis that the reference halves, as many keys as queries,
sizes at which the output has the input's shape, or, in its forward, the example's ranks and equal shapes."""
SHORT_ROWS = Allowance("short-rows", "among very many short rows, some are ill-conditioned", 4.0)
"""The variant is `very-long`, and misses by at most {size} bounds."""
SATURATED = Allowance("saturated", "a sigmoid, tanh or erf may round to its limit, as PyTorch's do")
"""The variant is `tails`, and such a function has saturated; or, near 0, it is off by a rounding of 1."""
NAN_CONVENTION = Allowance(
    "nan-convention", "a comparison with NaN is false, and sorting has no place for it"
)
"""The function drops every NaN, as `where(x > 0, x, 0)` does, or the reference sorts. Not for a maximum
along an axis, nor for `fmax` in place of `clamp`."""
UNIT_LENGTH = Allowance("unit-length", "a forward may take a row to be normalised, as it is in the example")
"""The forward is wrong only once a row no longer has unit length."""
UNKNOWN_LABEL = Allowance("unknown-label", "a label that nobody names need not be ignored")
"""The output is wrong at -100, which the reference does not name and the gradient does not ignore."""
UNREAD_INPUT = Allowance("unread-input", "what the reference ignores cannot be kept in step with the rest")
"""The reference ignores an input or an argument that the function reads."""
REPEATS = Allowance("repeats", "repeated indices may have no single answer, or be ruled out by the example")
"""The answer depends on the order of repeated indices, or a graph gets a new loop or double edge. Not
for a finite gradient that differs from a reference's on such a graph."""
OWN_CONSTANTS = Allowance("own-constants", "a function that picks a limit by dtype is another one in float64")
"""There is no reference, and the function's ops use a number that its float64 run lacks. Not for a NaN."""
AUTOCAST_CHOICE = Allowance("autocast-choice", "rounding to bfloat16 may change a choice, such as a top k")
"""Under autocast, fewer than half of the elements differ."""
MODE_UNKNOWN = Allowance("mode-unknown", "the reference has no answer for that way of calling it")
"""The reference has no eval mode and the outputs change their form, or it has no gradient to a frozen
input; or, with no reference module, a gradient differs in a training mode that updates buffers."""

# What `harness check` lets through in a solution to a task file.
INEXACT_TASK = Allowance("inexact-task", "the task's own model misses the bound by about as much", 64.0)
"""A gradient within 10% or {size} bounds, if the task's own model is wrong by at least an eighth as much.
Beyond that, and for an output, the verdict is inconclusive."""
IDLE_COUNT = Allowance("idle-count", "a batch norm with a momentum never reads its count of batches")
"""A solution, or a run under `compare`, may lack that norm's `num_batches_tracked`."""

# What `harness.compare` lets through in an update.
BETAS = Allowance(
    "betas", "an optimizer may hold a decay of 0.999 in float32, and 1 - 0.999 loses bits", 2.0**10
)
"""A relative error of {size} unit roundoffs of float32."""
