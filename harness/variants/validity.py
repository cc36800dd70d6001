"""Whether an input of the harness's making is one that the function should take.

`ruled_out` runs nothing. `skip_reason` also asks the reference where a refusal would harm a device.
`outputs_on` and `is_valid` always ask it. A function that is its own reference never leaves its device.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from harness.backends.torch import TorchBackend
from harness.backends.torch_devices import moved_to_host, raw_kernels_refused
from harness.judge.crash_context import current, watched
from harness.judge.observing import Observation, draw_cotangents
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, widen
from harness.model.errors import Refusal
from harness.model.finding import Sample
from harness.model.result import Reason
from harness.oracles.op_log import OpLog, is_stock
from harness.oracles.protocol import Oracle
from harness.variants.arguments import with_arguments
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
    return nullcontext() if call.device == "cpu" else moved_to_host()


def _answer_on_the_cpu(task: Task, call: Call) -> Sequence[Array] | None:
    with on_the_cpu(call):
        found = answer(task.oracle, _on_host(call))
    if found is not None:
        task.context.runs_on_cpu = True
    return found


def _may_ask_the_cpu(task: Task, call: Call) -> bool:
    return call.device != "cpu" and task.oracle.independent and task.context.runs_on_cpu is not False


def asks_the_cpu(task: Task) -> bool:
    """Whether the reference runs on the CPU, wherever the example is."""
    if _may_ask_the_cpu(task, task.call) and task.context.runs_on_cpu is None:
        task.context.runs_on_cpu = _answer_on_the_cpu(task, task.call) is not None
    return task.call.device == "cpu" or _may_ask_the_cpu(task, task.call)


def refuses_harmlessly(task: Task) -> bool:
    """Whether the reference can be tried on any call. On a device, an assert would outlast the call."""
    return asks_the_cpu(task) or task.once(_runs_only_stock_ops)


def _runs_only_stock_ops(task: Task) -> bool:
    """The oracle forestalls their asserts, and no others."""
    with OpLog() as log, raw_kernels_refused():
        found = answer(task.oracle, task.call)
    return found is not None and all(map(is_stock, log.ops))


def outputs_on(task: Task, call: Call | None, trust_the_cpu: bool = False) -> Sequence[Array] | None:
    """The reference's outputs, if the call is valid.

    `trust_the_cpu` believes a refusal there, without moving a large example over to see if that is taken.
    """
    if call is None or ruled_out(task, call):
        return None
    if _may_ask_the_cpu(task, call):
        found = _answer_on_the_cpu(task, call)
        if trust_the_cpu or asks_the_cpu(task):
            return found
    if task.oracle.independent and call.device == "cpu":
        return answer(task.oracle, call)
    return probing(task, call, answer, task.oracle, call)


def gradients_on(task: Task, call: Call) -> Sequence[Array]:
    """The reference's, for some cotangent. There are none if it refuses."""
    with suppress(Refusal):
        found = task.oracle.evaluate(call, list(map(widen, call.arrays)))
        return found.pullback(draw_cotangents(found.outputs, found.tracked, 0))
    return ()


def is_valid(task: Task, call: Call | None, trust_the_cpu: bool = False) -> bool:
    return outputs_on(task, call, trust_the_cpu) is not None


def skip_reason(task: Task, call: Call) -> str | None:
    """Why the call must not be run. On the CPU, the reference's own refusal can wait for the comparison."""
    if (why := ruled_out(task, call)) or call.device == "cpu":
        return why
    if _may_ask_the_cpu(task, call) and _answer_on_the_cpu(task, call) is not None:
        return None
    if asks_the_cpu(task):
        return f"{Reason.REFUSED} on the CPU"
    if not refuses_harmlessly(task):
        return None
    # A variant that is running keeps the blame for a dead device.
    found = answer(task.oracle, call) if current() else probing(task, call, answer, task.oracle, call)
    return Reason.REFUSED.value if found is None else None


def alike(first: Sequence[Array] | None, second: Sequence[Array] | None, share: float) -> bool:
    """Whether the tensors differ by no more than this share of their size. False if either was refused."""
    if first is None or second is None:
        return False

    def close(a: Array, b: Array) -> bool:
        a, b = widen(a) * 1.0, widen(b) * 1.0
        finite = np.isfinite(b)
        return bool(
            np.array_equal(np.isfinite(a), finite)
            and np.linalg.norm(a[finite] - b[finite]) <= share * np.linalg.norm(b[finite])
        )

    return [a.shape for a in first] == [b.shape for b in second] and all(map(close, first, second))


def runs_no_raw_kernel(task: Task) -> bool:
    """Whether the function only runs ops that check their operands. A raw kernel is given blank memory."""
    if not isinstance(task.backend, TorchBackend):
        return True
    with OpLog() as log:
        probe(task, task.call.with_wrt(()))
    return (
        bool(log.entries) and all(map(is_stock, log.ops)) and not any("empty" in name for name in log.names)
    )


def ignores(task: Task, call: Call, change: Mapping[str, Any]) -> bool:
    """Whether these arguments change nothing in the reference, nor would other integers in their place."""
    usual = outputs_on(task, call)
    others = (
        {path: times * n + plus if type(n) is int else n for path, n in change.items()}
        for times, plus in ((0, 1), (0, -2), (2, 1))
    )
    return all(
        alike(outputs_on(task, with_arguments(call, values)), usual, 1e-12) for values in (change, *others)
    )
