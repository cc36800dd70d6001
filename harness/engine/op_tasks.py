"""The Task for an op of the catalogue on a backend."""

from dataclasses import replace

from harness.backends.loading import implementation
from harness.backends.protocol import Backend
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.case import CaseSet, Invalid
from harness.model.dtypes import dtype_named
from harness.model.op import Op
from harness.model.settings import Settings
from harness.oracles.catalogue import OpOracle


def case_task(
    case_set: CaseSet,
    name: str,
    dtype: str,
    backend: Backend,
    device: str = "cpu",
    settings: Settings | None = None,
) -> Task:
    settings, case = settings or Settings(), case_set.cases[name]
    call = case_set.build(name, dtype, settings.seed, device)
    invalid, derivative = isinstance(case, Invalid), case.not_derivative_reason is None
    return op_task(
        case_set.op, call, backend, settings, case=name, dtype=dtype, invalid=invalid, derivative=derivative
    )


def op_task(
    op: Op,
    call: Call,
    backend: Backend,
    settings: Settings,
    *,
    case: str,
    dtype: str,
    invalid: bool = False,
    derivative: bool = True,
) -> Task:
    if op.name in backend.precision or op.name in backend.slack:
        settings = replace(
            settings, precision=backend.precision.get(op.name), slack=backend.slack.get(op.name, 1.0)
        )
    name = f"{op.name}-{case}-{dtype}-{backend.name}-{call.device}"
    oracle = OpOracle(op, dtype_named(dtype))
    return Task(
        name,
        case,
        dtype,
        call,
        backend,
        implementation(backend, op.name),
        oracle,
        settings,
        invalid,
        derivative,
    )
