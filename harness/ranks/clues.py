"""Which ranks a failure is on, and the mistakes of parallel code that the evidence shows."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch.distributed.tensor import Partial, Replicate, Shard

from harness import engine
from harness.adapters.torch.backend import UsersFunction
from harness.adapters.torch.flat_function import FlatFunction
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.model.errors import UsageError
from harness.model.finding import Finding, Mismatch
from harness.model.layouts import copy_with_layout
from harness.ranks import shares
from harness.ranks.errors import ranks_in_words
from harness.ranks.session import Joined, Session

# A guess must come this many times nearer to the values than the reference does.
_CLEAR = 10.0


def rank_clues(session: Session, fn: Any, finding: Finding) -> list[str]:
    """The ranks that are wrong, and then perhaps why."""
    if not finding.mismatches:
        return []
    mismatch, clues = finding.mismatches[0], []
    # If the ranks raise or do not fit on these extra runs, the failure stands without its clue.
    with suppress(RuntimeError, UsageError), engine.session(UsersFunction(), finding.sample.call.device):
        outputs, gradients = _rerun(session, fn, finding.sample.call, finding.sample.cotangents)
        candidates = {"output": outputs, "gradient": gradients}.get(mismatch.kind, [])
        joined = next((joined for joined in candidates if _is(joined, mismatch)), None)
        if joined is None:
            return _where_unrepeated(session, candidates, mismatch)
        clues.append(_where(joined, mismatch, session.size))
        if session.size > 1:
            cause = _unreduced(joined, mismatch) or _factor(joined, mismatch) or _misplaced(joined, mismatch)
            if cause is None and mismatch.kind == "gradient":
                cause = _never_crosses(session, fn, finding, outputs, joined)
            clues += [cause] if cause else []
    return clues


def _rerun(
    session: Session, fn: Any, call: Call, cotangents: Any = None, muted: Sequence[int] = ()
) -> tuple[list[Joined], list[Joined]]:
    outputs: list[Joined] = []
    gradients: list[Joined] = []
    try:
        session.log, session.muted = outputs, muted
        own = call.with_arrays([copy_with_layout(array) for array in call.arrays])
        run = UsersFunction().forward(FlatFunction(fn, call), own)
        session.log = gradients
        if cotangents is not None and run.pullback is not None:
            run.pullback(cotangents)
    finally:
        session.log, session.muted = None, ()
    return outputs, gradients


def _is(joined: Joined, mismatch: Mismatch) -> bool:
    whole = joined.whole
    return whole.shape == mismatch.actual.shape and not _outside(whole, mismatch.actual, mismatch.bound)


def _outside(values: Array, wanted: Array, bound: Array) -> bool:
    return not np.isclose(widen(np.asarray(values)), wanted, rtol=0, atol=bound, equal_nan=True).all()


def _explains(values: Array, guess: Array, rival: Array, bound: Array) -> bool:
    """Whether the values are the guess, and plainly not what the `rival` says."""
    if values.shape != guess.shape or not np.any(guess) or _outside(values, guess, bound):
        return False
    values = widen(np.asarray(values)) * 1.0
    return bool(np.abs(values - rival).max() > _CLEAR * np.abs(values - guess).max())


def _replicas_differ(joined: Joined, mismatch: Mismatch) -> bool:
    return any(_outside(part, mismatch.actual, 2 * mismatch.bound) for part in joined.parts)


def _shards(joined: Joined, array: Array) -> list[Array]:
    axis = joined.placement.dim  # type: ignore[attr-defined]
    return shares.cut(array, axis, [p.shape[axis] for p in joined.parts])


def _where(joined: Joined, mismatch: Mismatch, size: int) -> str:
    placement = shares.describe(joined.placement)
    if isinstance(joined.placement, Partial):
        reduction = "mean" if shares.is_average(joined.placement) else "sum"
        return f"in the {reduction} over all {size} ranks ({placement})"
    if isinstance(joined.placement, Shard):
        wrong = [bool(shard.any()) for shard in _shards(joined, mismatch.wrong)]
    else:
        # Only where the judge objected: elsewhere it may have let a tie through.
        bound = np.where(mismatch.wrong, mismatch.bound, np.finfo(float).max)
        wrong = [_outside(part, mismatch.expected, bound) for part in joined.parts]
        if _replicas_differ(joined, mismatch):
            placement += ", but the replicas differ"
    return f"on {ranks_in_words(np.flatnonzero(wrong))} of {size} ({placement})"


def _where_unrepeated(session: Session, candidates: Sequence[Joined], mismatch: Mismatch) -> list[str]:
    """For values that a plain run does not give again: a second backward's, say, or a missing gradient."""
    joined = next((joined for joined in candidates if joined.name == mismatch.subject), None)
    if joined is None:
        lost = mismatch.kind == "gradient" and not mismatch.actual.any()
        return [f"on {ranks_in_words(range(session.size))} of {session.size}"] if lost else []
    if isinstance(joined.placement, Replicate):
        return [f"on rank {session.replica} of {session.size}, and perhaps on others"]
    return [_where(joined, mismatch, session.size)] if joined.whole.shape == mismatch.actual.shape else []


