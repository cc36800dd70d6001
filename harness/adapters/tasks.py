"""What the Task of a user's function is in any framework: its settings, its checks, its name and `assume`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from harness import engine
from harness.backends.protocol import Backend
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.errors import Refusal, UsageError, unknown_name, users_code
from harness.model.op import Op
from harness.model.settings import CHECKS, Settings
from harness.oracles.catalogue import OpOracle
from harness.oracles.protocol import Oracle

_ONLY_IF_NAMED = ("torch-gradcheck", "errors", "forms", "second-order")


def settings_for(checks: list[str] | None, skip: list[str], order: int, **options: Any) -> Settings:
    if order not in (1, 2):
        raise UsageError(f"order must be 1 or 2, not {order!r}")
    if checks == []:
        raise UsageError("checks is empty; leave it out to run every check that applies")
    for name in skip:
        known = [*CHECKS, *(variant for check in CHECKS for variant in engine.variants_of(check))]
        # The names of tensors are known only once both sides have run.
        if name not in known and " " not in str(name):
            raise UsageError(f"skip: {unknown_name('check or variant', name, known)}")
    wanted = list(checks or (check for check in CHECKS if check not in _ONLY_IF_NAMED))
    if order == 2:
        wanted.append("second-order")
    kept = tuple(check for check in dict.fromkeys(wanted) if check not in skip)
    return Settings(kept, named=checks is not None, skip=frozenset(skip), **options)


def new_task(
    call: Call, backend: Backend, fn: Any, oracle: Oracle, settings: Settings, doubted: bool = False
) -> Task:
    """Finite differences are taken where no reference, or only a `doubted` one, vouches for the gradient."""
    checks = settings.checks
    if oracle.independent and not settings.named:
        checks = tuple(check for check in checks if check != "gradcheck")
    if (
        (doubted or not oracle.independent)
        and "gradient" in checks
        and "gradcheck" not in (*checks, *settings.skip)
    ):
        checks += ("gradcheck",)
    dtype = call.working_dtype.name
    name = f"{call.op}-{dtype}-{call.device}"
    return Task(name, "", dtype, call, backend, fn, oracle, replace(settings, checks=checks))


def op_oracle(op: Op, call: Call) -> Oracle:
    return OpOracle(op, None if call.has_mixed_precision else call.working_dtype)


def assumption(
    predicate: Any, example: Call, ask: Callable[[Callable[..., Any], Call], Any]
) -> Callable[[Call], bool] | None:
    """The caller's `assume`, which the example must satisfy. `ask` calls it on the framework's tensors."""
    if predicate is None:
        return None
    if not callable(predicate):
        raise UsageError(f"assume must be a function of the inputs, not a {type(predicate).__name__}")

    def answering(*args: Any, **kwargs: Any) -> Any:
        if (answer := predicate(*args, **kwargs)) is None:
            raise TypeError("it returned None, not True or False")
        return answer

    def holds(call: Call) -> bool:
        with users_code():
            return bool(ask(answering, call))

    try:
        satisfied = holds(example)
    except Refusal as refusal:
        raise UsageError(f"assume fails on the example: {refusal}") from refusal.error
    if not satisfied:
        raise UsageError("the example itself does not satisfy assume")
    return holds
