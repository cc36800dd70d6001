"""`gradcheck`: the gradient against finite differences of the implementation's own forward."""

from harness.judge.comparison import Comparison
from harness.judge.finite_differences.confirmation import confirm, left_to_finer_dtype
from harness.model.result import Outcome


def run(comparison: Comparison) -> Outcome:
    if comparison.oracle.independent and (finer := left_to_finer_dtype(comparison)):
        return finer
    return comparison.once(confirm).outcome
