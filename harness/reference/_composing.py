"""What the ops that are composed of other ops share."""

from typing import Any

from harness.model.dtypes import Array
from harness.model.op import Op


def pulled_back(inner: Op, g: Any, *inputs: Any, **options: Any) -> Any:
    """What the VJP of `inner` returns. Options that are left out take their defaults."""
    assert inner.vjp_rule is not None
    call = inner.signature.bind(*inputs, **options)
    call.apply_defaults()
    return inner.vjp_rule(g, inner(*inputs, **options), *call.args, **call.kwargs)


def require_axes(**tensors: tuple[Array | None, str]) -> None:
    """Each tensor comes with the names of its axes. Axes of one name have one size, as does a numeral."""
    sizes: dict[str, int] = {}
    for name, (tensor, pattern) in tensors.items():
        if tensor is None:
            continue
        axes = pattern.split()
        wanted = [int(a) if a.isdigit() else sizes.setdefault(a, n) for a, n in zip(axes, tensor.shape)]
        if tensor.ndim != len(axes) or list(tensor.shape) != wanted:
            raise ValueError(f"{name} must be [{', '.join(axes)}], and has shape {tensor.shape}")
