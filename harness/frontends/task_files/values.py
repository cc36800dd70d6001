"""Other values for a task's inputs. A task draws them from a narrow range, which a solution must not assume.

The `values` check keeps to the range that the example shows. These keep only its structure, such as a
triangle of zeros, rows that sum to 1, or labels of -1 and 1.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch

from harness.backends.torch import TorchBackend
from harness.backends.torch_arrays import to_array
from harness.backends.torch_devices import OnHost
from harness.frontends.task_files.problem import Problem
from harness.frontends.task_files.remote import RemoteSolution
from harness.inputs import rescaling, variants
from harness.inputs.contract import contract_of
from harness.inputs.traits import Normalised, Range, has, is_constant
from harness.judge.task import Task
from harness.judge.watching import watched
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome

_MOST_INPUTS = 4
_CHANGES: list[tuple[str, str, Callable[[Array], Array]]] = [
    ("signed", "centred on zero", lambda x: _standard(x)),
    ("signed", "negated", np.negative),
    ("wide", "spread to about +-10", lambda x: 10 * _standard(x)),
    ("wide", "spread to a few hundred", lambda x: 200 * _standard(x)),
    ("wide", "spread to tens of thousands", lambda x: 1e4 * _standard(x)),
]
VARIANTS = ("redrawn", "signed", "wide", "in-place", "trained")


def _standard(x: Array) -> Array:
    """Zeros stay. The other elements get mean 0 and variance 1, if they differ."""
    others = x[(x != 0) & np.isfinite(x)]
    return np.where(x != 0, (x - others.mean()) / others.std(), 0) if others.size and others.std() else x


def samples(problem: Problem, call: Call) -> Iterator[Sample]:
    """Those for which the task's model has a finite value."""
    policy = Policy(forward_may_refuse=False)
    yield Sample(
        "values", problem.redrawn(call, 1), None, "redrawn", "with other inputs from get_inputs()", policy
    )
    free = [at for at, each in enumerate(call.arrays) if at not in call.pinned and dtype_of(each).inexact]
    contract = contract_of(problem.call)
    for at in free:
        if not has(contract.traits[at], Normalised):
            contract = contract.without(at, Range)
    # In half precision, the squares of huge values overflow.
    narrow = any(dtype_of(call.arrays[at]).largest < 1e30 for at in free)
    for variant, words, change in _CHANGES[: -1 if narrow else None] if free else ():
        # All at once. Failing that, one at a time, as a loss's target has a narrower domain than its input.
        for group in [free, *([[at] for at in free[:_MOST_INPUTS]] if free[1:] else [])]:
            if (changed := contract.edited(call, group, change)) and _has_value(problem, changed):
                moved = [call.names[at] for at in group if changed.arrays[at] is not call.arrays[at]]
                detail = f"with {' and '.join(moved)} {words}"
                yield Sample(
                    "values", changed, None, variant, detail, replace(policy, extreme=variant == "wide")
                )
                if group is free:
                    break


def constant_parameters(problem: Problem) -> list[int]:
    """Such as a norm's weight of ones, which a solution may leave out and still be right at first."""
    call = problem.call
    return [
        at
        for at in call.pinned
        if at in call.wrt and call.arrays[at].size > 1 and is_constant(call.arrays[at])
    ]


def _trained(problem: Problem, call: Call) -> Iterator[Sample]:
    """A solution that gives a parameter a gradient is meant for training, which changes that parameter."""
    positions = [at for at in constant_parameters(problem) if at in call.wrt]
    changed = contract_of(problem.call).edited(call, positions, rescaling.unsettled)
    if changed and _has_value(problem, changed):
        detail = f"with other values for {', '.join(call.names[at] for at in positions[:_MOST_INPUTS])}"
        yield Sample("values", changed, None, "trained", detail, Policy(forward_may_refuse=False))


def outputs_on_host(problem: Problem, call: Call) -> list[Array]:
    """On a GPU, an input out of range would be a device-side assert."""
    backend, host = TorchBackend(), replace(call, device="cpu", wrt=(), mutates=())
    with nullcontext() if call.device == "cpu" else OnHost(), torch.no_grad():
        return [
            widen(to_array(each)) for each in backend.apply(problem.reference, host, backend.tensors(host))
        ]


def _has_value(problem: Problem, call: Call) -> bool:
    try:
        return all(np.isfinite(each).all() for each in outputs_on_host(problem, call))
    except Exception:
        return False


def check(problem: Problem, task: Task, remote: RemoteSolution) -> dict[str, Outcome]:
    """By variant, up to the first that fails."""
    outcomes = {}
    for sample in _in_each_mode(problem, task.call):
        if sample.variant in task.settings.skip:
            outcomes[sample.variant] = Outcome("skipped", "it is waived")
            continue
        remote.before = task.call.with_wrt(()) if sample.variant == "in-place" else None
        outcome = watched(remote, sample, variants.ask, task, sample)
        outcomes[f"{sample.variant} ({sample.detail})"] = outcome
        if outcome.status == "failed":
            break
    return outcomes


def _in_each_mode(problem: Problem, call: Call) -> Iterator[Sample]:
    """Each also runs without grad, where a solution may take another path."""
    reusable = None
    for sample in samples(problem, call):
        if call.wrt:
            yield sample
        detail = f"{sample.detail}, without grad" if call.wrt else sample.detail
        yield replace(sample, call=sample.call.with_wrt(()), detail=detail)
        pairs = list(zip(sample.call.arrays, call.arrays))
        fits = all(new.shape == old.shape for new, old in pairs)
        if reusable is None and fits and not all(np.array_equal(*pair) for pair in pairs):
            reusable = sample
    yield from _trained(problem, call)
    if reusable:
        detail = "after the same tensors were given new values"
        yield replace(reusable, call=reusable.call.with_wrt(()), variant="in-place", detail=detail)
