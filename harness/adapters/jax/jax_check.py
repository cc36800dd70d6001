"""Checking and replaying a JAX function, such as a `custom_vjp`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness import engine
from harness.adapters.accounting import (
    NO_REFERENCE_GRADIENT,
    accounted_for,
    owe_forward,
    require_known_gradients,
)
from harness.adapters.jax.arguments import FlatFunction, device_name, gather, linearized, with_keys
from harness.adapters.jax.oracles import oracle_for
from harness.adapters.loop import in_each, replay_saved, usable
from harness.adapters.outputs import disagreement
from harness.adapters.request import Request
from harness.adapters.signatures import positional_names
from harness.adapters.tasks import assumption, new_task, without_check
from harness.adapters.torch.flat_function import name_of
from harness.backends.jax import JaxBackend, device_named, pull
from harness.backends.protocol import Arrays
from harness.failures import store
from harness.failures.explain import explain
from harness.failures.waivers import Waivers
from harness.helpers.saving import PathLike
from harness.judge.observing import gradient_name
from harness.model.call import Call, Derivative, Rule
from harness.model.dtypes import DType, dtype_named
from harness.model.errors import Refusal, UsageError, users_code
from harness.model.finding import Sample
from harness.model.op import Op
from harness.model.result import Result
from harness.model.settings import Settings

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class JaxFunction(JaxBackend):
    """It leaves x64 and the cache on disk as the caller has them, and keeps what it compiles."""

    name = "jax"

    def __init__(self) -> None:
        self._x64 = bool(jax.config.jax_enable_x64)
        # The functions that look at values, and so cannot be traced.
        self.eager: list[Any] = []

    def needs_x64(self, call: Call) -> bool:
        return self._x64 or any(array.real.dtype.itemsize == 8 for array in call.arrays)

    def jit(self, fn: Any) -> Callable[[Any], Any]:
        if isinstance(fn, Derivative):
            return self.jit(fn.fn)
        return (lambda function: function) if fn in self.eager else super().jit(fn)

    def derivative(self, weights: Arrays, forward: bool) -> Rule:
        def rule(fn: Any, call: Call, tensors: Sequence[Any]) -> list[Any]:
            def function(varied: list[Any]) -> list[Any]:
                given = dict(enumerate(tensors)) | dict(zip(call.wrt, varied))
                return list(map(jnp.asarray, call.apply(fn, list(given.values()))))

            def like(values: list[Any]) -> list[Any]:
                return [w if w is None else jnp.asarray(w, y.dtype) for w, y in zip(weights, values)]

            inputs = [tensors[index] for index in call.wrt]
            if forward:
                pairs = zip(*jax.jvp(function, [inputs], [like(inputs)]))
                return [y if tangent.dtype == jax.dtypes.float0 else tangent for y, tangent in pairs]
            outputs, transpose = jax.vjp(function, inputs)
            pairs = zip(like(outputs), outputs)
            return list(
                pull(transpose, [g if g is None else g * (2 + jnp.tanh(y.real)) for g, y in pairs], outputs)
            )

        return rule

    def probe(self, fn: Any, call: Call) -> None:
        def there_and_back(tensors: list[Any]) -> Any:
            outputs, transpose = linearized(fn, call, tensors)
            return transpose(outputs)

        with jax.enable_x64(self.needs_x64(call)):
            try:
                with users_code():
                    jax.eval_shape(there_and_back, list(call.arrays))
            except Refusal as refusal:
                # Any other exception is for the checks to judge.
                if isinstance(refusal.error, _NEEDS_VALUES):
                    self.eager.append(fn)
                    # It has yet to show the form of its result.
                    with suppress(Refusal), users_code():
                        call.apply(fn, [jnp.array(array) for array in call.arrays])

    @contextmanager
    def session(self, device: str) -> Iterator[None]:
        with jax.default_matmul_precision("highest"), jax.default_device(device_named(device)):
            yield


def check(request: Request) -> Result:
    if request.mutates:
        raise UsageError("a JAX function cannot overwrite its arguments, so `mutates` does not apply")
    labels = positional_names(len(request.inputs), request.fn, request.reference)
    own = gather(name_of(request.fn), request.inputs, request.kwargs, labels)
    dtypes = request.dtypes and list(map(_dtype, request.dtypes))
    wanted = (device_name(device_named(usable(JaxFunction(), device))) for device in request.devices or ())
    devices = [own.device] if request.devices is None else list(wanted)
    return in_each(request, own, dtypes, devices, partial(_judge, request))


def replay(path: PathLike, fn: Any, reference: Any) -> Result:
    saved = store.load(path)
    make_task = partial(_task, fn, reference, settings=saved.settings)
    return replay_saved(saved, JaxFunction(), reference is not None, make_task)


def _judge(request: Request, call: Call, deadline: float) -> Result:
    fn, settings = request.fn, request.settings
    # A function is no evidence for itself, so finite differences judge its gradient.
    itself = request.reference is fn
    reference = None if itself and not settings.named else request.reference
    task = _task(fn, reference, call, settings)
    task = replace(task, assume=assumption(request.assume, task.call, _ask), deadline=deadline)
    result = engine.run(task)
    if result.status != "failed" and "output" in result.checks and task.call.wrt:
        # Under differentiation a custom rule computes the outputs, and the function's own body never runs.
        alone = Sample("output", task.call.with_wrt(()), detail="when it is not differentiated")
        if (outcome := engine.recheck(task, alone)).status == "failed":
            result.checks["output"] = outcome
            engine.concluded(result)
    if itself:
        owe_forward(task.ledger)
    if any(isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(fn)):
        reason = "the function is a pytree with arrays"
        task.ledger.owe("the gradient to held tensors", "pass it in as an argument", reason, settings)
    if result.status == "failed":

        def task_with(names: list[str]) -> AbstractContextManager[engine.Task]:
            other = _task(fn, reference, call, replace(settings, skip=settings.skip.union(names)))
            return nullcontext(replace(other, assume=task.assume, deadline=deadline))

        require_known_gradients(task)
        explain(task, result, request.error_dir, waivers=Waivers(task_with))
        return result
    if reference is not None and not task.oracle.independent:
        result.notes.append(NO_REFERENCE_GRADIENT)
    return accounted_for(result, task, settings, reference is not None, False)


def _task(fn: Any, reference: Any, call: Call, settings: Settings) -> engine.Task:
    backend, candidate = JaxFunction(), FlatFunction(fn)
    if not (reference is None or isinstance(reference, Op)):
        reference = FlatFunction(reference)
    differentiable = not isinstance(reference, Op) or reference.differentiable
    wrt = call.wrt if differentiable and settings.wants_gradients else ()
    call = call.with_wrt([at for at in wrt if not settings.waives(gradient_name(call, at))])
    with engine.session(backend, call.device):
        backend.probe(candidate, call)
        if isinstance(reference, FlatFunction):
            reference.order = candidate.form
            backend.probe(reference, call)
            candidate.misnamed = disagreement(candidate.form, reference.form)
        oracle = oracle_for(candidate, reference, call, backend)
    if not settings.named:
        # JAX's arrays have no strides.
        settings = without_check(settings, "layout")
    return new_task(call, backend, candidate, oracle, settings)


def _ask(predicate: Callable[..., Any], call: Call) -> Any:
    with jax.enable_x64(JaxFunction().needs_x64(call)):
        args, kwargs = with_keys(call.bind([jnp.array(array) for array in call.arrays]))
        return np.all(np.asarray(predicate(*args, **kwargs)))


def _dtype(wanted: Any) -> DType:
    try:
        return dtype_named(wanted if isinstance(wanted, str) else jnp.dtype(wanted).name)
    except TypeError:
        raise UsageError(f"{wanted!r} is not a dtype of JAX's") from None
