"""Other values for constant inputs, and for a module's parameters and buffers."""

from harness.judge.comparison import Comparison
from harness.variants.arguments import unpinned
from harness.variants.contract import example_contract
from harness.variants.generic import constant_inputs, initial_inputs, without_constants
from harness.variants.judging import judge, reduced
from harness.variants.training import (
    at_trained_values,
    far_weights,
    other_constants,
    other_weights,
    trained_call,
    zeroed_gains,
)
from harness.variants.validity import refuses_harmlessly
from harness.variants.variant import EXTREME, Trial, Trials, always, variant


@variant("constants", start=reduced)
def constants(base: Comparison) -> Trials:
    """An input that holds one value, such as a weight of ones, gets other values."""
    task, call = base.task, base.call
    tensors = initial_inputs(task, call)
    detail = f"with other values for the constant {', '.join(call.names[at] for at in tensors[:3])}"
    yield Trial(without_constants(task, call, tensors), detail)
    scalars = [at for at in constant_inputs(task, call) if call.arrays[at].size == 1]
    scalars = [at for at in scalars if call.arrays[at].item() in (0, 1) and at not in call.wrt]
    # Counts of steps, which need not be the same for all parameters.
    counts = [at for at, x in unpinned(call).items() if x.dtype.kind == "i" and not x.ndim and x >= 0]
    for at in scalars + counts[:3] * (task.oracle.independent and refuses_harmlessly(task)):
        greater = example_contract(task).edited(call, [at], lambda x: x + 1)
        yield Trial(greater, f"with {call.names[at]} greater by 1")


@variant("parameters", EXTREME, start=reduced)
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


@variant("far-parameters", EXTREME, start=reduced, is_outside=always)
def far_parameters(base: Comparison) -> Trials:
    """Gains of 1 and biases of 0 take both signs, up to 2; a slope passes 1; a larger scalar doubles; a gain
    has a zero."""
    call = base.once(trained_call)
    if (far := far_weights(base, call)) is not call:
        yield Trial(far, "with gains and biases of both signs, and far from their initial values")
    if base.task.has_own_backward and (holed := zeroed_gains(base, call)) is not call:
        yield Trial(holed, "with a zero in each gain")
