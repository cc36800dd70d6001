from harness import Case, Invalid, constant, normal, positive
from harness.reference import convolutions

from ._catalogue import cases
from ._images import Axes


def shared_cases(rank: int, transposed: bool) -> dict[str, Case]:
    axes = Axes(rank)

    def operands(batch, channels, image, kernel, groups=1, bias=True, **options):
        """x, weight and bias, with `channels` as (in, out)."""
        first, second = channels if transposed else channels[::-1]
        x = axes.tensor(*batch, channels[0], *image, **options)
        weight = axes.tensor(first, second // groups, *kernel, **options)
        return (x, weight, normal(channels[1])) if bias else (x, weight)

    plain = x, weight, bias = operands([2], (2, 3), (3, 4, 6), (2, 2, 3))
    crossed = {"stride": axes(1, 3, 2), "padding": axes(0, 2, 1), "dilation": axes(2, 1, 3), "groups": 2}
    if transposed:
        crossed["output_padding"] = axes(1, 2, 1)
    return {
        "everything_crossed": Case(*operands([2], (4, 6), (3, 3, 7), (2, 3, 2), groups=2), **crossed),
        # Every axis is as long as its neighbour, so a transposed or flipped filter still fits.
        "square": Case(*operands([2], (3, 3), (3, 3, 3), (3, 3, 3)), padding=1),
        "partial_block": Case(*operands([1], (1, 2), (1, 1, 1031), (1, 1, 3))),
        "no_bias": Case(x, weight),
        "stride_leaves_a_remainder": Case(*operands([1], (2, 3), (4, 5, 7), (3, 2, 2)), stride=2),
        "stride_beyond_kernel": Case(
            *operands([2], (2, 2), (2, 4, 7), (1, 2, 2)), stride=3, padding=axes(0, 0, 1)
        ),
        "dilated": Case(*operands([1], (2, 3), (3, 4, 7), (2, 2, 3)), dilation=2),
        "padding_beyond_kernel": Case(*operands([1], (2, 2), (2, 6, 8), (1, 2, 2)), padding=axes(0, 2, 3)),
        "depthwise": Case(*operands([2], (3, 3), (2, 4, 5), (2, 3, 3), groups=3), padding=1, groups=3),
        "depth_multiplier": Case(*operands([1], (2, 6), (2, 4, 5), (1, 2, 3), groups=2), stride=2, groups=2),
        "pointwise_many_channels": Case(*operands([1], (67, 5), (1, 2, 3), (1, 1, 1))),
        "long_positive_sums": Case(*operands([1], (515, 1), (1, 1, 3), (1, 1, 2), bias=False, draw=positive)),
        "frozen_weight": Case(x, constant(weight), bias),
        "unbatched": Case(*operands([], (4, 2), (2, 3, 5), (2, 2, 2), groups=2), groups=2),
        "empty_batch": Case(*operands([0], (2, 3), (3, 4, 6), (2, 2, 3))),
        "channel_mismatch": Invalid(axes.tensor(2, 5, 3, 4, 6), weight),
        "groups_do_not_divide": Invalid(*plain, groups=4),
        "bias_mismatch": Invalid(x, weight, normal(4)),
        "zero_stride": Invalid(*plain, stride=0),
    }


def convolution_cases(rank: int) -> dict[str, Case]:
    axes = Axes(rank)
    x, bias = axes.tensor(2, 2, 3, 4, 6), normal(3)
    odd, even = axes.tensor(3, 2, 1, 3, 3), axes.tensor(3, 2, 2, 2, 4)
    return shared_cases(rank, transposed=False) | {
        "same_dilated": Case(x, odd, bias, padding="same", dilation=axes(1, 1, 2)),
        "same_even_kernel": Case(x, even, bias, padding="same"),
        "valid_strided": Case(x, odd, padding="valid", stride=2),
        "kernel_fills_input": Case(x, axes.tensor(3, 2, 3, 4, 6), bias),
        "same_with_stride": Invalid(x, odd, padding="same", stride=2),
        "kernel_beyond_input": Invalid(x, axes.tensor(3, 2, 1, 1, 7)),
    }


def transposed_cases(rank: int) -> dict[str, Case]:
    axes = Axes(rank)
    x, weight, bias = axes.tensor(2, 2, 2, 3, 4), axes.tensor(2, 3, 2, 2, 3), normal(3)
    found = shared_cases(rank, transposed=True) | {
        "output_padding": Case(x, weight, bias, stride=axes(1, 2, 3), output_padding=axes(0, 1, 2)),
        "output_padding_undoes_padding": Case(x, weight, bias, stride=2, padding=1, output_padding=1),
        "output_padding_under_dilation": Case(x, weight, bias, dilation=2, output_padding=1),
        "single_pixel": Case(axes.tensor(2, 2, 1, 1, 1), weight, bias),
        "output_padding_too_large": Invalid(x, weight, stride=2, output_padding=2),
    }
    # PyTorch stalls on longer filters: see docs/findings.md.
    return {name: case.assuming(has_a_short_filter) for name, case in found.items()}


def has_a_short_filter(x, weight, *_, **__) -> bool:
    return max(weight.shape[2:]) <= 258


conv1d_cases = cases(convolutions.conv1d, **convolution_cases(1))
conv2d_cases = cases(convolutions.conv2d, **convolution_cases(2))
conv3d_cases = cases(convolutions.conv3d, **convolution_cases(3))
conv_transpose1d_cases = cases(convolutions.conv_transpose1d, **transposed_cases(1))
conv_transpose2d_cases = cases(convolutions.conv_transpose2d, **transposed_cases(2))
conv_transpose3d_cases = cases(convolutions.conv_transpose3d, **transposed_cases(3))

CROSSED = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (1, 2)}

unfold_cases = cases(
    convolutions.unfold,
    everything_crossed=Case(normal(2, 2, 4, 5), **CROSSED),
    overlapping=Case(normal(1, 3, 4, 4), kernel_size=2),
    partial_block=Case(normal(1, 1, 1, 1031), kernel_size=(1, 2)),
    stride_beyond_kernel=Case(normal(1, 2, 6, 7), kernel_size=2, stride=3),
    one_patch=Case(normal(2, 2, 3, 3), kernel_size=3),
    unbatched=Case(normal(2, 3, 4), kernel_size=3, padding=1),
    empty_batch=Case(normal(0, 2, 4, 4), kernel_size=2),
    kernel_beyond_input=Invalid(normal(1, 2, 3, 3), kernel_size=4),
    no_channel_axis=Invalid(normal(4, 4), kernel_size=2),
)

fold_cases = cases(
    convolutions.fold,
    everything_crossed=Case(normal(2, 12, 16), output_size=(4, 5), **CROSSED),
    overlapping=Case(normal(1, 12, 9), output_size=4, kernel_size=2),
    partial_block=Case(normal(1, 2, 1030), output_size=(1, 1031), kernel_size=(1, 2)),
    stride_beyond_kernel=Case(normal(1, 8, 4), output_size=(6, 7), kernel_size=2, stride=3),
    one_patch=Case(normal(2, 18, 1), output_size=3, kernel_size=3),
    unbatched=Case(normal(18, 12), output_size=(3, 4), kernel_size=3, padding=1),
    empty_batch=Case(normal(0, 8, 9), output_size=4, kernel_size=2),
    wrong_patch_count=Invalid(normal(1, 8, 8), output_size=4, kernel_size=2),
    rows_do_not_divide=Invalid(normal(1, 7, 9), output_size=4, kernel_size=2),
)
