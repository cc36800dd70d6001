"""Other values for a task's inputs. A task draws them from a narrow range, which a solution must not assume.

The `values` check keeps to the range that the example shows. These keep only its structure, such as a
triangle of zeros, rows that sum to 1, or labels of -1 and 1.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from harness.backends.torch import TorchBackend
from harness.backends.torch_arrays import to_array
from harness.backends.torch_devices import OnHost
from harness.frontends.functions import numbers_in
from harness.frontends.task_files.problem import Problem
from harness.frontends.task_files.remote import RemoteSolution
from harness.inputs.contract import contract_of
from harness.inputs.traits import Normalised, Range, has
from harness.judge.elements import same_bits
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.errors import listed
from harness.model.finding import Policy, Sample

_CHANGES: list[tuple[str, str, Callable[[Array], Array]]] = [
    ("signed", "centred on zero", lambda x: _standard(x)),
    ("signed", "negated", np.negative),
    ("wide", "spread to about +-10", lambda x: 10 * _standard(x)),
    ("wide", "spread to a few hundred", lambda x: 200 * _standard(x)),
    ("wide", "spread to tens of thousands", lambda x: 1e4 * _standard(x)),
]
VARIANTS = ("redrawn", "signed", "wide", "in-place", "trained", "eval")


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
        for group in [free, *([[at] for at in free] if free[1:] else [])]:
            if (changed := contract.edited(call, group, change)) and has_value(problem.reference(), changed):
                moved = [call.names[at] for at in group if changed.arrays[at] is not call.arrays[at]]
                detail = f"with {' and '.join(moved)} {words}"
                yield Sample(
                    "values", changed, None, variant, detail, replace(policy, extreme=variant == "wide")
                )
                if group is free:
                    break


def outputs_on_host(reference: Callable[..., Any], call: Call) -> list[Array]:
    """On a GPU, an input out of range would be a device-side assert."""
    backend, host = TorchBackend(), replace(call, device="cpu", wrt=(), mutates=())
    with nullcontext() if call.device == "cpu" else OnHost(), torch.no_grad():
        outputs = numbers_in(backend.apply(reference, host, backend.tensors(host)))
        return [widen(to_array(each)) for each in outputs]


def has_value(reference: Callable[..., Any], call: Call) -> bool:
    try:
        return all(np.isfinite(each).all() for each in outputs_on_host(reference, call))
    except Exception:
        return False


def with_and_without_grad(sample: Sample) -> Iterator[Sample]:
    """Without grad, a solution may take another path."""
    yield sample
    if sample.call.wrt:
        yield replace(sample, call=sample.call.with_wrt(()), detail=f"{sample.detail}, without grad")


def of_inputs(problem: Problem, call: Call) -> Iterator[Sample]:
    reusable = None
    for sample in samples(problem, call):
        yield from with_and_without_grad(sample)
        pairs = list(zip(sample.call.arrays, call.arrays))
        fits = all(new.shape == old.shape for new, old in pairs)
        if reusable is None and fits and not all(np.array_equal(*pair) for pair in pairs):
            reusable = sample
    if reusable:
        detail = "after the same tensors were given new values"
        yield replace(reusable, call=reusable.call.with_wrt(()), variant="in-place", detail=detail)


def as_far_as_possible(remote: RemoteSolution) -> Iterator[Sample]:
    """The variants that it turned away, less their changes to what only its constructor can change."""
    example = remote.example
    for sample in [each for each in remote.turned_away if each.check == "values"]:
        call = sample.call
        for at in remote.fixed_in(call):
            call = call.with_array(at, example.arrays[at])
        if moved := [
            name for name, *pair in zip(call.names, call.arrays, example.arrays) if not same_bits(*pair)
        ]:
            yield replace(sample, call=call, detail=f"with other values for {listed(moved)}")
