"""An answer for a call of an ATen op that does not come from the op's own kernel."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from harness import torch_private
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.oracles import reference_oracle
from harness.adapters.torch.probe import Probe
from harness.auditing import attention_formulas, cuda_formulas, layer_formulas, signal_formulas  # noqa: F401

# isort: split
from harness.auditing import bindings, clean_process, draws, formulas
from harness.auditing.blocks import PRODUCTS, OpCall
from harness.auditing.schemas import Given, Schema, flat, schema_of
from harness.backends.torch_arrays import dtype_name, to_array, to_tensor
from harness.judge import screening
from harness.model.call import Call
from harness.model.dtypes import DTYPES, FLOATS, Array, DType, dtype_of, round_to, widen
from harness.model.op import Op
from harness.model.tree import map_leaves
from harness.oracles.catalogue import OpOracle
from harness.oracles.op_log import OpLog
from harness.oracles.protocol import Oracle
from harness.process.forking import require_fork
from harness.torch_private import Mode

BY_PROPERTIES = "its properties"
# The catalogue's op gives only the first of their results.
_PARTLY_BOUND = frozenset({"fused_rms_norm", "linalg_slogdet", "linalg_det"})
# Their `self`, or a multiple of it, is one term of a sum.
_SUMS = ("add", "sub", "lerp", "addcmul", "addcdiv")
_MASKS = ("condition", "mask")


class _InNumpy(NamedTuple):
    """As a catalogue op, but each function takes the ATen op's arguments by name, in one dict."""

    name: str
    forward: Callable[[Given], Any]
    exact: bool
    properties: Any = None
    follow: Any = None


def oracles(call: OpCall) -> Iterator[tuple[str, Oracle]]:
    """The independent references, best first, each with its name. One may refuse the call."""
    if in_numpy := _in_numpy(call):
        yield in_numpy.name, _numpy_oracle(call, in_numpy)
    if _is_left_to_numpy(schema := call.schema):
        return
    if schema.op in torch_private.decomposition_table:
        reference = _InTorch(call, torch_private.decomposition_table[schema.op])
        oracle = reference.oracle(call.flattened)
        yield "a clean process" if reference.used_itself else "a decomposition", oracle
    require_fork(f"judging {schema.label} in a clean process")
    yield "a clean process", _InTorch(call, schema.op).oracle(call.flattened)


def _is_left_to_numpy(schema: Schema) -> bool:
    has_only_a_formula = schema.base in formulas.FORMULAS and schema.base not in layer_formulas.NAMES
    return schema.random or schema.base in draws.RULES or has_only_a_formula


def doubt(call: OpCall) -> str | None:
    """Why a sound kernel may differ from the reference. Such a difference is unproved, and no failure."""
    if call.schema.base in ("linalg_eig", "linalg_eigvals"):
        return "the order of eigenvalues and the phase of eigenvectors are free"
    if call.schema.base in ("pdist_backward", "cdist_backward") and call.given["p"] == np.inf:
        return "it finds the largest difference by its rounded value"
    return None


def screened(block: OpCall) -> float | None:
    """The margin of a block that its best reference clears in float32, or None if it is in doubt."""
    schema, dtype = block.schema, block.dtype
    is_plain = len(block.outputs) == 1 and dtype.inexact and not (dtype.quantised or dtype.complex)
    if not is_plain or len(schema.elements(block.given)) > 1:
        return None
    reference, given = _in_numpy(block), map_leaves(screening.at_least_float32, block.given)
    spreads: Iterable[Any] = [0.0]
    # Whatever a reference raises here, it raises again for the engine, which reports it.
    with np.errstate(all="ignore"), suppress(Exception):
        if reference and not reference.properties:
            expected, exact = reference.forward(arguments := schema.arguments(given)), reference.exact
            spreads = _least_spreads(block, reference, arguments, expected)
        elif not (reference or _is_left_to_numpy(schema)) and schema.op in torch_private.decomposition_table:
            expected, exact = _decomposed(block, given)
        else:
            return None
        if isinstance(expected, np.ndarray) and expected.dtype.kind != "c":
            return screening.cleared(block.outputs[0], expected, exact, spreads)
    return None


