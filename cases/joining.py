from harness import Case, Invalid, constant, normal
from harness.reference.joining import cat, chunk, narrow, split, stack, unbind

from ._catalogue import moving_cases
from ._moving import not_finite

cat_cases = moving_cases(
    cat,
    middle_axis=Case([normal(2, 1, 3), normal(2, 4, 3), normal(2, 2, 3)], dim=1),
    equal_pieces=Case([normal(3, 3), normal(3, 3)]),
    partial_block=Case([normal(2, 3), normal(2, 1031)], dim=-1),
    empty_piece=Case([normal(2, 3), normal(2, 0), normal(2, 2)], dim=1),
    one_frozen=Case([normal(2), constant(normal(3)), normal(4)]),
    many_pieces=Case([normal(1 + count % 3) for count in range(11)]),
    one_piece=Case([not_finite(2, 4)], dim=-2),
    empty_batch=Case([normal(0, 2), normal(0, 3)], dim=1),
    shape_mismatch=Invalid([normal(2, 3), normal(2, 4)]),
    zero_dim=Invalid([normal(), normal()]),
    no_pieces=Invalid([]),
    axis_out_of_range=Invalid([normal(2), normal(2)], dim=1),
)

stack_cases = moving_cases(
    stack,
    middle_axis=Case([normal(3, 3)] * 3, dim=1),
    first_axis=Case([normal(2, 4)] * 3),
    partial_block=Case([normal(1031)] * 2, dim=-1),
    one_frozen=Case([normal(3), constant(normal(3)), normal(3)], dim=-2),
    one_piece=Case([normal(2, 3)], dim=2),
    zero_dim=Case([normal()] * 3),
    empty=Case([normal(0, 3)] * 2, dim=1),
    shape_mismatch=Invalid([normal(2, 3), normal(1, 3)]),
    axis_out_of_range=Invalid([normal(2)] * 2, dim=2),
)

split_cases = moving_cases(
    split,
    short_last_piece=Case(normal(2, 7, 3), split_size_or_sections=3, dim=1),
    sections=Case(normal(6, 6), split_size_or_sections=[1, 3, 2]),
    partial_block=Case(normal(2, 1031), split_size_or_sections=512, dim=-1),
    equal_pieces=Case(normal(4, 4), split_size_or_sections=2, dim=-1),
    empty_section=Case(normal(3, 4), split_size_or_sections=[1, 0, 3], dim=1),
    size_above_length=Case(normal(3, 4), split_size_or_sections=5),
    empty_batch=Case(normal(0, 4), split_size_or_sections=2, dim=1),
    sections_mismatch=Invalid(normal(5), split_size_or_sections=[2, 2]),
    size_zero=Invalid(normal(5), split_size_or_sections=0),
    axis_out_of_range=Invalid(normal(4), split_size_or_sections=2, dim=1),
)

chunk_cases = moving_cases(
    chunk,
    equal_pieces=Case(normal(2, 6, 3), chunks=3, dim=1),
    short_last_piece=Case(normal(7, 7), chunks=3),
    partial_block=Case(normal(2, 1031), chunks=2, dim=-1),
    fewer_than_asked=Case(normal(6, 2), chunks=4),
    one_chunk=Case(normal(3, 4), chunks=1, dim=-1),
    empty_batch=Case(normal(0, 4), chunks=2, dim=1),
    no_chunks=Invalid(normal(4), chunks=0),
    axis_out_of_range=Invalid(normal(4), chunks=2, dim=1),
)

unbind_cases = moving_cases(
    unbind,
    middle_axis=Case(normal(3, 3, 3), dim=1),
    first_axis=Case(normal(2, 4)),
    partial_block=Case(normal(1031, 2), dim=-1),
    vector=Case(normal(3)),
    size_one_axis=Case(normal(3, 1), dim=1),
    empty_batch=Case(normal(0, 2), dim=1),
    zero_dim=Invalid(normal()),
    axis_out_of_range=Invalid(normal(4), dim=1),
)

narrow_cases = moving_cases(
    narrow,
    middle_axis=Case(normal(2, 6, 3), dim=1, start=1, length=3),
    negative_start=Case(normal(5, 5), dim=-1, start=-3, length=3),
    partial_block=Case(normal(2, 1040), dim=1, start=3, length=1031),
    whole_axis=Case(normal(3, 4), dim=0, start=0, length=3),
    nan_left_out=Case(not_finite(2, 5), dim=1, start=3, length=1),
    length_zero=Case(normal(3, 4), dim=1, start=2, length=0),
    past_the_end=Invalid(normal(4), dim=0, start=2, length=3),
    negative_length=Invalid(normal(4), dim=0, start=2, length=-1),
    axis_out_of_range=Invalid(normal(4), dim=1, start=0, length=1),
)
