import numpy as np

from harness import Case, Invalid, constant, indices, normal, uniform, values
from harness.reference.detection import box_iou, deformable_attention, roi_align, sigmoid_focal_loss

from ._aligned import fast
from ._catalogue import cases
from ._losses import bits, reduction_cases
from ._moving import at


def boxes(count, low=0.0, high=2.0):
    """Their corners start between `low` and `high`, and their sides are 1 to 3 long."""

    def corners(draws):
        start = low + (high - low) * draws[:, :2]
        return np.concatenate([start, start + 1 + 2 * draws[:, 2:]], 1)

    return uniform(count, 4).map(corners)


def regions(*corners):
    return constant(values(corners)), at([0] * len(corners))


roi_align_cases = cases(
    roi_align,
    batch=Case(normal(2, 3, 6, 7), constant(boxes(4, high=3)), at([1, 0, 1, 1]), output_size=(2, 3)),
    aligned_and_scaled=Case(
        normal(1, 2, 5, 6),
        *regions([1, 2, 11, 9], [0, 0, 5, 7]),
        output_size=(3, 2),
        spatial_scale=0.5,
        sampling_ratio=3,
        aligned=True,
    ),
    partial_block=Case(
        normal(1, 67, 4, 4), *regions([0.5, 0.25, 3, 3.5]), output_size=(2, 2), sampling_ratio=1
    ),
    over_the_edges=Case(normal(1, 2, 4, 5), *regions([-3.25, -2.25, 8.5, 7.5]), output_size=(4, 4)),
    within_a_pixel=Case(normal(1, 2, 4, 4), *regions([1.25, 2, 1.5, 2]), output_size=(2, 2)),
    many_boxes=Case(normal(1, 1, 5, 5), constant(boxes(300)), indices(300, high=1), output_size=(1, 1)),
    no_boxes=Case(normal(1, 2, 4, 4), constant(boxes(0)), indices(0, high=1), output_size=(2, 2)),
    no_such_image=Invalid(normal(1, 2, 4, 4), constant(boxes(1)), at([1]), output_size=(2, 2)),
)

box_iou_cases = cases(
    box_iou,
    # They hold the origin, so a box stays one when a coordinate is set to zero.
    overlapping=Case(boxes(4, -0.9, -0.1), boxes(5, -0.9, -0.1)),
    generalized=Case(boxes(5, high=4), boxes(4, high=4), generalized=True),
    partial_block=Case(boxes(2), boxes(131)),
    nested_and_apart=Case(
        values([[0, 0, 8, 6]]), values([[1, 2, 3, 5], [9, 7, 11, 8], [9, 1, 12, 3]]), generalized=True
    ),
    shared_edges=Case(
        values([[0, 0, 2, 2]]), values([[0, 0, 2, 2], [2, 0, 3, 1], [0, 1, 3, 3]]), generalized=True
    ),
    no_boxes=Case(boxes(0), boxes(3)),
    five_coordinates=Invalid(normal(2, 5), boxes(3)),
)

sigmoid_focal_loss_cases = cases(
    sigmoid_focal_loss,
    unweighted=Case(normal(4, 9, std=2), constant(bits(4, 9)), alpha=-1, gamma=1.5),
    **reduction_cases(normal, bits) | {"mean": Case(normal(4, 5), constant(bits(4, 5)), reduction="mean")},
    soft_targets=Case(normal(4, 9), constant(uniform(4, 9)), alpha=0.6),
    no_focus=Case(normal(4, 9), constant(bits(4, 9)), gamma=0.0),
    confident=Case(values([-200, -30, -8, 8, 30, 200] * 2), constant(values([0] * 6 + [1] * 6))),
    shape_mismatch=Invalid(normal(3, 4), constant(bits(4))),
)


def sampling(shapes, batch=1, queries=3, heads=2, width=3, points=2, low=0.05, high=0.95):
    each = batch, queries, heads, len(shapes), points
    value = normal(batch, sum(rows * columns for rows, columns in shapes), heads, width)
    return {
        "value": value,
        "locations": uniform(*each, 2, low=low, high=high),
        "weights": uniform(*each),
        "shapes": shapes,
    }


deformable_attention_cases = cases(
    deformable_attention,
    two_levels=Case(**sampling([(3, 5), (2, 3)], batch=2)),
    over_the_edges=Case(**sampling([(3, 3)], queries=6, low=-0.4, high=1.4)),
    partial_block=Case(**sampling([(3, 5)], queries=67, heads=1, points=1)),
    same_pixels_in_other_shapes=Case(**sampling([(5, 3), (3, 2)], batch=2)),
    one_pixel=Case(**sampling([(1, 1)])),
    head_32=fast(**sampling([(5, 5), (3, 3)], queries=4, width=32, points=4)),
    too_few_pixels=Invalid(**sampling([(2, 2)]) | {"shapes": [(2, 3)]}),
)
