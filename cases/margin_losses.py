from harness import Case, Invalid, constant, indices, normal, positive, values
from harness.model.dtypes import WIDE_FLOATS
from harness.reference.margin_losses import (
    cosine_embedding_loss,
    hinge_embedding_loss,
    margin_ranking_loss,
    multi_margin_loss,
    triplet_margin_loss,
)

from ._catalogue import cases
from ._losses import reduction_cases, signs
from ._rows import late_peak, scaled_rows, zero_row


def alternating(count):
    return constant(values([(-1) ** index for index in range(count)]))


def vectors(count, *shape, mean=0.0):
    return [normal(*shape, mean=mean)] * count


margin_ranking_loss_cases = cases(
    margin_ranking_loss,
    margin=Case(normal(24), normal(24), signs(24), margin=0.75),
    **reduction_cases(normal, normal, signs),
    broadcast=Case(normal(3, 1), normal(1, 4), signs(3, 4), margin=1.5, reduction="sum"),
    on_the_margin=Case(
        values([2, 1, 0, 3]), values([1, 2, 0, 0]), alternating(4), margin=1.0, reduction="none"
    ),
    rank_mismatch=Invalid(normal(3, 4), normal(3, 4), signs(4)),
)

hinge_embedding_loss_cases = cases(
    hinge_embedding_loss,
    margin=Case(values([-1, -1, 0.5, 0.5, 1.5, 1.5, 3, 3]), alternating(8), margin=2.0, reduction="none"),
    **reduction_cases(lambda *shape: normal(*shape, mean=0.5), signs),
    broadcast=Case(normal(3, 1), signs(3, 4), margin=0.25, reduction="sum"),
    on_the_margin=Case(values([1, 1, 0, 0]), alternating(4), reduction="none"),
    shape_mismatch=Invalid(normal(3, 4), signs(3)),
)

cosine_embedding_loss_cases = cases(
    cosine_embedding_loss,
    mean=Case(*vectors(2, 8, 5), alternating(8)),
    margin=Case(*vectors(2, 24, 4, mean=0.7), alternating(24), margin=0.4, reduction="none"),
    partial_block=Case(late_peak(2, 1031, peak=30), late_peak(2, 1031, peak=30), alternating(2), margin=-0.5),
    negative_margin=Case(*vectors(2, 12, 5), alternating(12), margin=-0.5, reduction="sum"),
    mixed_scales=Case(scaled_rows(normal(4, 5), 1e-5, 1, 300), normal(4, 5), alternating(4)).only(
        *WIDE_FLOATS
    ),
    zero_row=Case(zero_row(normal(3, 5)), normal(3, 5), alternating(3), reduction="none").only(*WIDE_FLOATS),
    unbatched=Case(*vectors(2, 5), constant(values(1))),
    empty_batch=Case(*vectors(2, 0, 5), signs(0), reduction="sum"),
    rank_mismatch=Invalid(*vectors(2, 3, 5), signs(3, 1)),
    shape_mismatch=Invalid(normal(3, 5), normal(3, 4), signs(3)),
)

triplet_margin_loss_cases = cases(
    triplet_margin_loss,
    mean=Case(*vectors(3, 8, 5)),
    swap=Case(*vectors(3, 12, 4), swap=True, margin=0.25, reduction="none"),
    partial_block=Case(normal(2, 1031), late_peak(2, 1031, peak=40), normal(2, 1031), margin=20.0),
    one_norm=Case(*vectors(3, 8, 4), p=1, margin=2.0, reduction="sum"),
    three_norm_swap=Case(*vectors(3, 8, 4), p=3, eps=0.5, swap=True),
    extra_axis=Case(*vectors(3, 2, 3, 4), reduction="none"),
    broadcast=Case(normal(1, 4), normal(6, 4), normal(6, 4), swap=True),
    coincident=Case(*[zero_row(normal(3, 4))] * 2, normal(3, 4), margin=8.0).only(*WIDE_FLOATS),
    unbatched=Case(*vectors(3, 5), margin=5.0),
    empty_batch=Case(*vectors(3, 0, 5), reduction="sum"),
    rank_mismatch=Invalid(normal(3, 4), normal(3, 4), normal(4)),
    negative_margin=Invalid(*vectors(3, 3, 4), margin=-1.0),
)

multi_margin_loss_cases = cases(
    multi_margin_loss,
    mean=Case(normal(6, 5), indices(6, high=5)),
    squared=Case(
        normal(6, 5), indices(6, high=5), p=2, margin=0.5, weight=constant(positive(5)), reduction="none"
    ),
    partial_block=Case(normal(2, 1031), indices(2, high=1031), reduction="sum"),
    on_the_margin=Case(values([[2, 1, 0], [0, 1, 1]]), values([0, 1], "int64"), reduction="none"),
    unbatched=Case(normal(5), indices(high=5), margin=3.0),
    empty_batch=Case(normal(0, 5), indices(0, high=5), reduction="sum"),
    no_such_class=Invalid(normal(2, 3), values([0, 3], "int64")),
    cubed=Invalid(normal(2, 3), indices(2, high=3), p=3),
)
