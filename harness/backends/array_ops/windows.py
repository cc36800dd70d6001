"""The arguments of convolutions and pooling, with one entry for each spatial axis."""

from typing import Any

from harness.backends.array_ops.arguments import Binding, Sizes, Tensor, require

PerAxis = tuple[int, ...]


def each_axis(value: Any, rank: int) -> tuple[Any, ...]:
    entries = tuple(value) if isinstance(value, tuple | list) else (value,)
    require(len(entries) in (1, rank), f"expected 1 or {rank} entries, not {value}")
    return entries * (rank // len(entries))


def batched(binding: Binding, rank: int) -> Binding:
    """`binding` for [batch, channels, ...] with `rank` more axes, extended to an input with no batch."""

    def either(x: Tensor, *args: Any, **options: Any) -> Tensor:
        require(x.ndim in (rank + 1, rank + 2), f"shape {x.shape} does not have {rank} spatial axes")
        y = binding(x if x.ndim == rank + 2 else x[None], *args, **options)
        # Where the kernel does not fit, a framework's convention may be an empty output.
        require(all(y.shape[2:]), "the kernel does not fit the padded input")
        return y if x.ndim == rank + 2 else y[0]

    return either


def conv_geometry(
    rank: int, stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1
) -> tuple[PerAxis, Any, PerAxis]:
    """The strides, the padding and the dilations. A padding that is a name stays one."""
    strides, gaps = each_axis(stride, rank), each_axis(dilation, rank)
    require(padding != "same" or max(strides) == 1, "padding 'same' needs a stride of 1")
    return strides, padding if isinstance(padding, str) else each_axis(padding, rank), gaps


def transposed_geometry(rank: int, output_padding: Sizes = 0, **geometry: Sizes) -> tuple[PerAxis, ...]:
    """The same for a transposed convolution, and then its output padding."""
    (strides, pads, gaps), extras = conv_geometry(rank, **geometry), each_axis(output_padding, rank)
    require(min(pads) >= 0, f"the padding is {pads}")
    require(all(extra < max(pair) for extra, *pair in zip(extras, strides, gaps)), "too much output_padding")
    return strides, pads, gaps, extras
