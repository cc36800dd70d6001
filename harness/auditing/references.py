"""An answer for a call of an ATen op that does not come from the op's own kernel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from harness import torch_private
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.oracles import reference_oracle
from harness.adapters.torch.probe import Probe
from harness.auditing import bindings, clean_process, draws, formulas
from harness.auditing.schemas import Given, Schema, flat, schema_of
from harness.backends.torch_arrays import dtype_name, to_tensor
from harness.model.call import Call
from harness.model.dtypes import DTYPES, FLOATS, Array, DType, dtype_of, round_to, widen
from harness.model.op import Op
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


@dataclass(frozen=True, eq=False)
class Form:
    """A call, and which of its results are compared, with the dtypes and shapes that the kernel gave them."""

    schema: Schema
    call: Call
    positions: Sequence[int]
    outputs: Sequence[Array]
    # What the op's formula raised.
    errors: list[Exception] = field(default_factory=list)

    @cached_property
    def given(self) -> Given:
        return self.schema.given(*self.call.bind(self.call.arrays))

    @cached_property
    def arguments(self) -> Given:
        return bindings.arguments_of(self.schema, self.given)

    @cached_property
    def dtypes(self) -> list[DType]:
        return list(map(dtype_of, self.outputs))


def oracles(form: Form) -> Iterator[tuple[str, Oracle]]:
    """The independent references, best first, each with its name. One may refuse the call."""
    schema = form.schema
    if schema.base in draws.RULES:
        yield BY_PROPERTIES, _by_properties(form)
        return
    if schema.base in formulas.FORMULAS:
        exact = schema.base in formulas.EXACT
        yield "a formula", _in_numpy(form, _noting_errors(_by_formula(form), form), exact=exact)
        return
    if formulas.KEPT in form.given:
        yield "a formula", _in_numpy(form, _noting_errors(formulas.attention_with_dropout, form), exact=False)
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


def plain_answer(schema: Schema, given: Given) -> tuple[Array, bool] | None:
    """A NumPy reference's only result, in the dtypes given, and whether it must match bit for bit."""
    if schema.random or schema.base in _PARTLY_BOUND or (schema.listwise and schema.length(given) > 1):
        return None
    arguments = bindings.arguments_of(schema, given)
    if schema.base in formulas.FORMULAS:
        result, exact = formulas.FORMULAS[schema.base](**arguments), schema.base in formulas.EXACT
    elif (binding := bindings.bound(schema, arguments)) and not binding[0].properties_rule:
        result, exact = binding[0].forward(**binding[1]), binding[0].exact
    else:
        return None
    return (result, exact) if isinstance(result, np.ndarray) and result.dtype.kind != "c" else None


def _noting_errors(formula: Callable[[Given], Any], form: Form) -> Callable[[Given], Any]:
    def noting(arguments: Given) -> Any:
        try:
            return formula(arguments)
        except Exception as error:
            form.errors.append(error)
            raise

    return noting


def _by_formula(form: Form) -> Callable[[Given], Any]:
    function = formulas.FORMULAS[form.schema.base]
    if form.schema.base not in formulas.COMPARISONS:
        return lambda arguments: function(**arguments)
    # Both sides are rounded to one dtype first, so that float32's 0.1 equals the number 0.1.
    sides = (form.given[name] for name in ("self", "other"))
    samples = (_sample_of(each) if isinstance(each, np.ndarray) else each for each in sides)
    common = DTYPES[dtype_name(torch.result_type(*samples))]
    if not common.inexact:
        return lambda arguments: function(**arguments)
    return lambda arguments: function(**{k: widen(round_to(v, common)) for k, v in arguments.items()})


def _sample_of(array: Array) -> torch.Tensor:
    """All that type promotion looks at."""
    return to_tensor(np.zeros((1,) * bool(array.ndim), array.dtype))


