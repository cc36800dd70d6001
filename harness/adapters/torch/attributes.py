"""Results that a module leaves in plain attributes, such as an auxiliary loss."""

from collections import defaultdict
from contextlib import suppress

from harness.adapters.randomness import random_state_kept
from harness.adapters.torch.captures import CapturedTensor, Captures
from harness.adapters.torch.flat_function import FlatFunction, own_tensors
from harness.model.call import Call


def with_stored_results(
    ours: FlatFunction, theirs: FlatFunction, call: Call
) -> tuple[FlatFunction, FlatFunction, list[str]]:
    """Both sides, with what each stores under one name as further outputs; and what is left unpaired."""
    expected = _stored(theirs, call) if theirs.modules else {}
    found = _stored(ours, call) if expected else {}
    shared = [name for name, each in expected.items() if _shapes(each) == _shapes(found.get(name, []))]
    ours, theirs = (
        fn.replace(stored=[held for name in shared for held in stored[name]])
        for fn, stored in ((ours, found), (theirs, expected))
    )
    return ours, theirs, [name for name in expected if name not in shared]


def _shapes(stored: list[CapturedTensor]) -> list[tuple[int, ...]]:
    return [tuple(held.tensor.shape) for held in stored]


def _stored(fn: FlatFunction, call: Call) -> dict[str, list[CapturedTensor]]:
    """By attribute name, the public tensors that every call replaces. A cache is filled only once."""
    stored: dict[str, list[CapturedTensor]] = defaultdict(list)
    with suppress(Exception), fn.caches.watched() as watch, random_state_kept([call.device]):
        watch.forgets = True
        after = Captures(fn.fn).tensors
        for _ in range(2):
            before = {id(held.tensor): held for held in after}
            call.apply(fn.replace(forgets=False, eager=True), own_tensors(call.with_wrt(())))
            after = Captures(fn.fn).tensors
            if not (new := [held for held in after if id(held.tensor) not in before]):
                break
        for held in new:
            name = held.name.rpartition(".")[2]
            if name.isidentifier() and not name.startswith("_") and held.role != "buffer":
                stored[name].append(held)
    return stored
