"""Numbers at the ends of their usual range and beyond it, where a function often takes another branch."""

import math
import re
from collections.abc import Iterator

from harness.checks.values.inputs import Inputs, value_variant
from harness.variants import excuses, ops_seen
from harness.variants.arguments import in_words, key_of, parameter_of, plain_arguments, with_arguments
from harness.variants.validity import runs_no_raw_kernel
from harness.variants.variant import EXTREME, Trial, Trials, always

# By a parameter's name. The step lies past most schedules, and is a multiple of most periods.
_FAR: dict[str, tuple[float, ...]] = {
    "^(step|iteration|global_step)$": (25_200, 1),
    "(interval|period|every|frequency)$": (1,),
    "^padding_idx$": (-1,),
    "momentum$": (0.0,),
    "(^lam|lambda_?|discount)$": (1.0,),
    "(^pad|padding|shifts?)$": (0,),
    "^(diagonal|shifts?)$": (-2,),
}
# A backward that reads the input's sign from the output is wrong if one of these is negative.
_FACTORS = re.compile("slope|alpha|scale|gain|weight|offset")
# An implicit gradient is right only once its iteration has converged.
_NO_COUNT = re.compile("^(dim|ax[ei]s)|iter|steps")
_MOST_CHANGES = 6


@value_variant("far-arguments", EXTREME, is_outside=always, excuses=[excuses.UNREAD_ARGUMENT])
def far_arguments(inputs: Inputs) -> Trials:
    """A count of 1, the first and a late step, the maximum norm, no momentum or padding, a negative shift
    or row. If the forward is right with a negative factor or offset, the backward must be."""
    for path, value, binds in [*_far_values(inputs)][:_MOST_CHANGES] if inputs.may_be_loosened else ():
        call = with_arguments(inputs.call, {path: value})
        # A raw kernel takes a count on trust.
        is_safe = type(value) is float or value > 1 or inputs.task.once(runs_no_raw_kernel)
        if is_safe and (binds or inputs.binds_backward("far-arguments", call)):
            yield (trial := Trial(call, in_words({path: value})))
            if binds and trial.outcome and trial.outcome.status == "passed":
                inputs.sound_changes.append({path: value})


def _far_values(inputs: Inputs) -> Iterator[tuple[str, float, bool]]:
    sizes = {size for x in inputs.call.arrays for size in x.shape}
    # With a smaller count, an index would have nothing to point at.
    counted = {int(x.max()) + 1 for x in inputs.call.arrays if x.dtype.kind == "i" and x.size}
    for path, value in plain_arguments(inputs.call, [int, float]).items():
        name = key_of(parameter_of(inputs.task, path))
        named = [far for words, values in _FAR.items() if re.search(words, name) for far in values]
        named += [math.inf] * (path in inputs.task.once(ops_seen.norm_orders))
        is_count = type(value) is int and 1 < value <= 8 and (value <= 4 or value not in sizes)
        if is_count and not (named or value in counted or _NO_COUNT.search(name)):
            named = [1]
        tried = [change[path] for change in inputs.sound_changes if path in change]
        yield from (
            (path, far if far == math.inf else type(value)(far), True)
            for far in named
            if far not in (value, *tried)
        )
        if value > 0 and _FACTORS.search(name):
            yield path, -value, False
