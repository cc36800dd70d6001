"""Other values for a task's inputs. A task draws them from a narrow range, which a solution must not assume.

The `values` check keeps to what the example shows. Here only the task's own model limits the inputs.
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
from harness.inputs import variants
from harness.judge.task import Task
from harness.judge.watching import watched
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome

_MOST_INPUTS = 4
_CHANGES: list[tuple[str, str, Callable[[Array], Array]]] = [
    ("signed", "centred on zero", lambda x: _standard(x)),
    ("signed", "negated", np.negative),
    ("wide", "spread to about +-10", lambda x: 10 * _standard(x)),
    ("wide", "spread to a few hundred", lambda x: 200 * _standard(x)),
]


def _standard(x: Array) -> Array:
    """Of mean 0 and variance 1, if the elements differ."""
    return np.asarray((x - x.mean()) / x.std() if x.std() else x)


def samples(problem: Problem, call: Call) -> Iterator[Sample]:
    """Those for which the task's model has a finite value."""
    policy = Policy(forward_may_refuse=False)
    yield Sample(
        "values", problem.redrawn(call, 1), None, "redrawn", "with other inputs from get_inputs()", policy
    )
    free = [at for at, each in enumerate(call.arrays) if at not in call.pinned and dtype_of(each).inexact]
    for variant, words, change in _CHANGES if free else ():
        # All at once. Failing that, one at a time, as a loss's target has a narrower domain than its input.
        for group in [free, *([[at] for at in free[:_MOST_INPUTS]] if free[1:] else [])]:
            arrays = [
                round_to(np.asarray(change(widen(each))), dtype_of(each)) if at in group else each
                for at, each in enumerate(call.arrays)
            ]
            if _has_value(problem, changed := call.with_arrays(arrays)):
                detail = f"with {call.names[group[0]] if len(group) == 1 else 'the inputs'} {words}"
                yield Sample(
                    "values", changed, None, variant, detail, replace(policy, extreme=variant == "wide")
                )
                if group is free:
                    break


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
        if sample.variant == "in-place":
            remote.before = task.call.with_wrt(())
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
    if reusable:
        detail = "after the same tensors were given new values"
        yield replace(reusable, call=reusable.call.with_wrt(()), variant="in-place", detail=detail)
