"""Results that a module leaves in plain attributes, such as an auxiliary loss."""

from collections import defaultdict

from harness.adapters.randomness import random_state_kept
from harness.adapters.torch.captures import CapturedTensor, Captures
from harness.adapters.torch.flat_function import FlatFunction
from harness.model.call import Call
from harness.oracles.native_run import NativeRun


def with_stored_results(
    candidate: FlatFunction, reference: FlatFunction, call: Call
) -> tuple[FlatFunction, FlatFunction, list[str]]:
    """Both sides, with what each stores under one name as further outputs; and what is left unpaired."""
    expected = _stored(reference, call) if reference.modules else {}
    found = _stored(candidate, call) if expected else {}
    shared = [name for name, each in expected.items() if _shapes(each) == _shapes(found.get(name, []))]
    candidate, reference = (
        fn.replace(stored=[captured for name in shared for captured in stored[name]])
        for fn, stored in ((candidate, found), (reference, expected))
    )
    return candidate, reference, [name for name in expected if name not in shared]


def _shapes(stored: list[CapturedTensor]) -> list[tuple[int, ...]]:
    return [tuple(captured.tensor.shape) for captured in stored]


def _stored(fn: FlatFunction, call: Call) -> dict[str, list[CapturedTensor]]:
    """By attribute name, the public tensors that every call replaces. A cache is filled only once."""
    stored: dict[str, list[CapturedTensor]] = defaultdict(list)
    with fn.caches.watched() as watch, random_state_kept([call.device]):
        watch.forgets = True
        after = Captures(fn.fn).tensors
        for _ in range(2):
            before = {id(captured.tensor): captured for captured in after}
            if NativeRun(fn.replace(forgets=False), call.with_wrt(())).run().error:
                return {}
            after = Captures(fn.fn).tensors
            if not (new := [captured for captured in after if id(captured.tensor) not in before]):
                break
        for captured in new:
            name = captured.name.rpartition(".")[2]
            if name.isidentifier() and not name.startswith("_") and captured.role != "buffer":
                stored[name].append(captured)
    return stored
