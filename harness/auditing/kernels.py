"""Looking inside an op: running its kernel so that a dispatch mode sees the ops that it is made of."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from harness import torch_private
from harness.auditing.schemas import Given, tensors_in

_KEYS = torch_private.DispatchKey


def decomposed(mode: Any, op: Any, args: Any, kwargs: Given) -> Any:
    """For an op that `is_composite`."""
    with mode:
        return op._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)


def opened(mode: Any, op: Any, device: str, args: Any, kwargs: Given) -> Callable[[], Any] | None:
    """A call of the op's kernel under `mode`, or None if that would skip something that the step does."""
    key, tensors = _kernel_key(op, device), list(tensors_in([args, kwargs]))
    plain = all(each.layout == torch.strided and not (each.is_conj() or each.is_neg()) for each in tensors)
    if key is None or not plain or len({each.device for each in tensors}) > 1:
        return None

    def run() -> Any:
        with mode:
            return op._op_dk(key, *args, **kwargs)

    # The user's own modes must go on seeing the op itself.
    return None if torch_private.dispatch_stack_length() else run


@cache
def _kernel_key(op: Any, device: str) -> Any:
    keys = (getattr(_KEYS, torch_private.dispatch_key_for_device(device)), _KEYS.CompositeExplicitAutograd)
    return next((key for key in keys if torch_private.has_kernel_for_key(op.name(), key)), None)


@cache
def is_composite(op: Any, device: str) -> bool:
    own = torch_private.dispatch_key_for_device(device)
    keys = (own, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    has = partial(torch_private.has_kernel_for_key, op.name())
    return (
        op.namespace == "aten"
        and torch_private.has_kernel(op.name())
        and has(_KEYS.CompositeImplicitAutograd)
        and not any(map(has, keys))
    )
