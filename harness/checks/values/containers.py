"""Dicts and lists of tensors, as optimizers and checkpoints hold them."""

from harness.checks.values.inputs import Inputs, value_variant
from harness.model.tree import Slot, slots_in
from harness.variants.arguments import named_arguments, parameter_of, with_arguments, with_named_arguments
from harness.variants.validity import alike, is_valid, outputs_on
from harness.variants.variant import Trial, Trials


@value_variant("containers")
def containers(inputs: Inputs) -> Trials:
    """A dict has its keys in another order, or a list of gradients starts with None, if the reference takes
    that."""
    task, call = inputs.task, inputs.call
    for name, value in named_arguments(call).items() if inputs.may_be_loosened else ():
        held = slots_in(value)
        if len(held) < 2 or set(held) & set(call.pinned):
            continue
        if type(value) is dict:
            other = with_named_arguments(call, named_arguments(call) | {name: dict(reversed(value.items()))})
            if alike(outputs_on(task, other), inputs.base.evaluation.outputs, 1e-12):
                yield Trial(other, f"with the keys of {parameter_of(task, name)} in reverse order")
        of_gradients = type(value) is list and type(value[0]) is Slot and "grad" in parameter_of(task, name)
        if of_gradients and is_valid(task, other := with_arguments(call, {f"{name}[0]": None})):
            yield Trial(other, f"with None for {call.names[held[0]]}")
