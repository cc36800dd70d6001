from harness import Case, Invalid, normal, values
from harness.reference import fourier as ops

from ._catalogue import cases

# A real transform treats the Nyquist frequency apart, so every size comes both even and odd.


def along_one_axis() -> dict[str, Case]:
    return {
        "even": Case(normal(3, 8)),
        "padded_to_odd": Case(normal(4, 4), n=9, dim=0, norm="ortho"),
        "cut_to_even": Case(normal(2, 7, 3), n=4, dim=-2, norm="forward"),
        "odd": Case(normal(2, 7), norm="backward"),
        "padded_to_even": Case(normal(2, 3), n=8, norm="forward"),
        "cut_to_odd": Case(normal(2, 8), n=5, norm="ortho"),
        "prime_length": Case(normal(1031), n=1031),
        "power_of_two": Case(normal(2, 256), n=256),
        "offset": Case(normal(2, 12, mean=10)),
        "one_point": Case(normal(3, 1), n=1),
        "two_points": Case(normal(3, 2)),
        "empty_batch": Case(normal(0, 4)),
        "no_points": Invalid(normal(3, 4), n=0),
        "zero_dim": Invalid(normal()),
        "axis_out_of_range": Invalid(normal(3, 4), dim=2),
        "unknown_norm": Invalid(normal(4), norm="unitary"),
    }


def along_two_axes() -> dict[str, Case]:
    return {
        "even": Case(normal(2, 4, 6)),
        "padded_and_cut": Case(normal(3, 2, 6), s=(5, 3), dim=(0, 2), norm="ortho"),
        # A real transform halves the axis that is named last.
        "unordered_axes": Case(normal(4, 4, 2), s=(3, 6), dim=(1, 0), norm="forward"),
        "odd": Case(normal(3, 5), norm="backward"),
        "sizes_without_axes": Case(normal(2, 3, 4), s=(4, 5)),
        "one_size_kept": Case(normal(3, 4), s=(-1, 6), norm="forward"),
        "prime_sizes": Case(normal(17, 19), s=(17, 19)),
        "size_one_axis": Case(normal(1, 4)),
        "empty_batch": Case(normal(0, 3, 4), dim=(1, 2)),
        "repeated_axis": Invalid(normal(3, 4), dim=(1, -1)),
        "more_sizes_than_axes": Invalid(normal(2, 3, 4), s=(2, 3, 4), dim=(0, 1)),
        "no_points": Invalid(normal(3, 4), s=(0, 4)),
    }


def along_any_axes() -> dict[str, Case]:
    return {
        **along_two_axes(),
        "one_axis": Case(normal(5, 3), dim=(0,)),
        "three_of_four_axes": Case(normal(2, 3, 2, 3), s=(3, 2, 4), dim=(0, -1, 1), norm="ortho"),
    }


def shifts() -> dict[str, Case]:
    return {
        "all_axes": Case(normal(3, 4, 5)),
        "one_axis": Case(normal(5, 5), dim=0),
        "two_axes": Case(normal(3, 5, 3), dim=(-1, 1)),
        "size_one_axis": Case(normal(1, 3)),
        "empty": Case(normal(0, 3), dim=1),
        "axis_out_of_range": Invalid(normal(3, 4), dim=2),
    }


fft_cases = cases(ops.fft, **along_one_axis())
ifft_cases = cases(ops.ifft, **along_one_axis())
rfft_cases = cases(ops.rfft, **along_one_axis(), complex_input=Invalid(values([1j, 2, 3], "complex64")))
irfft_cases = cases(ops.irfft, **along_one_axis(), one_frequency=Invalid(normal(3, 1)))
fft2_cases = cases(ops.fft2, **along_two_axes(), vector=Invalid(normal(4)))
ifft2_cases = cases(ops.ifft2, **along_two_axes())
rfft2_cases = cases(ops.rfft2, **along_two_axes())
irfft2_cases = cases(ops.irfft2, **along_two_axes())
fftn_cases = cases(ops.fftn, **along_any_axes())
ifftn_cases = cases(ops.ifftn, **along_any_axes())
rfftn_cases = cases(ops.rfftn, **along_any_axes())
irfftn_cases = cases(ops.irfftn, **along_any_axes())
fftshift_cases = cases(ops.fftshift, **shifts())
ifftshift_cases = cases(ops.ifftshift, **shifts())
