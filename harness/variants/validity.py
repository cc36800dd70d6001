"""Whether an input of the harness's making is one that the function should take.

`ruled_out` runs nothing. `skip_reason` also asks the reference where a refusal would harm a device.
`outputs_on` and `is_valid` always ask it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, TypeVar

from harness.backends.torch_devices import OnHost
from harness.judge.crash_context import watched
from harness.judge.observing import Observation
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, widen
from harness.model.errors import Refusal
from harness.model.finding import Sample
from harness.model.result import Reason
from harness.oracles.protocol import Oracle
from harness.variants.roles import may_crash

Value = TypeVar("Value")


def _on_host(call: Call) -> Call:
    return call if call.device == "cpu" else replace(Sample("shapes", call).on_host().call, device="cpu")


def ruled_out(task: Task, call: Call) -> str | None:
    """Why neither side may be given the call."""
    if may_crash(task, call):
        return Reason.MAY_CRASH.value
    with suppress(Refusal):
        if task.assume is None or task.assume(_on_host(call)):
            return None
    return Reason.NOT_ASSUMED.value


def answer(oracle: Oracle, call: Call) -> Sequence[Array] | None:
    """The reference's outputs, or None if it refuses the call."""
    try:
        # With the call's own `wrt`, which a reference that differentiates inside itself needs.
        return oracle.evaluate(call, [widen(array) for array in call.arrays]).outputs
    except Refusal:
        return None


def probing(task: Task, call: Call, work: Callable[..., Value], *args: Any) -> Value:
    """`work(*args)`, which runs the function on a call of our making to see if it is taken."""
    return watched(task.backend, Sample("shapes", call, None, "cut-down", "on a trial input"), work, *args)


def probe(task: Task, call: Call) -> Observation:
    return probing(task, call, Observation, task, call)


def on_the_cpu(call: Call) -> AbstractContextManager[Any]:
    """Brings along the tensors that a reference holds on the call's device."""
    return nullcontext() if call.device == "cpu" else OnHost()


def _answer_on_the_cpu(task: Task, call: Call) -> Sequence[Array] | None:
    with on_the_cpu(call):
        found = answer(task.oracle, _on_host(call))
    if found is not None:
        task.context.runs_on_cpu = True
    return found


def asks_the_cpu(task: Task) -> bool:
    """Whether the reference can refuse a call harmlessly. On a device, its assert would outlast the call."""
    if task.call.device != "cpu" and task.context.runs_on_cpu is None:
        task.context.runs_on_cpu = _answer_on_the_cpu(task, task.call) is not None
    return task.call.device == "cpu" or bool(task.context.runs_on_cpu)


def outputs_on(task: Task, call: Call | None, trust_the_cpu: bool = False) -> Sequence[Array] | None:
    """The reference's outputs, if the call is valid.

    `trust_the_cpu` believes a refusal there, without moving a large example over to see if that is taken.
    """
    if call is None or ruled_out(task, call):
        return None
    if call.device != "cpu" and task.context.runs_on_cpu is not False:
        found = _answer_on_the_cpu(task, call)
        if trust_the_cpu or asks_the_cpu(task):
            return found
    if task.oracle.independent and call.device == "cpu":
        return answer(task.oracle, call)
    return probing(task, call, answer, task.oracle, call)


def is_valid(task: Task, call: Call | None, trust_the_cpu: bool = False) -> bool:
    return outputs_on(task, call, trust_the_cpu) is not None


def skip_reason(task: Task, call: Call) -> str | None:
    """Why the call must not be run. On the CPU, the reference's own refusal can wait for the comparison."""
    if (why := ruled_out(task, call)) or call.device == "cpu" or task.context.runs_on_cpu is False:
        return why
    refused = _answer_on_the_cpu(task, call) is None and asks_the_cpu(task)
    return f"{Reason.REFUSED} on the CPU" if refused else None
