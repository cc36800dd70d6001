"""From a task's file and a solution's to a verdict. The solution runs in another process."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import torch

from harness import engine
from harness.adapters import memory
from harness.backends.torch import TorchBackend
from harness.model.errors import UsageError, unknown_name
from harness.model.obligations import Ledger
from harness.model.settings import holds
from harness.process.isolation import Process
from harness.task_files import example, gradients, loading, namespace, soundness, training, values
from harness.task_files.examination import Examination, Failed
from harness.task_files.options import CHECKS, Options
from harness.task_files.pairing import pair
from harness.task_files.problem import Problem
from harness.task_files.remote import Connection, RemoteSolution, SolutionDied
from harness.task_files.serving import Setup
from harness.task_files.soundness import Gradients
from harness.task_files.state import StateChecks
from harness.task_files.trials import Trials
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
        # Standard output is the verdict's. The other process starts while the task is studied.
        with (
            redirect_stdout(sys.stderr),
            _left_as_found(),
            Process(stdout=_STDERR) as process,
            engine.session(TorchBackend(), device),
        ):
            problem = Problem(task_path, options, device)
            if alone:
                _require_known(options.skip, problem.call.names)
            _examine(Examination(verdict, options), problem, process, solution_path)
    except memory.TooLarge as error:
        verdict.status = "error"
        verdict.message = f"{task_path}: {error.need}. {_how_to_shrink(task_path)}"
    except UsageError as error:
        verdict.status, verdict.message = "error", str(error)
    return verdict


def _examine(exam: Examination, problem: Problem, process: Process, path: Path) -> None:
    verdict, options = exam.verdict, exam.options
    verdict.dtype = problem.call.working_dtype.name
    if options.overrides:
        verdict.notes.append(f"checked with {', '.join(options.overrides)}, not at the task's own size")
    verdict.notes += [f"{name} was waived" for name in options.skip]
    habits, differentiable = soundness.habits(problem, problem.call), soundness.gradients(problem)
    trials, trained = Trials(problem, habits, differentiable.allowed), training.trained(problem, habits)
    call = trials.call
    other = (
        [call.with_arrays(trained.call.arrays)] if trained.varied and "trained" not in options.skip else []
    )
    soundness.require_meaning(problem, trials.against_itself(call.mutates), [call, *other])
    built = RemoteSolution(Connection(process, call, options.timeout), call)
    if why := _start(exam, problem, built.connection, path):
        verdict.status, verdict.message = "failed", f"{path}: {why}"
        return
    try:
        state = StateChecks(exam, problem, habits, pair(problem, habits, trained, built))
        _compare(state, trials, built, differentiable)
        if verdict.status == "passed":
            # Last of all, as compiled code runs eagerly while it is watched.
            verdict.only_task_ops = built.ask("ops_used", built.as_sent(call.with_wrt(()))) == habits.ops
    except SolutionDied as death:
        exam.record_death(death)
    except Failed:
        return
    if verdict.only_task_ops:
        verdict.notes.append("the solution only calls the task's own torch ops")


def _start(exam: Examination, problem: Problem, connection: Connection, path: Path) -> str | None:
    """Why the solution could not be built."""
    from_the_task = (
        problem.path.resolve().parent,
        namespace.export(problem.module, path),
        torch.get_default_dtype(),
    )
    try:
        connection.start(
            Setup(path, *from_the_task, problem.init_arguments(), exam.options, problem.call.device)
        )
        raised = connection.build("build")
    except SolutionDied as death:
        return "\n  ".join([f"{death.cause}, while it was imported or ModelNew was built", *death.lines])
    if not raised and (lowered := connection.build("lowered_precision")):
        exam.verdict.notes.append(f"the solution turns on {', '.join(lowered)}, and was judged so")
    return raised and f"ModelNew cannot be built: {raised.error}"


def _compare(state: StateChecks, trials: Trials, built: RemoteSolution, differentiable: Gradients) -> None:
    """All is listed in the ledger before anything is compared."""
    exam, rebuilt, skip = state.exam, state.pairing.trained, state.exam.options.skip
    binding = trials.binding(state.habits, state.pairing.places)
    for remote in (built, rebuilt):
        remote.ask("bind", binding)
    offer = gradients.offer(exam, built, differentiable)
    first = trials.trial(built, binding, offer.wrt, Ledger())
    example.list_obligations(exam, first)
    state.list_obligations()

    first = example.check_example(exam, first)
    if exam.result.status == "passed":
        example.check_other_inputs(exam, first, state.problem)
        second = trials.trial(rebuilt, binding, wrt := first.task.call.wrt, example.left_open(first))
        state.check_trained(second)
        state.require_updates(first)
        if offer.own:
            gradients.check_own(exam, second, offer.own)
        if offer.missing and exam.options.require_gradient:
            exam.fail(first, "gradient", f"a gradient is required, but {offer.missing}")
        if not (exam.options.eval or "eval" in skip):
            state.check_eval_mode(trials, built if "trained" in skip else rebuilt, wrt)
        example.account(exam, first, second.task.ledger)
    exam.conclude(exam.result)


def _require_known(skip: Sequence[str], tensors: Sequence[str]) -> None:
    checked = (name for check in CHECKS for name in getattr(engine.check_named(check), "VARIANTS", ()))
    variants = {*checked, *values.VARIANTS}
    for name in skip:
        # A gradient may be to a parameter that only the solution has.
        if not (
            name in variants or name.startswith(gradients.PREFIX) or any(holds(name, at) for at in tensors)
        ):
            raise UsageError(f"--skip: {unknown_name('variant or tensor', name, {*variants, *tensors})}")


def _how_to_shrink(task: Path) -> str:
    constants = ", ".join(loading.constants_of(task)[:_MOST_CONSTANTS])
    return f"Make it smaller with --set NAME=VALUE; its constants are {constants or 'none, so edit the file'}"


def usable_device(asked: str | None) -> str:
    device = asked or ("cuda" if torch.cuda.is_available() else "cpu")
    if problem := TorchBackend().device_problem(device):
        raise UsageError(f"device {device} cannot be used: {problem}")
    return device


@contextmanager
def _left_as_found() -> Iterator[None]:
    """In a folder run, what one task sets must not reach the next."""
    path, dtype = list(sys.path), torch.get_default_dtype()
    try:
        yield
    finally:
        sys.path[:] = path
        torch.set_default_dtype(dtype)
