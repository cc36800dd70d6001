"""Other values for a task's inputs. A task draws them from a narrow range, which a solution must not assume.

The `values` check keeps to the range that the example shows. These keep only its structure, such as a
triangle of zeros, rows that sum to 1, or labels of -1 and 1.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from harness.backends.torch_arrays import to_array
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.errors import UsageError
from harness.model.finding import Policy
from harness.task_files.problem import Problem, is_close
from harness.variants.contract import Contract, contract_of
from harness.variants.integers import Consecutive, Partition, Permutation
from harness.variants.roles import roles_of
from harness.variants.traits import Normalised, Range, has
from harness.variants.variant import Trial, Variant

_DOCS = {
    "redrawn": "`get_inputs()` under another seed.",
    "signed": "Inputs are centred on zero, and negated. So are integers that the task only computes with.",
    "wide": "Inputs are spread to about 10, 200 and 10,000.",
    "in-place": "The same tensors are given new values.",
    "trained": "Parameters and buffers get other values, also on `redrawn`, `signed` and `wide` inputs.",
    "eval": "Both models go into eval mode, after one call in training mode.",
}
# Their trials come from the task's file, so they are handed to the loop and not made from a Comparison.
VARIANTS = {
    name: Variant(
        name, lambda _: (), Policy(extreme=name == "wide", forward_may_refuse=name == "eval"), doc=doc
    )
    for name, doc in _DOCS.items()
}
Changes = Mapping[str, Callable[[Array], Array]]
_SIGNED: Changes = {"centred on zero": lambda x: _standard(x), "negated": np.negative}
_SIGNED_INTEGERS: Changes = {"centred on zero": lambda x: x - int(np.median(x)), "negated": np.negative}
_WIDE: Changes = {
    "spread to about +-10": lambda x: 10 * _standard(x),
    "spread to a few hundred": lambda x: 200 * _standard(x),
}
_HUGE: Changes = {"spread to tens of thousands": lambda x: 1e4 * _standard(x)}
# A float64 result moves by less than this share if only its rounding has changed.
_NOISE = 1e-11


def _standard(x: Array) -> Array:
    """Zeros stay. The other elements get mean 0 and variance 1, if they differ."""
    others = x[(x != 0) & np.isfinite(x)]
    return np.where(x != 0, (x - others.mean()) / others.std(), 0) if others.size and others.std() else x


def of_inputs(problem: Problem, task: Task) -> dict[str, Iterable[Trial]]:
    """By variant, the trials for which the task's model has a finite value."""
    call, contract = task.call, contract_of(problem.call)
    free = [at for at, array in enumerate(call.arrays) if at not in call.pinned and dtype_of(array).inexact]
    for at in free:
        if not has(contract.traits[at], Normalised):
            contract = contract.without(at, Range)

    def edited(positions: list[int], changes: Changes) -> Iterator[Trial]:
        for words, change in changes.items():
            # All at once. Failing that, one at a time, as a loss's target has a narrow domain.
            for group in [positions, *([[at] for at in positions] if positions[1:] else [])]:
                if (changed := contract.edited(call, group, change)) and problem.has_value(changed):
                    moved = [call.names[at] for at in group if changed.arrays[at] is not call.arrays[at]]
                    yield Trial(changed, f"with {' and '.join(moved)} {words}")
                    if group is positions:
                        break

    # In half precision, the squares of huge values overflow.
    narrow = any(dtype_of(call.arrays[at]).largest < 1e30 for at in free)
    return {
        "redrawn": [Trial(problem.redrawn(call), "with other inputs from get_inputs()")],
        "signed": itertools.chain(
            edited(free, _SIGNED), edited(_integer_data(task, contract), _SIGNED_INTEGERS)
        ),
        "wide": edited(free, _WIDE if narrow else {**_WIDE, **_HUGE}),
    }


def other_calls(problem: Problem, task: Task) -> Iterator[Call]:
    return (trial.call for trials in of_inputs(problem, task).values() for trial in trials if trial.call)


def _integer_data(task: Task, contract: Contract) -> list[int]:
    """Signed integers that the task only computes with. Masks, sizes and positions are never negative."""
    return [
        at
        for at, role in roles_of(task).items()
        if role.is_data and (array := task.call.arrays[at]).dtype.kind == "i"
        if array.size > 1 and not np.isin(array, (0, 1)).all()
        if not has(contract.traits[at], Partition, Consecutive, Permutation)
    ]


def with_and_without_grad(trials: Iterable[Trial]) -> Iterator[Trial]:
    """Without grad, a solution may take another path."""
    for trial in trials:
        yield trial
        if trial.call and trial.call.wrt:
            yield Trial(trial.call.with_wrt(()), f"{trial.detail}, without grad")


def require_meaning(problem: Problem, states: Sequence[Call]) -> None:
    """Raises UsageError if the task's output is zero or constant with the parameters of each of `states`."""
    task = problem.against_itself(problem.call.mutates)

    def exact(call: Call) -> list[Array]:
        outputs = task.oracle.evaluate(call.with_wrt(()), list(map(widen, call.arrays))).outputs
        return [to_array(output) * 1.0 for output in outputs]

    for call in states:
        first, is_zero, is_constant = exact(call), True, True
        for other in itertools.chain([call], other_calls(problem, replace(task, call=call))):
            outputs = first if other is call else exact(other)
            is_zero = is_zero and all(map(_is_zero, outputs, problem.outputs(other, call.mutates)))
            is_constant = is_constant and all(is_close(*pair, _NOISE) for pair in zip(outputs, first))
            if not (is_zero or is_constant):
                return
    why = "is zero" if is_zero else "does not depend on its inputs"
    raise UsageError(f"the task proves nothing: the output of the Model of {problem.path} {why}")


def _is_zero(exact: Array, rounded: Array) -> bool:
    """What is left of terms that cancel is far smaller in float64 than in the task's own dtype."""
    return bool(np.abs(exact).max(initial=0) <= 1e-6 * np.abs(rounded - exact).max(initial=0))
