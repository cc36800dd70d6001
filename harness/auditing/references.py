"""An answer for a call of an ATen op that does not come from the op's own kernel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch

from harness import torch_private
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.oracles import reference_oracle
from harness.adapters.torch.probe import Probe
from harness.auditing import attention_formulas, bindings, clean_process, cuda_formulas, draws, formulas  # noqa: F401
from harness.auditing.blocks import PRODUCTS, Block
from harness.auditing.schemas import Given, Schema, flat, schema_of
from harness.backends.torch_arrays import dtype_name, to_tensor
from harness.judge import screening
from harness.model.call import Call
from harness.model.dtypes import DTYPES, FLOATS, Array, DType, dtype_of, round_to, widen
from harness.model.op import Op
from harness.model.tree import map_leaves
from harness.oracles.catalogue import OpOracle
from harness.oracles.protocol import Oracle
from harness.process.forking import require_fork
from harness.torch_private import Mode

BY_PROPERTIES = "its properties"
# The catalogue's op gives only the first of their results, or differs on a row that is wholly masked.
_PARTLY_BOUND = frozenset(
    "native_layer_norm fused_rms_norm nll_loss_forward nll_loss2d_forward safe_softmax linalg_slogdet "
    "linalg_det".split()
)
_MASKS = ("condition", "mask")


class Form:
    """A call, and which of its results are compared, with the dtypes and shapes that the kernel gave them."""

    def __init__(
        self, schema: Schema, call: Call, positions: Sequence[int], outputs: Sequence[Array]
    ) -> None:
        self.schema, self.call, self.positions, self.outputs = schema, call, positions, outputs
        self.given = schema.given(*call.bind(call.arrays))
        self.arguments = bindings.arguments_of(schema, self.given)
        self.dtypes = list(map(dtype_of, outputs))
        # The floating dtypes among its inputs.
        self.floats = {dtype for dtype in map(dtype_of, call.arrays) if dtype.inexact}
        # What the op's formula raised.
        self.errors: list[Exception] = []


def oracles(form: Form) -> Iterator[tuple[str, Oracle]]:
    """The independent references, best first, each with its name. One may refuse the call."""
    schema = form.schema
    if schema.base in draws.RULES:
        yield BY_PROPERTIES, _by_properties(form)
        return
    if schema.base in formulas.FORMULAS:
        yield "a formula", _by_formula(form)
        return
    if schema.base not in _PARTLY_BOUND and (binding := bindings.bound(schema, form.arguments)):
        yield "the catalogue", _by_catalogue(form, binding[0])
    if schema.random:
        return
    if schema.op in torch_private.decomposition_table:
        reference = _InTorch(form, torch_private.decomposition_table[schema.op])
        oracle = reference.oracle(form.call)
        yield "a clean process" if reference.used_itself else "a decomposition", oracle
    require_fork(f"judging {schema.label} in a clean process")
    yield "a clean process", _InTorch(form, schema.op).oracle(form.call)


def doubt(form: Form) -> str | None:
    """Why a sound kernel may differ from the reference. Such a difference is unproved, and no failure."""
    if form.schema.base in ("linalg_eig", "linalg_eigvals"):
        return "the order of eigenvalues and the phase of eigenvectors are free"
    if form.schema.base in ("pdist_backward", "cdist_backward") and form.given["p"] == np.inf:
        return "it finds the largest difference by its rounded value"
    return None


def screened(schema: Schema, block: Block) -> float | None:
    """The margin of a block that its NumPy reference clears in float32, or None if it is in doubt."""
    output, dtype = block.outputs[0], dtype_of(block.outputs[0])
    is_plain = len(block.outputs) == 1 and dtype.inexact and not (dtype.quantised or dtype.complex)
    is_random = schema.random and schema.base not in formulas.FORMULAS
    if not is_plain or is_random or schema.base in _PARTLY_BOUND or len(schema.elements(block.given)) > 1:
        return None
    arguments = bindings.arguments_of(schema, map_leaves(screening.at_least_float32, block.given))
    factors = [arguments[name] for name in PRODUCTS.get(schema.base, ()) if arguments.get("alpha", 1) == 1]
    # Whatever a reference raises here, it raises again for the engine, which reports it.
    with np.errstate(all="ignore"), suppress(Exception):
        if schema.base in formulas.FORMULAS:
            expected, exact = formulas.FORMULAS[schema.base](**arguments), schema.base in formulas.EXACT
        elif (binding := bindings.bound(schema, arguments)) and not binding[0].properties_rule:
            expected, exact = binding[0].forward(**binding[1]), binding[0].exact
        else:
            return None
        if isinstance(expected, np.ndarray) and expected.dtype.kind != "c":
            return screening.cleared(output, expected, exact, factors)
    return None


def _by_formula(form: Form) -> Oracle:
    base, common = form.schema.base, None
    if base in formulas.COMPARISONS:
        # Both sides are rounded to one dtype first, so that float32's 0.1 equals the number 0.1.
        samples = (_sample(form.given[side]) for side in ("self", "other"))
        common = DTYPES[dtype_name(torch.result_type(*samples))]

    def forward(arguments: Given) -> Any:
        if common and common.inexact:
            arguments = {name: widen(round_to(side, common)) for name, side in arguments.items()}
        try:
            return formulas.FORMULAS[base](**arguments)
        except Exception as error:
            form.errors.append(error)
            raise

    return _in_numpy(form, forward, exact=base in formulas.EXACT)


def _sample(value: Any) -> Any:
    """All that type promotion looks at: the dtype, and whether it is a scalar."""
    is_array = isinstance(value, np.ndarray)
    return to_tensor(np.zeros(1 if value.ndim else (), value.dtype)) if is_array else value


def _by_catalogue(form: Form, op: Op) -> Oracle:
    def translated(arguments: Given) -> Given:
        if form.schema.base == "nan_to_num":
            # Its defaults are those of the kernel's dtype.
            limits = {"posinf": form.dtypes[0].largest, "neginf": -form.dtypes[0].largest}
            arguments = arguments | {k: v for k, v in limits.items() if arguments.get(k) is None}
        binding = bindings.bound(form.schema, arguments)
        assert binding is not None
        defaults = {k: v.default for k, v in op.signature.parameters.items() if v.default is not v.empty}
        kwargs = defaults | binding[1]
        if form.dtypes[0].inexact and torch.Tag.pointwise in form.schema.op.tags:
            # An integer that meets a float becomes one.
            for name, value in binding[1].items():
                if isinstance(value, np.ndarray) and value.dtype.kind in "biu" and name not in _MASKS:
                    kwargs[name] = value * 1.0
        return kwargs

    def following(rule: Any) -> Any:
        return rule and (lambda y, given: rule(y[0] if len(y) == 1 else tuple(y), **translated(given)))

    rules = following(op.properties_rule), following(op.follow_rule)
    return _in_numpy(form, lambda arguments: op.forward(**translated(arguments)), op.exact, *rules)


def _by_properties(form: Form) -> Oracle:
    def check(actual: Sequence[Array], arguments: Given) -> None:
        draws.RULES[form.schema.base](actual[-1], arguments, form.dtypes[0])

    def shaped(arguments: Given) -> list[Array]:
        like = arguments.get("self", arguments.get("input")) if form.schema.base != "multinomial" else None
        return [np.zeros(output.shape if like is None else like.shape) for output in form.outputs]

    only_draws = len(form.outputs) == 1
    follow = (lambda actual, _: actual) if only_draws else draws.dropped_out
    return _in_numpy(form, shaped, only_draws, check, follow)


def _in_numpy(
    form: Form, forward: Callable[[Given], Any], exact: bool, properties: Any = None, follow: Any = None
) -> Oracle:
    """An op in the catalogue's form that takes the ATen op's arguments. The rules take them by name."""
    schema = form.schema

    def named(args: Any, kwargs: Any) -> Given:
        return bindings.arguments_of(schema, schema.given(args, kwargs))

    def results(*args: Any, **kwargs: Any) -> tuple[Array, ...]:
        calls = schema.elements(schema.given(args, kwargs))
        parts = (forward(bindings.arguments_of(schema, given)) for given in calls)
        found = flat(list(zip(*map(flat, parts))))
        # What a kernel overwrites comes last, after any workspace that it returns.
        spare = len(found) - len(form.positions)
        return _conformed([found[min(at, spare + index)] for index, at in enumerate(form.positions)], form)

    op = Op(results, schema.label, FLOATS, exact, False, ())
    if properties:
        op.properties(lambda actual, /, *args, **kwargs: properties(actual, named(args, kwargs)))
    if follow:
        op.follow(lambda actual, /, *args, **kw: _conformed(flat(follow(actual, named(args, kw))), form))
    return OpOracle(op, _working_dtype(form))


def _conformed(results: Sequence[Any], form: Form) -> tuple[Array, ...]:
    """NumPy promotes otherwise than torch, so the kind of each result is taken from the kernel."""

    def conformed(result: Any, dtype: DType) -> Array:
        array = np.asanyarray(result)
        if dtype.inexact:
            wide = np.complex128 if dtype.complex else np.float64
            return (array if dtype.complex else array.real).astype(wide, copy=False)
        if array.dtype.kind == "f" and dtype.name != "bool":
            limits = np.iinfo(dtype.numpy)
            if not ((array > limits.min - 1.0) & (array < limits.max + 1.0)).all():
                form.errors.append(formulas.NoAnswer(f"it casts a value that {dtype.name} cannot hold"))
                raise form.errors[-1]
        return np.asarray(array).astype(dtype.numpy, copy=False)

    return tuple(map(conformed, results, form.dtypes))


def _working_dtype(form: Form) -> DType | None:
    """The dtype that a lone floating result must have, where the call leaves no doubt."""
    chosen = form.schema.written or any(form.given.get(k) for k in ("dtype", "out_dtype", "half_to_float"))
    numbers = any(isinstance(leaf, float | complex) for leaf in flat(list(form.given.values())))
    if len(form.floats) != 1 or chosen or len(form.outputs) != 1 or form.dtypes[0].complex:
        return None
    (dtype,) = form.floats
    return None if dtype.complex or (numbers and not all(array.ndim for array in form.call.arrays)) else dtype


class _InTorch:
    """A decomposition, or the op itself, on the CPU and with no kernel that is under suspicion."""

    def __init__(self, form: Form, kernel: Callable[..., Any]) -> None:
        self._schema, self._positions, self._kernel = form.schema, form.positions, kernel
        self._dtypes = [getattr(torch, dtype.name) for dtype in form.dtypes]
        # Of mixed inputs, a decomposition gives the wider dtype where a kernel may keep the narrower.
        self._mixed = len(form.floats) > 1 and form.dtypes[0] in form.floats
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
