"""The solution's parameters and buffers: other values for them, their updates, and eval mode."""

from collections.abc import Sequence
from functools import partial

from harness.model.allowances import IDLE_COUNT
from harness.model.errors import UsageError, listed
from harness.model.failure import Failure
from harness.model.finding import Finding
from harness.task_files import gradients, values
from harness.task_files.examination import Examination, Stage
from harness.task_files.options import waive_it
from harness.task_files.pairing import distance
from harness.task_files.problem import with_values
from harness.task_files.remote import RAISED, RemoteSolution
from harness.task_files.solution import Solution
from harness.variants.variant import Trial

# A guess at the cause must come this many times nearer to the solution's values than the task does.
_CLEAR = 30.0


def list_obligations(exam: Examination) -> None:
    problem, pairing, names = exam.problem, exam.pairing, exam.problem.call.names
    for at in problem.effects.written:
        if not exam.options.waives(names[at]):
            exam.ledger.require(subject := problem.after_the_call(at), subject, waive_it(names[at]))
    for at in () if "trained" in exam.options.skip else (*pairing.varied, *pairing.obstacles):
        why = pairing.obstacles.get(at, "that variant could not be judged")
        exam.ledger.require(at, f"other values for {names[at]}", waive_it("trained"), why)


def check_trained(exam: Examination, stage: Stage) -> None:
    varied, call = exam.pairing.varied, stage.task.call
    detail = f"with other values for {listed([call.names[at] for at in varied])}"
    trained = {"trained": values.with_and_without_grad([Trial(call, detail)])}
    if not (varied and exam.ask(stage, trained, partial(_hints, exam, stage))):
        return
    # A gate of zero may have hidden a whole branch from every variant so far.
    others = {
        name: (Trial(trial.call, f"{trial.detail}, and {detail}") for trial in trials)
        for name, trials in values.of_inputs(exam.problem, stage.task).items()
    }
    exam.ask(stage, others)
    for at in varied:
        exam.ledger.meet(at)
        if at in stage.written:
            exam.ledger.meet(exam.problem.after_the_call(at))


def _hints(exam: Examination, stage: Stage, finding: Finding) -> list[str]:
    """Names the tensors that, put back as they were built, make the task give what the solution gave."""
    problem, call, absent = exam.problem, finding.sample.call, exam.pairing.absent
    wrong = finding.mismatches[0] if finding.mismatches else None
    if wrong and wrong.kind == "output" and wrong.position < len(stage.returned):
        ignored: list[str] = []
        gaps = [distance([wrong.actual], [wrong.expected])]
        for at in exam.pairing.varied:
            other = call.with_array(at, problem.call.arrays[at])
            if (gap := distance([wrong.actual], [problem.outputs(other)[wrong.position]])) < 0.99 * gaps[-1]:
                call, ignored, gaps = other, [*ignored, call.names[at]], [*gaps, gap]
        if _CLEAR * gaps[-1] < gaps[0]:
            why = "the solution has nothing for that" if absent else "does the solution ignore that?"
            return [f"it would be right with the initial values of {listed(ignored)}: {why}"]
    return [f"the solution has nothing for {listed([call.names[at] for at in absent])}"] if absent else []


def require_updates(exam: Examination, stage: Stage) -> None:
    """Of what the task's forward updates, and the solution was not found to hold."""
    problem = exam.problem
    for at in problem.updated:
        name, subject, (layer, leaf) = (
            problem.call.names[at],
            problem.after_the_call(at),
            problem.layer_of(at),
        )
        if at in stage.written or exam.options.waives(name):
            continue
        if IDLE_COUNT and leaf == "num_batches_tracked" and getattr(layer, "momentum", None) is not None:
            exam.excuse("output", subject, IDLE_COUNT, f"the solution keeps no {name}, which nothing reads")
        elif at in exam.pairing.obstacles or exam.pairing.unexplained:
            exam.ledger.explain(subject, "nothing in the solution was recognised as that")
        else:
            headline = f"the task updates {name}, and the solution does not keep it"
            exam.fail(stage, "output", Failure(headline, [f"if nothing reads it, {waive_it(name)}"]))


def check_eval_mode(exam: Examination, before: RemoteSolution, wrt: Sequence[int]) -> None:
    """After one step of training, as it comes in use. `before` is left in eval mode."""
    start, outcome = before.example.with_wrt(()), exam.result.checks["values"]
    try:
        state = {at: new for at, new in exam.problem.effects_on(start).written.items() if at in start.pinned}
        call = with_values(start, state)
        binding = exam.binding(exam.problem.effects_on(call, evaluating=True))
        before.ask(Solution.enter_eval_mode, start, state, binding, on=start)
    except UsageError as error:
        outcome.not_checked["eval"] = str(error)
    except RAISED as error:
        outcome.refused["eval"] = str(error)
    else:
        remote = RemoteSolution(before.connection, call, before.rebuilt)
        remote.may_refuse = True
        stage = exam.stage(remote, binding, wrt and gradients.reach(remote, wrt).positions, evaluating=True)
        exam.ask(stage, {"eval": values.with_and_without_grad([Trial(stage.task.call, "in eval mode")])})
