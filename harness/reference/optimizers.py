"""One step of an optimizer, on lists of tensors. The arguments are those of `torch._fused_adam_` and its kin.

Each op returns the new parameters and then the new state, in the order of its arguments. A kernel may update
them in place, and may overwrite the gradients. `state_steps` already counts this step. The gradients are
divided by `grad_scale`, and if `found_inf` is 1 nothing changes.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import Op, op

Tensors = Sequence[Array]


def _by_parameter(params: Tensors, *lists: Tensors) -> list[tuple[Array, ...]]:
    groups = list(zip(params, *lists, strict=True))
    if not groups or any(tensor.shape != group[0].shape for group in groups for tensor in group):
        raise ValueError("there must be parameters, and each needs a gradient and a state of its own shape")
    return groups


def _descent(grad: Array, maximize: bool, grad_scale: Array | None) -> Array:
    unscaled = grad if grad_scale is None else grad / grad_scale
    return -unscaled if maximize else unscaled


def _by_list(
    before: Sequence[Tensors], groups: Sequence[Tensors], found_inf: Array | None
) -> tuple[Array, ...]:
    # Kernels test the flag in different ways, which agree only on 0 and 1.
    if found_inf is not None and not -0.25 < found_inf < 1.25:
        raise ValueError(f"found_inf must be 0 or 1, not {found_inf}")
    skipped = found_inf is not None and found_inf > 0.5
    return tuple(tensor for tensors in (before if skipped else zip(*groups)) for tensor in tensors)


def _complement(like: Any, beta: float, step: Any = 1) -> Any:
    """1 - beta**step. A kernel may hold beta in float32, and this cancels most of its digits."""
    power = np.asarray(beta ** np.asarray(step, float))
    return 1 - (like.blurred(power, float(step * power)) if hasattr(like, "blurred") else power)


def _step(name: str, forward: Any, *state: str) -> Op:
    if name.startswith("foreach"):
        # Only the fused kernels take `grad_scale` and `found_inf`.
        forward.__signature__ = inspect.Signature([*inspect.signature(forward).parameters.values()][:-2])
    return op(name=name, mutates=("params", "grads", *state))(forward)


def _sgd(name: str) -> Op:
    def sgd(
        params: Tensors,
        grads: Tensors,
        momentum_buffer_list: Tensors,
        *,
        weight_decay: float,
        momentum: float,
        lr: float,
        dampening: float,
        nesterov: bool,
        maximize: bool,
        is_first_step: bool,
        grad_scale: Array | None = None,
        found_inf: Array | None = None,
    ) -> tuple[Array, ...]:
        """With no momentum there are no buffers. In the first step they are not read."""
        state, stepped = [momentum_buffer_list] if momentum else [], []
        for param, grad, *buffer in _by_parameter(params, grads, *state):
            direction = _descent(grad, maximize, grad_scale)
            if weight_decay:
                direction = direction + weight_decay * param
            if momentum:
                buffer = [direction if is_first_step else momentum * buffer[0] + (1 - dampening) * direction]
                direction = direction + momentum * buffer[0] if nesterov else buffer[0]
            stepped.append([param - lr * direction, *buffer])
        return _by_list([params, *state], stepped, found_inf)

    return _step(name, sgd, "momentum_buffer_list")


def _adam(name: str, decoupled: bool) -> Op:
    def adam(
        params: Tensors,
        grads: Tensors,
        exp_avgs: Tensors,
        exp_avg_sqs: Tensors,
        max_exp_avg_sqs: Tensors,
        state_steps: Tensors,
        *,
        lr: float,
        beta1: float,
        beta2: float,
        weight_decay: float,
        eps: float,
        amsgrad: bool,
        maximize: bool,
        grad_scale: Array | None = None,
        found_inf: Array | None = None,
    ) -> tuple[Array, ...]:
        """Without `amsgrad`, `max_exp_avg_sqs` is empty."""
        if max_exp_avg_sqs and not amsgrad:
            raise ValueError("max_exp_avg_sqs must be empty without amsgrad")
        state = [exp_avgs, exp_avg_sqs, max_exp_avg_sqs] if amsgrad else [exp_avgs, exp_avg_sqs]
        groups, stepped = _by_parameter(params, grads, *state), []
        for (param, grad, mean, square, *peak), step in zip(groups, state_steps, strict=True):
            if step < 0.5 or any((tensor < 0).any() for tensor in (square, *peak)):
                raise ValueError("steps count from 1, and a mean of squares is not negative")
            grad = _descent(grad, maximize, grad_scale)
            if weight_decay and decoupled:
                param = param * (1 - lr * weight_decay)
            elif weight_decay:
                grad = grad + weight_decay * param
            mean = beta1 * mean + _complement(param, beta1) * grad
            square = beta2 * square + _complement(param, beta2) * grad * grad
            peak = [np.maximum(tensor, square) for tensor in peak]
            size = np.sqrt(peak[0] if amsgrad else square) / np.sqrt(_complement(param, beta2, step)) + eps
            stepped.append([param - lr / _complement(param, beta1, step) * mean / size, mean, square, *peak])
        return _by_list([params, *state], stepped, found_inf)

    return _step(name, adam, "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")


# The two forms mean the same. They are apart because a backend has other kernels for each.
fused_sgd, foreach_sgd = _sgd("fused_sgd"), _sgd("foreach_sgd")
fused_adam, foreach_adam = _adam("fused_adam", False), _adam("foreach_adam", False)
fused_adamw, foreach_adamw = _adam("fused_adamw", True), _adam("foreach_adamw", True)
