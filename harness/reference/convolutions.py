"""Convolutions and their transposes in 1 to 3 dimensions, and the unfold and fold that they are made of."""

import math
from typing import Any

from harness.model.dtypes import COMPLEX, FLOATS, Array
from harness.model.op import Op, op
from harness.reference._windows import (
    Shape,
    Sizes,
    Windows,
    flatten_last,
    sizes,
    sliding,
    spatial_shape,
    unflatten_last,
    window_counts,
)

Gradients = tuple[Array, Array, Array]


def _grouped(x: Array, groups: int) -> Array:
    """[..., channel, kernel element, window] as a matrix for each group, with a column for each window."""
    *batch, channels, kernel, count = x.shape
    return x.reshape(*batch, groups, channels // groups * kernel, count)


def _by_window(y: Array, windows: Windows, groups: int) -> Array:
    return _grouped(flatten_last(y, len(windows.counts))[..., None, :], groups)


def _filters(weight: Array, groups: int) -> Array:
    return weight.reshape(groups, len(weight) // groups, -1)


def _correlate(x: Array, weight: Array, windows: Windows, groups: int) -> Array:
    """Each filter's dot product with each window."""
    y = _filters(weight, groups) @ _grouped(windows.gather(x), groups)
    return y.reshape(*y.shape[:-3], len(weight), *windows.counts)


def _spread(y: Array, weight: Array, windows: Windows, groups: int) -> Array:
    """The transpose of `_correlate` in x."""
    columns = _filters(weight, groups).mT @ _by_window(y, windows, groups)
    return windows.scatter(
        columns.reshape(*columns.shape[:-3], groups * weight.shape[1], *windows.taps.shape)
    )


def _match(y: Array, x: Array, weight: Array, windows: Windows, groups: int) -> Array:
    """The transpose of `_correlate` in the weight."""
    products = _by_window(y, windows, groups) @ _grouped(windows.gather(x), groups).mT
    return products.reshape(-1, *weight.shape).sum(0)


def _with_bias(y: Array, bias: Array | None, rank: int) -> Array:
    if bias is None:
        return y
    if bias.shape != (y.shape[-rank - 1],):
        raise ValueError(f"a bias of shape {bias.shape} does not fit {y.shape[-rank - 1]} output channels")
    return y + bias.reshape(-1, *[1] * rank)


def _bias_gradient(g: Array, rank: int) -> Array:
    return g.sum(tuple(axis for axis in range(-g.ndim, 0) if axis != -rank - 1))


def _kernel_shape(x: Array, weight: Array, rank: int, groups: int, transposed: bool) -> Shape:
    if weight.ndim != rank + 2 or not weight.size:
        raise ValueError(f"expected a non-empty weight of {rank + 2} dimensions, not shape {weight.shape}")
    channels = len(weight) if transposed else groups * weight.shape[1]
    if groups < 1 or len(weight) % groups or x.shape[-rank - 1] != channels:
        raise ValueError(f"a weight of shape {weight.shape} in {groups} groups does not fit {x.shape}")
    return weight.shape[2:]


def _convolution(rank: int) -> Op:
    def windows_of(
        x: Array, weight: Array, stride: Sizes, padding: Sizes | str, dilation: Sizes, groups: int
    ) -> Windows:
        source, kernel = spatial_shape(x, rank), _kernel_shape(x, weight, rank, groups, transposed=False)
        stride, dilation = sizes(stride, rank, "stride"), sizes(dilation, rank, "dilation")
        if padding == "same" and max(stride) == 1:
            # An odd total puts its extra element at the end.
            before = tuple(gap * (width - 1) // 2 for width, gap in zip(kernel, dilation))
            return sliding(source, source, kernel, stride, before, dilation)
        if isinstance(padding, str) and padding != "valid":
            raise ValueError(f"padding is 'valid', or 'same' with a stride of 1, not {padding!r}")
        before = sizes(0 if isinstance(padding, str) else padding, rank, "padding", least=0)
        counts = window_counts(source, kernel, stride, before, dilation)
        return sliding(source, counts, kernel, stride, before, dilation)

    @op(name=f"conv{rank}d", dtypes=FLOATS + COMPLEX)
    def conv(
        x: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Array:
        windows = windows_of(x, weight, stride, padding, dilation, groups)
        return _with_bias(_correlate(x, weight, windows, groups), bias, rank)

    @conv.vjp
    def _(g: Array, y: Array, x: Array, weight: Array, bias: Array | None, **options: Any) -> Gradients:
        windows, groups = windows_of(x, weight, **options), options["groups"]
        return (
            _spread(g, weight.conj(), windows, groups),
            _match(g, x.conj(), weight, windows, groups),
            _bias_gradient(g, rank),
        )

    return conv


def _transposed_convolution(rank: int) -> Op:
    def windows_of(
        x: Array,
        weight: Array,
        stride: Sizes,
        padding: Sizes,
        output_padding: Sizes,
        groups: int,
        dilation: Sizes,
    ) -> Windows:
        """Windows on the output, one for each position of x."""
        counts, kernel = spatial_shape(x, rank), _kernel_shape(x, weight, rank, groups, transposed=True)
        stride, dilation = sizes(stride, rank, "stride"), sizes(dilation, rank, "dilation")
        padding = sizes(padding, rank, "padding", least=0)
        extras = sizes(output_padding, rank, "output_padding", least=0)
        if any(extra >= max(step, gap) for extra, step, gap in zip(extras, stride, dilation)):
            raise ValueError(f"output_padding {output_padding} must be below the stride or the dilation")
        output = [
            step * (count - 1) + gap * (width - 1) + 1 - 2 * pad + extra
            for count, width, step, pad, gap, extra in zip(counts, kernel, stride, padding, dilation, extras)
        ]
        return sliding(sizes(output, rank, "the output's size"), counts, kernel, stride, padding, dilation)

    @op(name=f"conv_transpose{rank}d", dtypes=FLOATS + COMPLEX)
    def conv_transpose(
        x: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Array:
        windows = windows_of(x, weight, stride, padding, output_padding, groups, dilation)
        return _with_bias(_spread(x, weight, windows, groups), bias, rank)

    @conv_transpose.vjp
    def _(g: Array, y: Array, x: Array, weight: Array, bias: Array | None, **options: Any) -> Gradients:
        windows, groups = windows_of(x, weight, **options), options["groups"]
        return (
            _correlate(g, weight.conj(), windows, groups),
            _match(x.conj(), g, weight, windows, groups),
            _bias_gradient(g, rank),
        )

    return conv_transpose


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, (1, 2, 3))


def _patches(image: Shape, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Windows:
    geometry = (
        sizes(kernel_size, 2, "kernel_size"),
        sizes(stride, 2, "stride"),
        sizes(padding, 2, "padding", least=0),
        sizes(dilation, 2, "dilation"),
    )
    return sliding(image, window_counts(image, *geometry), *geometry)


def _to_columns(image: Array, patches: Windows) -> Array:
    *batch, channels, _, _ = image.shape
    return patches.gather(image).reshape(*batch, channels * len(patches.taps), math.prod(patches.counts))


def _to_image(columns: Array, patches: Windows) -> Array:
    (rows, count), (kernel, expected) = columns.shape[-2:], patches.taps.shape
    if rows % kernel or count != expected:
        raise ValueError(f"{columns.shape} does not hold {expected} patches of {kernel} elements a channel")
    return patches.scatter(unflatten_last(flatten_last(columns, 2), (rows // kernel, kernel, count)))


@op(dtypes=FLOATS + COMPLEX, exact=True)
def unfold(
    x: Array, *, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Array:
    return _to_columns(x, _patches(spatial_shape(x, 2), kernel_size, dilation, padding, stride))


@unfold.vjp
def _(g: Array, y: Array, x: Array, **options: Any) -> Array:
    return _to_image(g, _patches(x.shape[-2:], **options))


@op(dtypes=FLOATS + COMPLEX)
def fold(
    x: Array,
    *,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Array:
    spatial_shape(x, 1)
    return _to_image(
        x, _patches(sizes(output_size, 2, "output_size"), kernel_size, dilation, padding, stride)
    )


@fold.vjp
def _(g: Array, y: Array, x: Array, *, output_size: Sizes, **options: Any) -> Array:
    return _to_columns(g, _patches(y.shape[-2:], **options))