def _unreduced(joined: Joined, mismatch: Mismatch) -> str | None:
    if not isinstance(joined.placement, Replicate) or not _replicas_differ(joined, mismatch):
        return None
    total, size = np.sum([widen(part) for part in joined.parts], axis=0), len(joined.parts)
    for word, op, reduced in (("sum", "sum", total), ("mean", "avg", total / size)):
        if _explains(np.asarray(reduced), mismatch.expected, mismatch.actual, size * mismatch.bound):
            return (
                f"each rank has only its own share: their {word} is right. Is an all_reduce missing? "
                f'If it comes later, declare Partial("{op}")'
            )
    return None


def _factor(joined: Joined, mismatch: Mismatch) -> str | None:
    size, actual, expected = len(joined.parts), mismatch.actual, mismatch.expected
    if _explains(actual, size * expected, expected, size * mismatch.bound):
        return (
            f"too large by the world size, {size}: is something that every rank has in full summed over them?"
        )
    if _explains(actual, expected / size, expected, mismatch.bound):
        return f"too small by the world size, {size}: is a mean taken over the ranks where a sum is due?"
    return None


def _misplaced(joined: Joined, mismatch: Mismatch) -> str | None:
    if not isinstance(joined.placement, Shard):
        return None
    actual, expected, bound, wrong = (
        _shards(joined, np.broadcast_to(array, joined.whole.shape))
        for array in (mismatch.actual, mismatch.expected, mismatch.bound, mismatch.wrong)
    )
    found = []
    for rank in (rank for rank, shard in enumerate(wrong) if shard.any()):
        owners = (
            other
            for other in range(len(actual))
            if other != rank and _explains(actual[rank], expected[other], expected[rank], bound[other])
        )
        if (owner := next(owners, None)) is None:
            return None
        found.append(f"rank {rank} has rank {owner}'s")
    return f"it is another rank's slice: {', '.join(found)}"


def _never_crosses(
    session: Session, fn: Any, finding: Finding, outputs: Sequence[Joined], gradient: Joined
) -> str | None:
    """Whether the others' outputs depend on rank 0's shard, while their cotangents never reach it."""
    # A replicated output's cotangent is whole on every rank, so nothing need cross.
    replicated = any(output.tracked and isinstance(output.placement, Replicate) for output in outputs)
    if replicated or not isinstance(gradient.placement, Shard):
        return None
    call, position = finding.sample.call, finding.mismatches[0].position
    _, gradients = _rerun(session, fn, call, finding.sample.cotangents, muted=[0])
    again = next((joined for joined in gradients if joined.name == gradient.name), None)
    if again is None or again.parts[0].any():
        return None
    moved = widen(call.arrays[position], copy=True)
    shard = _shards(gradient, moved)[0]
    shard *= np.random.default_rng(0).uniform(0.25, 1.0, shard.shape)
    moved = round_to(moved, dtype_of(call.arrays[position]))
    others, _ = _rerun(session, fn, call.with_array(position, moved))
    if not any(
        before.tracked and shares.apart(old, new)
        for before, after in zip(outputs, others)
        for old, new in zip(before.parts[1:], after.parts[1:])
    ):
        return None
    return (
        "a rank gets only its own share: the others' outputs depend on its shard, but their cotangents never "
        "reach it. Does a gather's backward slice without summing, or does autograd not see a collective?"
    )
