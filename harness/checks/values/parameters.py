"""Other values for a module's parameters and buffers."""

from harness.judge.comparison import Comparison
from harness.variants.judging import judge
from harness.variants.training import (
    at_trained_values,
    far_weights,
    other_constants,
    other_weights,
    trained_call,
    zeroed_gains,
)
from harness.variants.variant import EXTREME, Trial, Trials, always, variant


@variant("parameters", EXTREME)
def parameters(base: Comparison) -> Trials:
    """A module's parameters and buffers get values such as training would give them."""
    if (call := base.once(trained_call)) is base.call:
        return
    whole = Trial(call, "with other values for the parameters and buffers")
    if base.task.oracle.independent and (known := base.once(at_trained_values)) is not base:
        # `modes` starts from this comparison too, so it is made only once.
        whole.base, whole.rerun = known, lambda known, _: judge(known)
    yield whole
    if whole.outcome and whole.outcome.status != "passed":
        # One of them may have a domain that its values do not show.
        parts = {
            "parameters": other_weights(base, base.call),
            "buffers": other_constants(base.task, base.call),
        }
        if all(part is not base.call for part in parts.values()):
            yield from (Trial(part, f"with other values for the {name}") for name, part in parts.items())


@variant("far-parameters", EXTREME, is_outside=always)
def far_parameters(base: Comparison) -> Trials:
    """Gains of 1 and biases of 0 take both signs, up to 2; a slope passes 1; a larger scalar doubles; a gain
    has a zero."""
    call = base.once(trained_call)
    if (far := far_weights(base, call)) is not call:
        yield Trial(far, "with gains and biases of both signs, and far from their initial values")
    if base.task.has_own_backward and (holed := zeroed_gains(base, call)) is not call:
        yield Trial(holed, "with a zero in each gain")
