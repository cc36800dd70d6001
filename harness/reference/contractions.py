"""Products that sum over any chosen axes."""

import string
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from harness.model.dtypes import COMPLEX, FLOATS, INTEGERS, Array
from harness.model.op import in_pytorch, op, unbroadcast
from harness.reference._matrices import rounded_like

TensordotDims = int | Sequence[Sequence[int]]


def _contract(terms: Sequence[str], output: str, operands: Sequence[Array]) -> Array:
    """A term has one letter for each axis of its operand."""
    return rounded_like(operands[0], np.einsum(f"{','.join(terms)}->{output}", *operands))


def _contraction_vjp(g: Array, terms: list[str], output: str, operands: Sequence[Array]) -> list[Array]:
    """Each operand's gradient is the contraction of `g` with all the others."""
    conjugates = [operand.conj() for operand in operands]
    gradients = []
    for place, term in enumerate(terms):
        distinct = "".join(dict.fromkeys(term))
        gradient = np.zeros(operands[place].shape, g.dtype)
        # A repeated letter reads only a diagonal, which this writable view selects.
        read = np.einsum(f"{term}->{distinct}", gradient) if term else gradient
        # The ones supply any axis that this operand alone has.
        others = [*conjugates[:place], np.ones(gradient.shape), *conjugates[place + 1 :]]
        read[...] = unbroadcast(_contract([output, *terms], distinct, [g, *others]), read.shape)
        gradients.append(rounded_like(g, gradient))
    return gradients


def _spelled_out(equation: str, operands: Sequence[Array]) -> tuple[list[str], str]:
    """The equation's terms and output, with letters in place of the ellipsis."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        raise ValueError(f"{equation!r} has {len(terms)} terms, but there are {len(operands)} operands")
    hidden = [x.ndim - len(term) + len("...") if "..." in term else 0 for term, x in zip(terms, operands)]
    batch = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    if not arrow:
        output = "..." + "".join(
            sorted(labels for labels in inputs if labels.isalpha() and inputs.count(labels) == 1)
        )
    terms = [term.replace("...", batch[len(batch) - count :]) for term, count in zip(terms, hidden)]
    return terms, output.replace("...", batch)


@op(dtypes=FLOATS + COMPLEX + INTEGERS)
def einsum(equation: str, *operands: Array) -> Array:
    return _contract(*_spelled_out(equation, operands), operands)


@einsum.vjp
def _(g: Array, y: Array, equation: str, *operands: Array) -> dict[str, list[Array]]:
    return {"operands": _contraction_vjp(g, *_spelled_out(equation, operands), operands)}


def _tensordot_terms(a: Array, b: Array, dims: TensordotDims) -> tuple[list[str], str]:
    if isinstance(dims, int):
        if dims < 0:
            raise ValueError(f"dims must not be negative, and is {dims}")
        dims = (range(-dims, 0), range(dims))
    a_axes, b_axes = normalize_axis_tuple(dims[0], a.ndim), normalize_axis_tuple(dims[1], b.ndim)
    a_term = string.ascii_lowercase[: a.ndim]
    shared = {b_axis: a_term[a_axis] for a_axis, b_axis in zip(a_axes, b_axes, strict=True)}
    b_term = "".join(shared.get(axis, string.ascii_uppercase[axis]) for axis in range(b.ndim))
    return [a_term, b_term], "".join(letter for letter in a_term + b_term if letter not in shared.values())


@in_pytorch("a, b, dims, out=None")
@op(dtypes=FLOATS + COMPLEX + INTEGERS)
def tensordot(a: Array, b: Array, *, dims: TensordotDims = 2) -> Array:
    return _contract(*_tensordot_terms(a, b, dims), (a, b))


@tensordot.vjp
def _(g: Array, y: Array, a: Array, b: Array, *, dims: TensordotDims) -> tuple[Array, ...]:
    return tuple(_contraction_vjp(g, *_tensordot_terms(a, b, dims), (a, b)))
