"""Normalization, distances and attention."""

from typing import Any

import paddle
from paddle.nn import functional

from harness.backends.paddle_ops._adapting import Tensor, batched, broadcasting, renamed, unsupported_if


def batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *affine: Tensor,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training and running_mean is None and running_var is None:
        # Paddle always wants somewhere to track the statistics.
        running_mean, running_var = paddle.zeros(x.shape[1:2], x.dtype), paddle.ones(x.shape[1:2], x.dtype)
    # Its momentum is the share of the old statistics that is kept.
    options = {"training": training, "momentum": 1 - momentum, "epsilon": eps}
    return functional.batch_norm(x, running_mean, running_var, *affine, **options)


def instance_norm(*tensors: Tensor, use_input_stats: bool = True, **options: float) -> Tensor:
    unsupported_if(not use_input_stats, "running statistics")
    return functional.instance_norm(*tensors, **options)


def layer_norm(x: Tensor, *, normalized_shape: Any, eps: float = 1e-5, **affine: Tensor) -> Tensor:
    unsupported_if(eps > 1e-3, "an eps above 0.001")
    # Paddle wants a batch axis, and flat parameters.
    flat = {
        name: parameter.flatten() if parameter is not None and parameter.ndim > 1 else parameter
        for name, parameter in affine.items()
    }
    normalized = batched(functional.layer_norm, len(normalized_shape) + 1)
    return normalized(x, normalized_shape, epsilon=eps, **flat)


def normalize(x: Tensor, *, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    unsupported_if(not isinstance(dim, int), "several axes")
    return functional.normalize(x, p, dim, eps)


def attention(query: Tensor, key: Tensor, value: Tensor, *mask: Tensor, **options: Any) -> Tensor:
    unsupported_if(query.ndim not in (3, 4), "inputs without a head axis, or with several batch axes")
    unsupported_if(query.shape[-3] == 1 < key.shape[-3], "a query that is broadcast over the heads")
    return paddle.compat.nn.functional.scaled_dot_product_attention(query, key, value, *mask, **options)


OPS = {
    "batch_norm": batch_norm,
    "cosine_similarity": broadcasting(renamed(functional.cosine_similarity)),
    "group_norm": renamed(functional.group_norm, eps="epsilon"),
    "instance_norm": instance_norm,
    "layer_norm": layer_norm,
    "local_response_norm": functional.local_response_norm,
    "normalize": normalize,
    "pairwise_distance": renamed(functional.pairwise_distance, eps="epsilon"),
    "scaled_dot_product_attention": attention,
}
