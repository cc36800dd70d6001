from harness import Case, Invalid, normal
from harness.reference.diagonals import diag_embed, diagonal, tril, triu

from ._catalogue import moving_cases
from ._moving import not_finite

diagonal_cases = moving_cases(
    diagonal,
    batch_above=Case(normal(2, 4, 5), offset=2),
    swapped_axes_below=Case(normal(4, 4, 4), offset=-1, dim1=2, dim2=0),
    tall=Case(normal(5, 3)),
    leading_axes=Case(normal(3, 3, 3), offset=1, dim1=0, dim2=1),
    first_and_last_axes=Case(normal(3, 3, 3), dim1=0),
    past_a_block=Case(normal(37, 35), offset=-1),
    offset_outside=Case(normal(3, 4), offset=5),
    empty_batch=Case(normal(0, 3, 3)),
    same_axis=Invalid(normal(3, 3), dim1=1, dim2=-1),
    vector=Invalid(normal(3)),
)

diag_embed_cases = moving_cases(
    diag_embed,
    batch_above=Case(normal(2, 3), offset=2),
    swapped_axes_below=Case(normal(4, 3), offset=-1, dim1=2, dim2=0),
    past_a_block=Case(normal(37)),
    leading_axes=Case(normal(3, 3), dim1=0, dim2=1),
    first_and_last_axes=Case(normal(3, 3), dim1=0),
    not_finite=Case(not_finite(4)),
    one_element=Case(normal(1), offset=-2),
    empty_batch=Case(normal(0, 3)),
    same_axis=Invalid(normal(3), dim1=1, dim2=-1),
    axis_out_of_range=Invalid(normal(3), dim1=2),
)


def triangle_cases(op):
    return moving_cases(
        op,
        batch_above=Case(normal(2, 4, 5), diagonal=1),
        tall_below=Case(normal(6, 4), diagonal=-2),
        past_a_block=Case(normal(35, 37)),
        not_finite=Case(not_finite(4, 4)),
        far_above=Case(normal(3, 4), diagonal=9),
        far_below=Case(normal(3, 4), diagonal=-9),
        one_row=Case(normal(2, 1, 4), diagonal=1),
        empty_batch=Case(normal(0, 3, 3)),
        vector=Invalid(normal(3)),
    )


tril_cases = triangle_cases(tril)
triu_cases = triangle_cases(triu)
