"""Checking and replaying a JAX function, such as a `custom_vjp`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness import engine
from harness.adapters.accounting import accounted_for, owe_forward, replayed
from harness.adapters.jax.arguments import FlatFunction, device_name, gather, with_keys
from harness.adapters.jax.oracles import oracle_for
from harness.adapters.merging import in_each, merged
from harness.adapters.outputs import disagreement
from harness.adapters.request import Request
from harness.adapters.signatures import positional_names
from harness.adapters.torch.arguments import working_dtype
from harness.adapters.torch.flat_function import name_of
from harness.backends.jax import JaxBackend, device_named
from harness.failures import store
from harness.failures.explain import explain
from harness.failures.replaying import replay_task
from harness.helpers.saving import PathLike
from harness.judge.observing import gradient_name
from harness.model.call import Call
from harness.model.dtypes import DType, dtype_named
from harness.model.errors import UsageError, one_line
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


class UsersFunction(JaxBackend):
    """It leaves x64 and the cache on disk as the caller has them, and keeps what it compiles."""

    name = "jax"

    def __init__(self) -> None:
        self._x64 = bool(jax.config.jax_enable_x64)
        # The functions that look at values, and so cannot be traced.
        self.eager: list[Any] = []

    def needs_x64(self, call: Call) -> bool:
        return self._x64 or any(each.real.dtype.itemsize == 8 for each in call.arrays)

    def jit(self, fn: Any) -> Callable[[Any], Any]:
        return (lambda function: function) if fn in self.eager else super().jit(fn)

    def survey(self, fn: Any, call: Call) -> None:
        def there_and_back(tensors: list[Any]) -> Any:
            def of_wanted(wanted: list[Any]) -> list[Any]:
                varied = dict(zip(call.wrt, wanted))
                outputs = call.apply(fn, [varied.get(at, each) for at, each in enumerate(tensors)])
                return [each for each in outputs if jnp.issubdtype(jnp.result_type(each), jnp.inexact)]

            outputs, transpose = jax.vjp(of_wanted, [tensors[at] for at in call.wrt])
            return transpose(outputs)

        try:
            with jax.enable_x64(self.needs_x64(call)):
                jax.eval_shape(there_and_back, list(call.arrays))
        except Exception as error:
            # Any other exception is for the checks to judge.
            if isinstance(error, _NEEDS_VALUES):
                self.eager.append(fn)
                # It has yet to show the form of its result.
                with suppress(Exception), jax.enable_x64(self.needs_x64(call)):
                    call.apply(fn, [jnp.array(each) for each in call.arrays])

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
    places = [own.device] if request.devices is None else list(map(_usable, request.devices))
    return in_each(request, own, dtypes, places, partial(_judge, request))


def replay(path: PathLike, fn: Any, reference: Any) -> Result:
    saved = store.load(path)
    device = "cpu" if UsersFunction().device_problem(saved.device) else saved.device
    task = _task(fn, reference, replace(saved.call, device=device), saved.settings)
    result = replay_task(task, saved)
    if device != saved.device:
        result.notes.append(f"it failed on {saved.device}, which this machine does not have")
    return merged([replayed(result, task, reference is not None)])


def _judge(request: Request, call: Call, deadline: float) -> Result:
    fn, settings = request.fn, request.settings
    # A function is no evidence for itself, so finite differences judge its gradient.
    itself = request.reference is fn
    reference = None if itself and not settings.named else request.reference
    task = _task(fn, reference, call, settings)
    task = replace(task, assume=_assumption(request.assume, task), deadline=deadline)
    result = engine.run(task)
    if result.status != "failed" and "output" in result.checks and task.call.wrt:
        # Under differentiation a custom rule computes the outputs, and the function's own body never runs.
        alone = Sample("output", task.call.with_wrt(()), detail="when it is not differentiated")
        if (outcome := engine.recheck(task, alone)).status == "failed":
            result.checks["output"] = outcome
            engine.concluded(result)
    if itself:
        owe_forward(task.ledger)
    if any(
        isinstance(each, jax.Array) and jnp.issubdtype(each.dtype, jnp.inexact)
        for each in jax.tree.leaves(fn)
    ):
        reason = "the function is a pytree with arrays"
        task.ledger.owe("the gradient to held tensors", "pass it in as an argument", reason, settings)
    if result.status == "failed":
        explain(task, result, request.error_dir)
        return result
    if reference is not None and not task.oracle.independent:
        result.notes.append("the reference gives no gradient, so finite differences of it were taken")
    return accounted_for(result, task, settings, reference is not None, False)


def _task(fn: Any, reference: Any, call: Call, settings: Settings) -> engine.Task:
    backend, ours = UsersFunction(), FlatFunction(fn)
    theirs = reference if reference is None or isinstance(reference, Op) else FlatFunction(reference)
    if isinstance(reference, Op) and not reference.differentiable:
        call = call.with_wrt(())
    wants_gradients = "gradient" not in settings.skip and settings.checks != ("output",)
    call = call.with_wrt(
        [at for at in call.wrt if wants_gradients and not settings.waives(gradient_name(call, at))]
    )
    with engine.session(backend, call.device):
        backend.survey(ours, call)
        if isinstance(theirs, FlatFunction):
            theirs.order = ours.form
            backend.survey(theirs, call)
            ours.misnamed = disagreement(ours.form, theirs.form)
        oracle = oracle_for(ours, theirs, call, backend)
    checks = settings.checks
    if not settings.named:
        # JAX's arrays have no strides.
        checks = tuple(
            each for each in checks if each != "layout" and (each != "gradcheck" or not oracle.independent)
        )
    if not oracle.independent and "gradient" in checks and "gradcheck" not in (*checks, *settings.skip):
        checks += ("gradcheck",)
    dtype = working_dtype(call).name
    name = f"{call.op}-{dtype}-{call.device}"
    return engine.Task(name, "", dtype, call, backend, ours, oracle, replace(settings, checks=checks))


def _assumption(predicate: Any, task: engine.Task) -> Callable[[Call], bool] | None:
    if predicate is None:
        return None
    if not callable(predicate):
        raise UsageError(f"assume must be a function of the inputs, not a {type(predicate).__name__}")
    backend = UsersFunction()

    def holds(call: Call) -> bool:
        with jax.enable_x64(backend.needs_x64(call)):
            args, kwargs = with_keys(call.bind([jnp.array(each) for each in call.arrays]))
            answer = predicate(*args, **kwargs)
        if answer is None:
            raise TypeError("it returned None, not True or False")
        return bool(np.all(np.asarray(answer)))

    try:
        satisfied = holds(task.call)
    except Exception as error:
        raise UsageError(f"assume fails on the example: {one_line(error)}") from error
    if not satisfied:
        raise UsageError("the example itself does not satisfy assume")
    return holds


def _usable(device: str) -> str:
    if problem := UsersFunction().device_problem(device):
        raise UsageError(f"device {device} cannot be used: {problem}")
    return device_name(device_named(device))


def _dtype(wanted: Any) -> DType:
    try:
        return dtype_named(wanted if isinstance(wanted, str) else jnp.dtype(wanted).name)
    except TypeError:
        raise UsageError(f"{wanted!r} is not a dtype of JAX's") from None
