"""From a task's file and a solution's to a verdict. The solution runs in another process."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path

import torch

from harness import engine
from harness.adapters import memory
from harness.backends.torch import TorchBackend
from harness.failures.heatmap import measure_failures
from harness.model.errors import UsageError, unknown_name
from harness.model.failure import Failure
from harness.model.settings import holds
from harness.process.isolation import Process
from harness.task_files import example, gradients, loading, serving, state, values
from harness.task_files.examination import Examination, Failed
from harness.task_files.options import CHECKS, GRADIENT_TO, Options
from harness.task_files.pairing import Pairer
from harness.task_files.problem import Problem, with_values
from harness.task_files.remote import RAISED, Connection, RemoteSolution, SolutionDied
from harness.task_files.solution import Solution
from harness.task_files.training import trained_values
from harness.task_files.verdict import Verdict

_STDERR = 2
_MOST_CONSTANTS = 16


def judge(task_path: Path, solution_path: Path, options: Options, alone: bool = True) -> Verdict:
    """It raises nothing for a bad file or option: the verdict's status is then "error".

    Unless the pair is run `alone`, --skip may name the tensors of other tasks.
    """
    verdict = Verdict(str(task_path), str(solution_path), overrides=list(options.overrides))
    try:
        options.validate()
        verdict.device = device = usable_device(options.device)
        if not solution_path.is_file():
            raise UsageError(f"there is no file {solution_path}")
        with ExitStack() as stack, redirect_stdout(sys.stderr), suppress(Failed):
            # In a folder run, what one task sets must not reach the next.
            stack.callback(sys.path.__setitem__, slice(None), list(sys.path))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            # Standard output is the verdict's. The other process starts while the task is studied.
            process = stack.enter_context(Process(stdout=_STDERR))
            stack.enter_context(engine.session(TorchBackend(), device))
            problem = Problem(task_path, options, device)
            if alone:
                _require_known(options.skip, problem.call.names)
            _examine(Examination(problem, verdict), process, solution_path)
    except memory.TooLarge as error:
        constants = ", ".join(loading.constants_of(task_path)[:_MOST_CONSTANTS]) or "none, so edit the file"
        advice = f"Make it smaller with --set NAME=VALUE; its constants are {constants}"
        verdict.status, verdict.message = "error", f"{task_path}: {error.need}. {advice}"
    except UsageError as error:
        verdict.status, verdict.message = "error", str(error)
    if verdict.result:
        measure_failures(verdict.result)
    return verdict


def _examine(exam: Examination, process: Process, path: Path) -> None:
    problem, verdict, options, call = exam.problem, exam.verdict, exam.options, exam.problem.call
    verdict.dtype = call.working_dtype.name
    if options.overrides:
        verdict.notes.append(f"checked with {', '.join(options.overrides)}, not at the task's own size")
    verdict.notes += [f"{name} was waived" for name in options.skip]
    trained, stuck = trained_values(problem)
    is_varied = trained and "trained" not in options.skip
    values.require_meaning(problem, [call, with_values(call, trained)] if is_varied else [call])
    built = RemoteSolution(Connection(process, call, options.timeout), call)
    try:
        _build(exam, built.connection, path)
        exam.pairing = Pairer(problem, trained, built).pair(stuck)
        _compare(exam, built, exam.pairing.trained)
        if verdict.status == "passed":
            verdict.only_task_ops = False
            # Last of all, as compiled code runs eagerly while it is watched.
            with suppress(*RAISED):
                verdict.only_task_ops = built.ask(Solution.ops_used, call, on=call) == problem.effects.ops
    except SolutionDied as death:
        exam.record_death(death)
    if verdict.only_task_ops:
        verdict.notes.append("the solution only calls the task's own torch ops")


def _build(exam: Examination, connection: Connection, path: Path) -> None:
    problem = exam.problem
    from_the_task = problem.path, loading.borrowed(problem.module, path), torch.get_default_dtype()
    server = serving.Server(path, exam.options, problem.call.device, *from_the_task, problem.init_arguments())
    try:
        connection.call(serving.start, server)
        if lowered := connection.call(serving.serve, serving.Server.build):
            exam.verdict.notes.append(f"the solution turns on {', '.join(lowered)}, and was judged so")
        return
    except SolutionDied as death:
        failure = Failure(
            f"{death.cause}, while it was imported or ModelNew was built", death.lines, str(path)
        )
    except RAISED as error:
        failure = Failure(f"ModelNew cannot be built: {error}", title=str(path))
    exam.verdict.status, exam.verdict.message = "failed", failure.worded()
    raise Failed


def _compare(exam: Examination, built: RemoteSolution, rebuilt: RemoteSolution) -> None:
    """All is listed in the ledger before anything is compared."""
    options, binding = exam.options, exam.binding(exam.problem.effects)
    for remote in (built, rebuilt):
        # If its state cannot be reset, the first forward meets the same error, and fails for it.
        with suppress(*RAISED):
            remote.ask(Solution.bind, binding)
    reach, missing = gradients.list_obligations(exam, built)
    first = exam.stage(built, binding, reach.positions)
    example.list_obligations(exam, first)
    state.list_obligations(exam)

    first = example.check_example(exam, first)
    if exam.result.status == "passed":
        example.check_other_inputs(exam, first)
        second = exam.stage(rebuilt, binding, wrt := first.task.call.wrt)
        example.carry_over(first.task, second.task)
        state.check_trained(exam, second)
        state.require_updates(exam, first)
        if reach.own:
            gradients.check_own(exam, second, reach.own)
        if missing and options.require_gradient:
            exam.fail(first, "gradient", Failure(f"a gradient is required, but {missing}"))
        if not (options.eval or "eval" in options.skip):
            state.check_eval_mode(exam, built if "trained" in options.skip else rebuilt, wrt)
        example.account(exam, first, second.task.ledger)
    exam.conclude(exam.result)


def _require_known(skip: Sequence[str], tensors: Sequence[str]) -> None:
    variants = {*values.VARIANTS, *(name for check in CHECKS for name in engine.variants_of(check))}
    for name in skip:
        # A gradient may be to a parameter that only the solution has.
        if not (name in variants or name.startswith(GRADIENT_TO) or any(holds(name, at) for at in tensors)):
            raise UsageError(f"--skip: {unknown_name('variant or tensor', name, {*variants, *tensors})}")


def usable_device(asked: str | None) -> str:
    device = asked or ("cuda" if torch.cuda.is_available() else "cpu")
    if problem := TorchBackend().device_problem(device):
        raise UsageError(f"device {device} cannot be used: {problem}")
    return device
