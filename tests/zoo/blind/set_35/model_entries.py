"""Labels for the attention, language and vision modules."""

from . import attention, examples, language, vision
from .entry import modules

MODELS = [
    *modules(
        examples.features(2, 6, 16),
        (
            attention.SdpaGroupedAttention,
            True,
            "Key and value heads are tiled instead of interleaved, so query heads read the wrong group.",
        ),
        (
            attention.FoldedGroupedAttention,
            False,
            (
                "The query heads of a group are folded into the row axis, where attention treats them "
                "independently."
            ),
        ),
    ),
    *modules(
        examples.memory,
        (
            attention.OnlineCrossAttention,
            False,
            (
                "The online softmax rescales both running sums, and its finite starting peak survives fully "
                "masked tiles."
            ),
        ),
        (
            attention.VarlenCrossAttention,
            True,
            ("The mask is reduced to a length, so left padding or a mask with holes reads the wrong keys."),
        ),
    ),
    *modules(
        examples.features(2, 6, 8),
        (
            attention.TableRotary,
            True,
            ("The cache key omits the offset, so a later call of the same length reuses the old positions."),
        ),
        (
            attention.ComplexRotary,
            False,
            (
                "Complex multiplication is the same rotation, and the phase cache is keyed on offset, "
                "length and device."
            ),
        ),
    ),
    *modules(
        examples.features(2, 7, 16),
        (
            attention.BlockDecoder,
            False,
            "Each block of queries skips only the keys that the causal mask would hide.",
        ),
        (
            attention.SdpaDecoder,
            True,
            (
                "The causal mask is aligned to the top left, which is wrong when several queries follow a "
                "nonzero start."
            ),
        ),
    ),
    *modules(
        examples.features(2, 10, 8),
        (
            attention.ChunkedLocalAttention,
            True,
            ("The window admits one key too many, which shows once the sequence is longer than the window."),
        ),
        (
            attention.BandedLocalAttention,
            False,
            "Only the band of scores is computed, and the padding before the first token is masked.",
        ),
    ),
    *modules(
        examples.features(2, 5, 24),
        (
            language.FusedRmsNorm,
            True,
            (
                "The backward applies the weight after the projection instead of before, which is right "
                "only for uniform weights."
            ),
        ),
    ),
    *modules(
        examples.half_rows,
        (
            language.LeanRmsNorm,
            False,
            (
                "It accumulates bfloat16 inputs in float32, and rebuilds the normalized input from the "
                "saved statistic."
            ),
        ),
    ),
    *modules(
        examples.tokens,
        (
            language.CheckpointedTokenLoss,
            False,
            (
                "Recomputed chunks give summed losses, which are divided once by the number of counted "
                "targets."
            ),
        ),
        (
            language.ChunkedTokenLoss,
            True,
            "The mean divides by all targets, including those that are ignored.",
        ),
    ),
    *modules(
        examples.features(2, 5, 8),
        (
            language.GroupedExperts,
            True,
            ("Indexed += does not accumulate over repeated tokens, so each token keeps one expert's output."),
        ),
        (
            language.SortedExperts,
            False,
            ("Tokens are sorted by expert, restored by the inverse permutation and summed with their gates."),
        ),
    ),
    *modules(
        examples.features(2, 5, 12),
        (
            language.MergedLora,
            True,
            (
                "The weight merged for inference is never invalidated, so evaluation after more training "
                "uses old weights."
            ),
        ),
        (
            language.StackedLora,
            False,
            (
                "It merges the adapter for large batches and stacks it for small ones, from the current "
                "weights each time."
            ),
        ),
    ),
    *modules(
        examples.features(2, 5, 8),
        (
            language.RecomputedSwiglu,
            False,
            "The backward recomputes the gated activation and uses the exact derivative of SiLU.",
        ),
        (
            language.FusedSwiglu,
            True,
            "The SiLU derivative uses the activated gate where the raw gate belongs.",
        ),
    ),
    *modules(
        examples.features(2, 6, 5),
        (
            language.TreeCrf,
            False,
            (
                "Log-space matrix products are associative, and the tree carries an unpaired step forward "
                "in order."
            ),
        ),
        (
            language.MatmulCrf,
            True,
            "F.linear transposes the transition matrix, so transitions are scored backwards.",
        ),
    ),
    *modules(
        examples.image(4),
        (vision.FusedBatchNormAct, True, "The running variance is updated with the biased estimate."),
        (
            vision.ShardedBatchNormAct,
            False,
            (
                "Shard moments are merged by Chan's formula, and the running variance gets the unbiased "
                "estimate."
            ),
        ),
    ),
    *modules(
        examples.image(3),
        (
            vision.UnfoldedConvNorm,
            False,
            (
                "The convolution is a matrix product, and evaluation folds the current statistics into "
                "weight and bias."
            ),
        ),
        (
            vision.MergedConvNorm,
            True,
            ("The evaluation path does not scale the convolution's bias when it folds in the normalization."),
        ),
    ),
    *modules(
        examples.features(2, 4, 6, 4),
        (
            vision.ConvPatchMerge,
            False,
            ("The linear weight is rearranged into a strided kernel, with odd sizes padded at the far edge."),
        ),
        (
            vision.StridedPatchMerge,
            True,
            "Odd sizes are padded on both sides, which shifts every patch by one pixel.",
        ),
    ),
    *modules(
        examples.conditioned,
        (
            vision.MomentFilmNorm,
            True,
            (
                "The variance is a difference of raw moments, which cancels when the mean is large beside "
                "the spread."
            ),
        ),
        (
            vision.ChannelFilmNorm,
            False,
            (
                "Group variance is the sum of the variances within and between channels, taken on centred "
                "data."
            ),
        ),
    ),
    *modules(
        examples.image(3),
        (vision.TransposedUpsample, True, "The kernel is not flipped for the transposed convolution."),
        (
            vision.SubpixelUpsample,
            False,
            "Each of the four output phases gets its own summed kernel, applied at the low resolution.",
        ),
    ),
    *modules(
        examples.boxes,
        (
            vision.PackedBoxLoss,
            True,
            (
                "The overlap area is clamped instead of its sides, so boxes apart on both axes appear to "
                "overlap."
            ),
        ),
    ),
    *modules(
        examples.detections,
        (
            vision.AnalyticFocalLoss,
            False,
            ("The closed-form backward works in log space and includes the derivative of the focal weight."),
        ),
        (
            vision.WeightedFocalLoss,
            True,
            "The focal weight is computed without a gradient, so the backward omits its derivative.",
        ),
    ),
]
