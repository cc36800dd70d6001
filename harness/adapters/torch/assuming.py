"""The caller's `assume`, as a question about a Call."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from harness.adapters.torch.arguments import STATE
from harness.backends.device_array import DeviceArray
from harness.backends.torch import TorchBackend
from harness.backends.torch_devices import OnHost
from harness.model.call import Call
from harness.model.errors import UsageError, one_line
from harness.model.layouts import copy_with_layout
from harness.model.tree import slots_in


def assumption(predicate: Callable[..., Any] | None, example: Call) -> Callable[[Call], bool] | None:
    """Raises UsageError unless the example satisfies the predicate."""
    if predicate is None:
        return None
    if not callable(predicate):
        raise UsageError(f"assume must be a function of the inputs, not a {type(predicate).__name__}")

    def holds(call: Call) -> bool:
        arrays = [each if at in hidden else copy_with_layout(each) for at, each in enumerate(call.arrays)]
        # On a device, a predicate that indexes out of range would be fatal. Only a large example stays there.
        stays = any(isinstance(each, DeviceArray) for each in arrays)
        own = replace(call, arrays=arrays, wrt=(), device=call.device if stays else "cpu")
        args, kwargs = own.bind(TorchBackend().tensors(own))
        kwargs = {key: value for key, value in kwargs.items() if key != STATE}
        with OnHost() if own.device != example.device else nullcontext():
            answer = predicate(*args, **kwargs)
        if answer is None:
            raise TypeError("it returned None, not True or False")
        return bool(torch.as_tensor(answer).all())

    # The predicate never sees a module's parameters, so they need no copy.
    hidden = set(slots_in(example.kwargs.get(STATE, {})))
    try:
        satisfied = holds(example)
    except Exception as error:
        raise UsageError(f"assume fails on the example: {one_line(error)}") from error
    if not satisfied:
        raise UsageError("the example itself does not satisfy assume")
    return holds
