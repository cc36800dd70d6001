"""Reductions, scans, sorting and products."""

from typing import Any

from tinygrad import Tensor

from harness.backends.array_ops.arguments import Binding, Bindings, Sizes
from harness.backends.tinygrad_ops._arguments import method, methods, unrolled_over


def _reduction(name: str) -> Binding:
    def binding(x: Any, *, dim: Sizes | None = None, **options: Any) -> Any:
        # To PyTorch an empty `dim` is every axis, and to tinygrad none.
        return getattr(x, name)(dim if isinstance(dim, int) else dim or None, **options)

    return binding


def _in_int64(binding: Binding) -> Binding:
    """PyTorch totals integers in int64, and tinygrad in int32 or their own dtype."""
    return lambda x, **options: binding(x if x.is_floating_point() else x.cast("int64"), **options)


def _extreme(locate: Binding) -> Binding:
    """`Tensor.max` is PyTorch's amax. Here the gradient among ties must go where the index points."""

    def binding(x: Any, *, dim: int, keepdim: bool = False) -> list[Any]:
        indices = locate(x, dim, keepdim=True)
        return [y if keepdim else y.squeeze(dim) for y in (x.gather(dim, indices), indices)]

    return binding


def _sorting(own: Binding) -> Binding:
    """Its sort is always stable."""

    def binding(x: Any, *, dim: int = -1, stable: bool = False, **options: Any) -> Any:
        unrolled_over(x.shape[dim], "differentiable sort")
        return own(x, dim=dim, **options)

    return binding


# qr and svd are left out: they compile several kernels for each step of their loops.
OPS: Bindings = {
    **{name: _reduction(name) for name in "logsumexp mean std std_mean var var_mean".split()},
    **methods("all any argmax argmin cummax cummin log_softmax logcumsumexp softmax softmin", dim="axis"),
    **methods("dot einsum matmul normalize"),
    "amax": _reduction("max"),
    "amin": _reduction("min"),
    "argsort": lambda x, *, stable=False, **options: x.argsort(**options),
    "bmm": Tensor.matmul,
    "cumprod": _in_int64(method("cumprod", dim="axis")),
    "cumsum": _in_int64(method("cumsum", dim="axis")),
    "max": _extreme(Tensor.argmax),
    "min": _extreme(Tensor.argmin),
    "mm": Tensor.matmul,
    "prod": _in_int64(_reduction("prod")),
    "sort": _sorting(Tensor.sort),
    "sum": _in_int64(_reduction("sum")),
    "topk": _sorting(method("topk", sorted="sorted_")),
}