def _least_spreads(block: OpCall, reference: _InNumpy, arguments: Given, expected: Array) -> Iterator[Any]:
    base, roundoff, first = block.schema.base, block.dtype.roundoff, arguments.get("self")
    if base in PRODUCTS and arguments.get("alpha", 1) == 1:
        product = expected - arguments["beta"] * first if arguments.get("beta") else expected
        yield from screening.spreads_of_product(roundoff, product, *(arguments[x] for x in PRODUCTS[base]))
        return
    yield 0.0
    if base in _SUMS and isinstance(first, np.ndarray) and dtype_of(first).inexact:
        others = reference.forward(arguments | {"self": np.zeros((), first.dtype)})
        yield screening.spread_of_term(roundoff, expected - others)


def _decomposed(block: OpCall, given: Given) -> tuple[Array, bool]:
    """Its decomposition's result in the dtypes that it is given, and whether that only moves elements."""

    def copied(leaf: Any, _: str) -> Any:
        return to_tensor(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf

    args, kwargs = block.schema.arranged(map_leaves(copied, given))
    reference = _InTorch(block, torch_private.decomposition_table[block.schema.op])
    with warnings.catch_warnings(action="ignore"), OpLog() as log:
        (result,) = reference(*args, **kwargs)
    return screening.at_least_float32(to_array(result)), log.only_moves


def _in_numpy(call: OpCall) -> _InNumpy | None:
    schema = call.schema
    if schema.base in draws.RULES:
        return _by_properties(call)
    if schema.base in formulas.FORMULAS:
        return _by_formula(call)
    binding = schema.base not in _PARTLY_BOUND and bindings.bound(schema, schema.arguments(call.given))
    return _by_catalogue(call, binding[0]) if binding else None


def _by_formula(call: OpCall) -> _InNumpy:
    base, common = call.schema.base, None
    if base in formulas.COMPARISONS:
        # Both sides are rounded to one dtype first, so that float32's 0.1 equals the number 0.1.
        samples = (_sample(call.given[side]) for side in ("self", "other"))
        common = DTYPES[dtype_name(torch.result_type(*samples))]

    def forward(arguments: Given) -> Any:
        if common and common.inexact:
            arguments = {name: widen(round_to(side, common)) for name, side in arguments.items()}
        try:
            return formulas.FORMULAS[base](**arguments)
        except Exception as error:
            if not (base in layer_formulas.NAMES and isinstance(error, layer_formulas.REFUSALS)):
                call.errors.append(error)
            raise

    return _InNumpy("a formula", forward, base in formulas.EXACT)


def _sample(value: Any) -> Any:
    """All that type promotion looks at: the dtype, and whether it is a scalar."""
    is_array = isinstance(value, np.ndarray)
    return to_tensor(np.zeros(1 if value.ndim else (), value.dtype)) if is_array else value


def _by_catalogue(call: OpCall, op: Op) -> _InNumpy:
    def translated(arguments: Given) -> Given:
        if call.schema.base == "nan_to_num":
            # Its defaults are those of the kernel's dtype.
            limits = {"posinf": call.dtype.largest, "neginf": -call.dtype.largest}
            arguments = arguments | {k: v for k, v in limits.items() if arguments.get(k) is None}
        binding = bindings.bound(call.schema, arguments)
        assert binding is not None
        defaults = {k: v.default for k, v in op.signature.parameters.items() if v.default is not v.empty}
        kwargs = defaults | binding[1]
        if call.dtype.inexact and torch.Tag.pointwise in call.schema.op.tags:
            # An integer that meets a float becomes one.
            for name, value in binding[1].items():
                if isinstance(value, np.ndarray) and value.dtype.kind in "biu" and name not in _MASKS:
                    kwargs[name] = value * 1.0
        return kwargs

    def following(rule: Any) -> Any:
        return rule and (lambda y, given: rule(y[0] if len(y) == 1 else tuple(y), **translated(given)))

    rules = following(op.properties_rule), following(op.follow_rule)
    return _InNumpy("the catalogue", lambda arguments: op.forward(**translated(arguments)), op.exact, *rules)


def _by_properties(call: OpCall) -> _InNumpy:
    def check(actual: Sequence[Array], arguments: Given) -> None:
        draws.RULES[call.schema.base](actual[-1], arguments, call.dtype)

    def shaped(arguments: Given) -> list[Array]:
        like = arguments.get("self", arguments.get("input")) if call.schema.base != "multinomial" else None
        return [np.zeros(output.shape if like is None else like.shape) for output in call.outputs]

    only_draws = len(call.outputs) == 1
    follow = (lambda actual, _: actual) if only_draws else draws.dropped_out
    return _InNumpy(BY_PROPERTIES, shaped, only_draws, check, follow)


def _numpy_oracle(call: OpCall, reference: _InNumpy) -> Oracle:
    schema, (_, forward, exact, properties, follow) = call.schema, reference

    def named(args: Any, kwargs: Any) -> Given:
        return schema.arguments(schema.given(args, kwargs))

    def results(*args: Any, **kwargs: Any) -> tuple[Array, ...]:
        calls = schema.elements(schema.given(args, kwargs))
        parts = (forward(schema.arguments(given)) for given in calls)
        found = flat(list(zip(*map(flat, parts))))
        # What a kernel overwrites comes last, after any workspace that it returns.
        spare = len(found) - len(call.positions)
        return _conformed([found[min(at, spare + index)] for index, at in enumerate(call.positions)], call)

    op = Op(results, schema.label, FLOATS, exact, False, ())
    if properties:
        op.properties(lambda actual, /, *args, **kwargs: properties(actual, named(args, kwargs)))
    if follow:
        op.follow(lambda actual, /, *args, **kw: _conformed(flat(follow(actual, named(args, kw))), call))
    return OpOracle(op, _working_dtype(call))


def _conformed(results: Sequence[Any], call: OpCall) -> tuple[Array, ...]:
    """NumPy promotes otherwise than torch, so the kind of each result is taken from the kernel."""

    def conformed(result: Any, dtype: DType) -> Array:
        array = np.asanyarray(result)
        if dtype.inexact:
            wide = np.complex128 if dtype.complex else np.float64
            return (array if dtype.complex else array.real).astype(wide, copy=False)
        if array.dtype.kind == "f" and dtype.name != "bool":
            limits = np.iinfo(dtype.numpy)
            if not ((array > limits.min - 1.0) & (array < limits.max + 1.0)).all():
                call.errors.append(formulas.NoAnswer(f"it casts a value that {dtype.name} cannot hold"))
                raise call.errors[-1]
        return np.asarray(array).astype(dtype.numpy, copy=False)

    return tuple(map(conformed, results, map(dtype_of, call.outputs)))


def _floats(call: OpCall) -> set[DType]:
    return {dtype for dtype in call.flattened.dtypes if dtype.inexact}


def _working_dtype(call: OpCall) -> DType | None:
    """The dtype that a lone floating result must have, where the call leaves no doubt."""
    if "input_dtype" in call.given:
        return DTYPES[dtype_name(call.given["input_dtype"])]
    chosen = call.schema.written or any(call.given.get(k) for k in ("dtype", "out_dtype", "half_to_float"))
    numbers = any(isinstance(leaf, float | complex) for leaf in flat(list(call.given.values())))
    if len(floats := _floats(call)) != 1 or chosen or len(call.outputs) != 1 or call.dtype.complex:
        return None
    (dtype,) = floats
    has_scalar = not all(array.ndim for array in call.flattened.arrays)
    return None if dtype.complex or (numbers and has_scalar) else dtype


class _InTorch:
    """A decomposition, or the op itself, on the CPU and with no kernel that is under suspicion."""

    def __init__(self, call: OpCall, kernel: Callable[..., Any]) -> None:
        self._schema, self._positions, self._kernel = call.schema, call.positions, kernel
        self._dtypes = [getattr(torch, dtype_of(output).name) for output in call.outputs]
        # Of mixed inputs, a decomposition gives the wider dtype where a kernel may keep the narrower.
        self._mixed = {call.dtype} < _floats(call)
        self._suspects_all = clean_process.has_overrides()
        self.used_itself = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        with ExitStack() as stack:
            # Ours goes beneath the judge's modes, which must see each op before it is sent away.
            modes = stack.enter_context(torch_private.disable_current_modes())
            for mode in (_Rerouting(self), *modes):
                stack.enter_context(mode)
            results = self._schema.run(self._kernel, *args, **kwargs)
        first, *others = (results[at] for at in self._positions)
        # Devices differ in the dtype of the statistics that they save for the backward.
        others = [other.to(dtype) for other, dtype in zip(others, self._dtypes[1:])]
        return [first.to(self._dtypes[0]) if self._mixed else first, *others]

    def oracle(self, call: Call) -> Oracle:
        return reference_oracle(Probe(FlatFunction(self, call), call))

    def suspects(self, schema: Schema) -> bool:
        itself = schema.base == self._schema.base
        self.used_itself |= itself
        return itself or self._suspects_all


class _Rerouting(Mode):
    def __init__(self, reference: _InTorch) -> None:
        super().__init__()
        self._reference = reference

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, schema_of(func)
        if not schema.idle and self._reference.suspects(schema):
            return clean_process.call(func, args, kwargs)
        return func(*args, **kwargs)
