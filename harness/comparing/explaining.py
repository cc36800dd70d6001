"""A parting in words: the step, the parameter, the module, and what the difference looks like."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from harness.backends.torch_arrays import dtype_name
from harness.comparing import evidence
from harness.comparing.findings import Judged, Pair, Parting
from harness.comparing.following import Follower
from harness.comparing.inventory import Part
from harness.comparing.pairing import paired_modules
from harness.comparing.recording import Recording
from harness.failures.locating import Locator
from harness.failures.patterns import value_pattern
from harness.judge.taped import Compared, array_of
from harness.judge.verdicts import worst_element
from harness.model.dtypes import Array, widen
from harness.model.errors import listed
from harness.model.failure import Failure

_NO_MODULE = (
    "every module's output and its gradient agree: look at how gradients are summed, scaled or clipped"
)


def explain(
    follower: Follower, recording: Recording, traced: Callable[[], Recording | None]
) -> Failure | None:
    """None if the runs prove not to be comparable. `traced` runs the candidate again."""
    parting, seen = follower.findings.parting, follower.theirs.evidence
    assert parting
    # A gradient that was never in `.grad` shows only in its update.
    is_unseen = parting.kind == "update" and follower.tensors.is_unseen(parting.wrong[0].pair)
    kind = "gradient" if is_unseen else parting.kind
    # The error of a backward spreads to earlier layers, so the latest is the nearest to its cause.
    wrong = _latest_first(follower, parting.wrong) if kind == "gradient" else parting.wrong
    first, place, remarks = wrong[0], "", []
    if untied := next((x for x in parting.wrong[::-1] if x.pair.twins), None):
        first, place = untied, _tie(untied.pair)
    elif kind == "update":
        place = "the gradients agree, so the difference is in the optimizer, its settings or its schedule"
    elif kind in ("gradient", "value"):
        # Compiled code shows its batches only now.
        if again := traced():
            seen = replace(seen, batches=again.rounds[-1].evidence.batches)
        if why := evidence.incomparable(seen, follower.evidence):
            follower.findings.incomparable = f"at step {parting.step} {why}"
            return None
        remarks = evidence.remarks(seen, follower.evidence)
        if kind == "gradient":
            first = (suspects := _beyond_a_common_factor(wrong, parting))[0]
            is_trained = (
                first.pair.theirs.key in follower.theirs.gradients and first.pair.entry in follower.used
            )
            if again and (is_trained or is_unseen):
                place, first = _located(follower, again, parting, suspects)
    if others := [x.pair.name for x in wrong if x is not first]:
        remarks.append(f"also wrong: {listed(others)}")
    if any(x.name == first.pair.name and x.theirs.model != first.pair.theirs.model for x in follower.pairs):
        remarks.append(f"several models have that name; this is in model {first.pair.theirs.model + 1}")
    failure = _worded(follower, recording, parting, first)
    headline = f"step {parting.step}: {failure.headline}"
    return replace(failure, headline=headline, place=[place, *failure.place], remarks=remarks)


def _worded(follower: Follower, recording: Recording, parting: Parting, judged: Judged) -> Failure:
    pair, compared = judged
    if parting.kind == "stale":
        return Failure(f"{pair.name} is not copied from its master weights, so the model does not change")
    if compared is None:
        return Failure(f"{pair.name} differs from the reference's")
    if parting.kind == "lost":
        held = f"it is held in {dtype_name(pair.dtypes[0])} with no float32 copy"
        cause = f"{held}, and {judged.lost:.0%} of its elements did not move"
        return Failure(f"{compared.subject} is lost to rounding", place=[cause])
    mismatch = compared.mismatch()
    alias = "" if pair.name in pair.entry.names else f" ({pair.entry.names[0]})"
    return Failure(
        f"{compared.subject} differs from the reference's{alias}",
        [worst_element(mismatch)],
        place=[_looks(follower, recording, parting, judged)],
        extent=[f"{np.count_nonzero(mismatch.wrong)} of {mismatch.wrong.size} elements"],
    )


def _tie(pair: Pair) -> str:
    twin = pair.twins[0]
    if twin.entry is pair.entry:
        return f"{twin.name} and {pair.name} are tied in the reference, and are two tensors in the run"
    names = f"{twin.entry.names[0]} and {pair.entry.names[0]}"
    return f"{names} are tied in the run, and are two tensors in the reference"


def _latest_first(follower: Follower, wrong: list[Judged]) -> list[Judged]:
    """By module. A weight comes before its bias."""
    read: dict[tuple[int, str], int] = {}
    for pair, _ in wrong:
        read[pair.owner] = max(read.get(pair.owner, -1), follower.inventory.read.get(id(pair.entry.own), -1))
    return sorted(wrong, key=lambda x: -read[x.pair.owner])


def _located(
    follower: Follower, again: Recording, parting: Parting, wrong: list[Judged]
) -> tuple[str, Judged]:
    """A line that names the module, and the parameter that is nearest to it."""
    parts = follower.inventory.parts
    pairs = paired_modules(
        again.parts, parts.values(), {pair.entry.key: pair.theirs.key for pair in follower.pairs}
    )
    names: dict[Any, Part] = {module: pairs[part] for module, part in parts.items() if part in pairs}
    names |= {part: part for part in pairs.values()}
    points, recomputed = (
        [replace(at, value=at.value.load(), gradient=at.gradient and at.gradient.load()) for at in stored]
        for stored in (again.points, again.recomputed)
    )
    locator = Locator(follower.tape, follower.roundoff, follower.trace.points, points, names)
    # A wrong norm for clipping, or a stale gradient, is in every parameter and in no module.
    is_general = len(wrong) >= parting.among > 2
    owners = {part for part in again.parts for x in wrong if x.pair.owner == (part.model, part.name)}
    marks = [x.compared.mark for x in parting.wrong if x.compared]
    place = locator.place(marks, () if is_general else owners, recomputed)
    if place is None:
        is_after = locator.gradients_agreed and is_general and parting.kind == "gradient"
        return _NO_MODULE if is_after else "", wrong[0]
    if (part := names.get(place.module)) is None:
        return f"the runs first part outside the modules, as in the loss: {place.words}", wrong[0]
    held = [
        x for x in follower.findings.measures if x.step == parting.step and x.pair.theirs.key in part.keys
    ]
    # In half precision a difference may only grow past its bound well after its cause.
    if place.is_forward and any(x.stats.nonzero for x in held) and all(x.stats.wrong is None for x in held):
        return "", wrong[0]
    around = [x for x in again.parts if x.model == part.model and f"{part.name}.".startswith(f"{x.name}.")]
    around.sort(key=lambda module: -len(module.name))
    nearest = next((x for module in around for x in wrong if x.pair.theirs.key in module.keys), wrong[0])
    other = next((theirs.name for theirs, mine in pairs.items() if mine is part), part.name)
    kind = part.kind if other == part.name or not other else f"{part.kind}; the reference's {other}"
    return f"the runs first part in {part.name or 'the model'} ({kind}): {place.words}", nearest


def _beyond_a_common_factor(wrong: list[Judged], parting: Parting) -> list[Judged]:
    """Clipping makes one wrong gradient a factor on all. Those that are more than scaled are to blame."""
    tensors = [x.compared for x in wrong if x.compared]
    if len(wrong) < parting.among:
        return wrong
    factors = [_fit(x, [x.expected]) for x in tensors]
    scaled = sorted(float(factor[0]) for factor in factors if factor is not None)
    if not scaled:
        return wrong
    common = scaled[len(scaled) // 2] if 2 * len(scaled) > len(wrong) or factors[0] is None else factors[0][0]
    beyond = [x for x, own in zip(wrong, tensors) if not _is_close(own, common * own.expected, common)]
    return beyond or wrong


def _looks(follower: Follower, recording: Recording, parting: Parting, judged: Judged) -> str:
    pair, compared = judged
    key, theirs = pair.theirs.key, follower.theirs
    assert compared
    if parting.kind != "value" and not compared.actual.any():
        if key in theirs.frozen:
            return "it is frozen in the run"
        if key not in theirs.gradients and key not in theirs.unseen:
            return "it is not updated in the run: it is in no optimizer, or gets no gradient"
        return "it gets no gradient in the run" if theirs.gradients.get(key, 0) is None else "it is all zeros"
    if parting.kind != "value" and not compared.expected.any():
        return (
            "it is zero in the reference"
            if pair.entry in follower.used
            else "the reference does not train it"
        )
    if not np.isfinite(compared.actual).all():
        return "it is not finite"
    earlier = [past.gradients.get(key) for past in recording.rounds[: follower.round]]
    if parting.kind == "gradient" and (last := next(filter(None, earlier[::-1]), None)):
        terms = [compared.expected, array_of(last.load())]
        if _fit(compared, terms[:1]) is None and _fit(compared, terms) is not None:
            return "it is the reference's with the last step's gradient added: is a zero_grad missing?"
    if clue := value_pattern(replace(compared.mismatch(), subject="it")):
        return clue.text
    if (factor := _fit(compared, [compared.expected])) is not None and compared.expected.size > 1:
        return f"it is about {factor[0]:.3g} times what it should be"
    with np.errstate(all="ignore"):
        share = np.linalg.norm(compared.actual * 1.0 - compared.expected) / np.linalg.norm(
            compared.expected * 1.0
        )
    return (
        f"it is off by {100 * share:.2g}% of its norm" if share < 0.99 else "it is off by more than its norm"
    )


def _fit(compared: Compared, terms: list[Array]) -> Array | None:
    """The factors by which the terms add up to the candidate's tensor, if any do."""
    if not (np.isfinite(compared.actual).all() and compared.expected.dtype.kind == "f"):
        return None
    columns = np.stack([widen(term).reshape(-1) for term in terms], 1)
    factors = np.linalg.lstsq(columns.T @ columns, columns.T @ widen(compared.actual).reshape(-1))[0]
    fitted = (columns @ factors).reshape(compared.actual.shape)
    return factors if _is_close(compared, fitted, np.abs(factors).sum()) else None


def _is_close(compared: Compared, predicted: Array, factor: float) -> bool:
    return bool((np.abs(compared.actual - predicted) <= compared.limits() * max(abs(factor), 1)).all())
