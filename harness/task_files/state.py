"""The solution's parameters and buffers: other values for them, their updates, and eval mode."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from harness.model.errors import UsageError, listed
from harness.model.finding import Finding, Policy, Sample
from harness.model.obligations import Ledger
from harness.task_files import gradients, soundness, values
from harness.task_files.examination import Examination
from harness.task_files.options import as_flags
from harness.task_files.pairing import Pairing, distance
from harness.task_files.problem import Problem
from harness.task_files.remote import RemoteSolution
from harness.task_files.serving import Raised
from harness.task_files.soundness import Habits
from harness.task_files.trials import Trial, Trials

# A guess at the cause must come this many times nearer to the solution's values than the task does.
_CLEAR = 30.0


@dataclass(frozen=True)
class StateChecks:
    exam: Examination
    problem: Problem
    habits: Habits
    pairing: Pairing

    def _written(self) -> list[int]:
        return [at for at in self.habits.written if not self.exam.options.waives(self.problem.call.names[at])]

    def list_obligations(self) -> None:
        ledger, pairing, names = self.exam.ledger, self.pairing, self.problem.call.names
        for at in self._written():
            subject = self.problem.after_the_call(at)
            ledger.require(subject, subject, f"waive it with {as_flags([names[at]])}")
        for at in () if "trained" in self.exam.options.skip else (*pairing.varied, *pairing.obstacles):
            why = pairing.obstacles.get(at, "that variant could not be judged")
            ledger.require(at, f"other values for {names[at]}", "waive it with --skip trained", why)

    def check_trained(self, trial: Trial) -> None:
        exam, varied, call = self.exam, self.pairing.varied, trial.task.call
        detail = f"with other values for {listed([call.names[at] for at in varied])}"
        first = Sample("values", call, None, "trained", detail, Policy(forward_may_refuse=False))
        if not (varied and exam.ask(trial, values.with_and_without_grad(first), self._hints)):
            return
        # A gate of zero may have hidden a whole branch from every variant so far.
        others = values.samples(self.problem, trial.task)
        exam.ask(trial, (replace(sample, detail=f"{sample.detail}, and {detail}") for sample in others))
        for at in varied:
            exam.ledger.meet(at)
            if at in trial.written:
                exam.ledger.meet(self.problem.after_the_call(at))

    def _hints(self, finding: Finding) -> list[str]:
        names, absent = self.problem.call.names, self.pairing.absent
        if ignored := [names[at] for at in self._ignored(finding)]:
            why = "the solution has nothing for that" if absent else "does the solution ignore that?"
            return [f"it would be right with the initial values of {listed(ignored)}: {why}"]
        return [f"the solution has nothing for {listed([names[at] for at in absent])}"] if absent else []

    def _ignored(self, finding: Finding) -> Iterator[int]:
        """Those that, put back as they were built, make the task give what the solution gave."""
        call, first = finding.sample.call, finding.mismatches[:1]
        if not (first and first[0].kind == "output" and first[0].position < len(self.habits.labels)):
            return
        found: list[int] = []
        gaps = [distance([first[0].actual], [first[0].expected])]
        for at in self.pairing.varied:
            other = call.with_array(at, self.problem.call.arrays[at])
            output = values.outputs_on_host(self.problem.reference(), other)[first[0].position]
            if (gap := distance([first[0].actual], [output])) < 0.99 * gaps[-1]:
                call, found, gaps = other, [*found, at], [*gaps, gap]
        yield from found if _CLEAR * gaps[-1] < gaps[0] else ()

    def require_updates(self, trial: Trial) -> None:
        """Of what the task's forward updates, and the solution was not found to hold."""
        exam, pairing = self.exam, self.pairing
        for at in (at for at in self._written() if at not in trial.written):
            name, subject = self.problem.call.names[at], self.problem.after_the_call(at)
            if self.problem.is_idle_count(at):
                exam.ledger.meet(subject)
                exam.verdict.notes.append(f"the solution keeps no {name}, which nothing reads")
            elif at in pairing.obstacles or pairing.unexplained:
                exam.ledger.explain(subject, "nothing in the solution was recognised as that")
            else:
                waiver = f"if nothing reads it, waive it with {as_flags([name])}"
                exam.fail(
                    trial, "output", f"the task updates {name}, and the solution does not keep it\n  {waiver}"
                )

    def check_eval_mode(self, trials: Trials, before: RemoteSolution, wrt: Sequence[int]) -> None:
        """After one step of training, as it comes in use. `before` is left in eval mode."""
        exam, start = self.exam, before.example.with_wrt(())
        try:
            step = soundness.habits(self.problem, start)
            state = {at: step.written[at] for at in step.state(start)}
            call = start.with_arrays([state.get(at, array) for at, array in enumerate(start.arrays)])
            binding = trials.binding(
                soundness.habits(self.problem, call, evaluating=True), self.pairing.places
            )
        except UsageError as error:
            exam.result.checks["values"].not_checked["eval"] = str(error)
            return
        if isinstance(raised := before.ask("evaluate", before.as_sent(start), state, binding), Raised):
            exam.result.checks["values"].refused["eval"] = raised.error
            return
        remote = RemoteSolution(before.connection, call, before.rebuilt)
        remote.may_refuse = True
        wrt = gradients.reach(remote, wrt).positions if wrt else ()
        trial = trials.trial(remote, binding, wrt, Ledger(), evaluating=True)
        exam.ask(
            trial,
            values.with_and_without_grad(Sample("values", trial.task.call, None, "eval", "in eval mode")),
        )
