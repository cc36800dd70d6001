"""Arguments and buffers that change only on some variants, as those of a clip or a running maximum do."""

from harness.adapters.torch.effects import effects_of
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.pair import Pair
from harness.model.call import Call
from harness.oracles.torch_modes import op_name
from harness.variants.arguments import plain_arguments

_READING = ("_local_scalar_dense", "is_nonzero", "equal")


class LateWrites:
    """Looks at each variant. `calls` are those on which a side changes something for the first time."""

    def __init__(self, sides: Pair) -> None:
        self.calls: list[Call] = []
        self._example = sides.call
        self._known: dict[FlatFunction, set[str] | None] = {}
        if sides.theirs is None:
            return
        has_buffers = any(held.role == "buffer" for held, *_ in sides.theirs.fn.loans.values())
        branches = any(op_name(op) in _READING for op in sides.theirs.trace.ops)
        has_flags = any(type(value) is bool for value in plain_arguments(sides.call).values())
        # A write of the function's alone into an input is a failure already.
        watched = [sides.theirs.fn] * (has_buffers or branches or has_flags) + [sides.ours.fn] * has_buffers
        self._known = dict.fromkeys(watched)

    def __call__(self, call: Call) -> None:
        for fn, known in self._known.items():
            known = _changes(fn, self._example) if known is None else known
            self._known[fn] = known | _changes(fn, call)
            if self._known[fn] != known:
                self.calls.append(call)


def _changes(fn: FlatFunction, call: Call) -> set[str]:
    effects = effects_of(fn, call)
    return {*effects.written, *effects.rebound}
