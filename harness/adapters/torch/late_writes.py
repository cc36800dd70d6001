"""Arguments and buffers that change only on some variants, as those of a clip or a running maximum do."""

from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.pair import Pair
from harness.adapters.torch.probe import effects_of
from harness.model.call import Call
from harness.variants.arguments import plain_arguments

_READING = ("_local_scalar_dense", "is_nonzero", "equal")


class LateWrites:
    """Looks at each variant. `calls` are those on which a side changes something for the first time."""

    def __init__(self, pair: Pair) -> None:
        self.calls: list[Call] = []
        self._example = pair.call
        self._known: dict[FlatFunction, set[str] | None] = {}
        if pair.reference is None:
            return
        has_buffers = any(
            captured.role == "buffer" for captured, *_ in pair.reference.fn.substitutions.values()
        )
        branches = not pair.reference.log.names.isdisjoint(_READING)
        has_flags = any(type(value) is bool for value in plain_arguments(pair.call).values())
        # A write of the function's alone into an input is a failure already.
        watched = [pair.reference.fn] * (has_buffers or branches or has_flags) + [
            pair.candidate.fn
        ] * has_buffers
        self._known = dict.fromkeys(watched)

    def __call__(self, call: Call) -> None:
        for fn, known in self._known.items():
            known = _changes(fn, self._example) if known is None else known
            self._known[fn] = known | _changes(fn, call)
            if self._known[fn] != known:
                self.calls.append(call)


def _changes(fn: FlatFunction, call: Call) -> set[str]:
    return set(effects_of(fn, call).changed)
