"""`values`: other arguments, labels, indices and masks; inputs scaled, shifted, tied, zeroed and masked."""

from harness.checks.values import (
    arguments,
    cotangents,
    halves,
    indices,
    magnitudes,
    masks,
    patterns,
    special_points,
)
from harness.variants.variant import by_name

VARIANTS = by_name(
    arguments.flags,
    arguments.numbers,
    arguments.constants,
    indices.ignored_labels,
    indices.repeated_indices,
    indices.boundaries,
    *patterns.VARIANTS,
    magnitudes.scaled,
    cotangents.cotangents,
    magnitudes.unnormalised,
    magnitudes.asymmetric,
    special_points.ties,
    halves.halves,
    special_points.zeros,
    magnitudes.outside,
    masks.masks,
    masks.left_padding,
    indices.empty_sequence,
    special_points.saturated,
    magnitudes.small,
    special_points.zero_row,
    masks.masked,
    magnitudes.large,
    magnitudes.beyond_float16,
    magnitudes.shifted,
)
