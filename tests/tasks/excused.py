"""For each allowance of `harness check`: a sound solution that needs it, and a wrong one."""

from pathlib import Path
from tempfile import TemporaryDirectory

from harness.task_files.judging import judge
from harness.task_files.options import Options
from tests.judge.kernels import needs
from tests.tasks.files import solution, task

# In float32 its gradient is off by the given share, as that of a stock kernel with a long sum may be.
INEXACT = """
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * (1 + %s * (g.dtype == torch.float32))
"""


def inexact_pair(of_task, of_solution):
    return task("Double.apply(x)") + INEXACT % of_task, solution(
        "Double.apply(x)", before=INEXACT % of_solution
    )


def judged(task_text, solution_text):
    with TemporaryDirectory() as folder:
        paths = Path(folder, "task.py"), Path(folder, "solution.py")
        for path, text in zip(paths, (task_text, solution_text)):
            path.write_text(text)
        verdict = judge(*paths, Options(device="cpu", skip=["signed", "wide"]))
    assert verdict.status == verdict.result.status, verdict.message
    return verdict.result


@needs("inexact-task")
def gradient_as_inexact_as_the_tasks(wrong):
    return judged(*inexact_pair(1e-3, 1e-2 if wrong else 2e-3))


@needs("idle-count")
def batch_norm_without_a_count(wrong):
    # Without a momentum the count is the weight of the mean, and so it is read.
    init = f"self.bn = nn.BatchNorm1d(width, momentum={None if wrong else 0.1})"
    forward = (
        "F.batch_norm(x, self.bn.running_mean, self.bn.running_var, *self.bn.parameters(), self.training)"
    )
    uncounted = solution(forward, f"{init}; del self.bn.num_batches_tracked")
    return judged(task("self.bn(x)", init, batch=8, width=6), uncounted)
