import numpy as np

from harness import Case, Input, Invalid, indices, normal, positive, uniform, values
from harness.model.inputs import WORKING_DTYPE
from harness.reference import quantized as ops

from ._catalogue import cases

# GPU kernels want more than 16 rows and other sizes in multiples of 16, so only the rows are ever odd.


def int8(*shape):
    return indices(*shape, low=-128, high=128, dtype="int8")


def stored(base: Input, dtype: str) -> Input:
    return Input(base.draw, dtype)


def e4m3(*shape):
    return stored(normal(*shape, std=8), "float8_e4m3fn")


def scales(*shape, size=0.1):
    return stored(uniform(*shape, low=size / 4, high=size), "float32")


int_mm_cases = cases(
    ops.int_mm,
    plain=Case(int8(17, 16), int8(16, 32)),
    square=Case(int8(32, 32), int8(32, 32)),
    # The sums are odd and above 2**24, which float32 cannot hold.
    long_inner=Case(
        *(indices(*shape, low=100, high=128, dtype="int8") for shape in ((17, 2064), (2064, 16)))
    ),
    # Two such products overflow the 16 bits in which some instructions add pairs.
    extremes=Case(values(np.resize([[127], [-128]], (17, 1)).repeat(16, 1)), values(np.full((16, 16), -128))),
    inner_sizes_differ=Invalid(int8(17, 16), int8(32, 16)),
)

weight_int8pack_mm_cases = cases(
    ops.weight_int8pack_mm,
    plain=Case(normal(3, 32), int8(16, 32), uniform(16, low=0.005, high=0.02)),
    square=Case(normal(32, 32), int8(32, 32), uniform(32, low=0.005, high=0.02)),
    long_inner=Case(
        positive(1, 1056), indices(8, 1056, high=128, dtype="int8"), uniform(8, low=0.005, high=0.02)
    ),
    scales_mismatch=Invalid(normal(3, 32), int8(16, 32), positive(3)),
)


def scaled_products(draw, size):
    def product(rows, inner, columns, *scales_and_bias, kind=Case):
        return kind(draw(rows, inner), draw(inner, columns), *scales_and_bias, out_dtype=WORKING_DTYPE)

    one = scales(size=size)
    by_line = scales(32, 1, size=size), scales(1, 32, size=size)
    return {
        "per_tensor": product(17, 32, 16, one, one),
        # On a GPU, scales by row need a bfloat16 output, and a bias one in half precision.
        "per_row_and_column": product(32, 32, 32, *by_line).only("bfloat16"),
        "biased": product(32, 16, 32, one, one, normal(32)).only("float16", "bfloat16"),
        "long_inner": product(17, 1040, 16, one, one),
        "inner_sizes_differ": Invalid(draw(17, 16), draw(32, 16), one, one, out_dtype=WORKING_DTYPE),
    }


scaled_mm_cases = cases(
    ops.scaled_mm,
    **scaled_products(e4m3, 0.1),
    e5m2_gradients=Case(
        stored(normal(17, 16, std=900), "float8_e5m2"),
        e4m3(16, 16),
        scales(size=0.01),
        scales(),
        out_dtype=WORKING_DTYPE,
    ),
    # The product overflows float16 before it is scaled.
    largest=Case(
        *(stored(values(np.full(shape, 448.0)), "float8_e4m3fn") for shape in ((17, 16), (16, 16))),
        *[scales(size=0.01)] * 2,
        out_dtype=WORKING_DTYPE,
    ),
)
scaled_int_mm_cases = cases(ops.scaled_int_mm, **scaled_products(int8, 0.01))


def powers_of_two(*shape):
    return Input(lambda rng, _: 2.0 ** rng.integers(-6, 0, shape), "float8_e8m0fnu")


block_scaled_mm_cases = cases(
    ops.block_scaled_mm,
    small_blocks=Case(e4m3(4, 12), e4m3(12, 6), scales(2, 3), scales(3, 2), out_dtype=WORKING_DTYPE),
    tiles_of_128=Case(e4m3(17, 256), e4m3(256, 128), scales(17, 2), scales(2, 1), out_dtype=WORKING_DTYPE),
    microscaling=Case(
        e4m3(16, 96), e4m3(96, 16), powers_of_two(16, 3), powers_of_two(3, 16), out_dtype=WORKING_DTYPE
    ),
    scales_do_not_tile=Invalid(e4m3(4, 12), e4m3(12, 6), scales(4, 5), scales(3, 2), out_dtype=WORKING_DTYPE),
)