def _by_catalogue(form: Form, op: Op) -> Oracle:
    def translated(arguments: Given) -> Given:
        if form.schema.base == "nan_to_num":
            # Its defaults are those of the kernel's dtype.
            limits = {"posinf": form.dtypes[0].largest, "neginf": -form.dtypes[0].largest}
            arguments = arguments | {k: v for k, v in limits.items() if arguments.get(k) is None}
        binding = bindings.bound(form.schema, arguments)
        assert binding is not None
        defaults = {k: v.default for k, v in op.signature.parameters.items() if v.default is not v.empty}
        # An integer that meets a float becomes one.
        promote = form.dtypes[0].inexact and torch.Tag.pointwise in form.schema.op.tags
        return defaults | {
            name: value * 1.0 if promote and _holds_integers(value) and name not in _MASKS else value
            for name, value in binding[1].items()
        }

    def following(rule: Callable[..., Any] | None) -> Any:
        return rule and (lambda actual, arguments: rule(_packed(actual), **translated(arguments)))

    return _in_numpy(
        form,
        lambda arguments: op.forward(**translated(arguments)),
        exact=op.exact,
        properties=following(op.properties_rule),
        follow=following(op.follow_rule),
    )


_MASKS = ("condition", "mask")


def _holds_integers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biu"


def _packed(outputs: Sequence[Array]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _by_properties(form: Form) -> Oracle:
    rule = draws.RULES[form.schema.base]

    def checked(actual: Sequence[Array], arguments: Given) -> list[Array]:
        return rule(list(actual), arguments, form.dtypes[0])

    def shaped(arguments: Given) -> list[Array]:
        like = arguments.get("self", arguments.get("input")) if form.schema.base != "multinomial" else None
        return [np.zeros(each.shape if like is None else like.shape) for each in form.outputs]

    only_draws = len(form.outputs) == 1
    follow = (lambda actual, _: actual) if only_draws else checked
    return _in_numpy(form, shaped, exact=only_draws, properties=checked, follow=follow)


def _in_numpy(
    form: Form, forward: Callable[[Given], Any], *, exact: bool, properties: Any = None, follow: Any = None
) -> Oracle:
    """An op in the catalogue's form that takes the ATen op's arguments. The rules take them by name."""
    schema = form.schema

    def named(args: Any, kwargs: Any) -> Given:
        return bindings.arguments_of(schema, schema.given(args, kwargs))

    def results(*args: Any, **kwargs: Any) -> tuple[Array, ...]:
        given = schema.given(args, kwargs)
        elements = (
            [schema.element(given, at) for at in range(schema.length(given))] if schema.listwise else [given]
        )
        found = flat(list(zip(*(flat(forward(bindings.arguments_of(schema, each))) for each in elements))))
        # What a kernel overwrites comes last, after any workspace that it returns.
        return _conformed(
            [
                found[min(at, len(found) - len(form.positions) + index)]
                for index, at in enumerate(form.positions)
            ],
            form,
        )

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
    dtypes = {dtype_of(array) for array in form.call.arrays if dtype_of(array).inexact}
    chosen = form.schema.written or any(form.given.get(k) for k in ("dtype", "out_dtype", "half_to_float"))
    numbers = any(isinstance(each, float | complex) for each in flat(list(form.given.values())))
    if len(dtypes) != 1 or chosen or len(form.outputs) != 1 or form.dtypes[0].complex:
        return None
    (dtype,) = dtypes
    return None if dtype.complex or (numbers and not all(each.ndim for each in form.call.arrays)) else dtype


class _InTorch:
    """A decomposition, or the op itself, on the CPU and with no kernel that is under suspicion."""

    def __init__(self, form: Form, kernel: Callable[..., Any]) -> None:
        self._schema, self._positions, self._kernel = form.schema, form.positions, kernel
        self._dtypes = [getattr(torch, each.name) for each in form.dtypes]
        # Of mixed inputs, a decomposition gives the wider dtype where a kernel may keep the narrower.
        inputs = {dtype_of(each) for each in form.call.arrays if dtype_of(each).inexact}
        self._mixed = len(inputs) > 1 and form.dtypes[0] in inputs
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
        others = [each.to(dtype) for each, dtype in zip(others, self._dtypes[1:])]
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
