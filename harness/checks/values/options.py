"""A variant's inputs again under the function's other options, whose terms may overlook them."""

from collections.abc import Callable
from functools import wraps
from itertools import islice
from typing import Any

from harness.checks.values.inputs import Inputs
from harness.variants.arguments import in_words, plain_arguments, with_arguments
from harness.variants.variant import Trial, Trials

# What a number that is 0 in the example is switched on with.
SWITCHED_ON = 0.25
_MOST_FLAGS, _MOST_CROSSINGS = 4, 16


def switched_on(inputs: Inputs) -> dict[str, Any]:
    """The numbers that are 0 in the example, as a decay is, at the other values that have passed."""
    off = [path for path, value in plain_arguments(inputs.call, [float]).items() if not value]
    return {path: SWITCHED_ON for path in off if {path: SWITCHED_ON} in inputs.sound_changes}


def sound_flags(inputs: Inputs) -> list[dict[str, Any]]:
    return [{path: value} for path, value in inputs.sound_values() if type(value) in (bool, str)][
        :_MOST_FLAGS
    ]


def _options(inputs: Inputs) -> list[dict[str, Any]]:
    counts = [{path: n} for path, n in inputs.sound_values() if type(n) is int and n == 1][:1]
    return list(filter(None, [switched_on(inputs), *sound_flags(inputs), *counts]))


def with_options(make: Callable[[Inputs], Trials]) -> Callable[[Inputs], Trials]:
    """After a variant's own trials, those that passed are run with each argument that has passed alone."""

    @wraps(make)
    def trials(inputs: Inputs) -> Trials:
        passed = []
        for trial in make(inputs):
            yield trial
            if isinstance(trial, Trial) and trial.call and trial.outcome and trial.outcome.status == "passed":
                passed.append((trial.call, trial.detail))
        options = _options(inputs) if inputs.task.treatment.looks_inside else []
        # Along the diagonals, so that the limit leaves out no trial and no option altogether.
        pairs = (
            (*trial, options[(at + shift) % len(options)])
            for shift in range(len(options))
            for at, trial in enumerate(passed)
        )
        for call, detail, change in islice(pairs, _MOST_CROSSINGS):
            yield Trial(with_arguments(call, change), f"{detail}, and {in_words(change)}")

    return trials
