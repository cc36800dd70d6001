import numpy as np

from harness import Case, Invalid, constant, indices, masked, normal, positive, uniform, values, with_value
from harness.reference.class_losses import cross_entropy, linear_cross_entropy, nll_loss

from ._aligned import fast
from ._catalogue import cases
from ._rows import extreme_rows, late_peak, log_probabilities, probabilities, scaled_rows


def labels(*classes):
    return values(classes, "int64")


def padded_labels(*shape, high, ignored=-100):
    """Class indices, every third of which is to be ignored."""
    return with_value(indices(*shape, high=high), ignored, np.s_[..., ::3])


def class_weights(classes):
    return constant(uniform(classes, low=0.2, high=3.0))


def index_cases(scores):
    """What cross_entropy and nll_loss share; `scores(*shape)` draws their input."""
    return {
        "ignored": Case(scores(7, 5), padded_labels(7, high=5)),
        "partial_block": Case(scores(3, 1031), labels(0, 1030, 515), reduction="none"),
        "weighted_ignored": Case(
            scores(8, 5), padded_labels(8, high=5, ignored=2), class_weights(5), ignore_index=2
        ),
        "plain": Case(scores(6, 5), indices(6, high=5)),
        "sum": Case(scores(6, 5), padded_labels(6, high=5), class_weights(5), reduction="sum"),
        "ignored_none": Case(
            scores(6, 5), padded_labels(6, high=5, ignored=0), ignore_index=0, reduction="none"
        ),
        "all_ignored": Case(scores(3, 5), labels(-100, -100, -100), reduction="sum"),
        "extra_axes": Case(scores(2, 4, 3, 5), padded_labels(2, 3, 5, high=4), class_weights(4)),
        "extra_axis_none": Case(scores(2, 4, 3), indices(2, 3, high=4), class_weights(4), reduction="none"),
        "many_samples": Case(scores(1031, 3), padded_labels(1031, high=3)),
        "masked_classes": Case(masked(scores(4, 8)), indices(4, low=4, high=8)),
        "unbatched": Case(scores(5), indices(high=5)),
        "empty_batch": Case(scores(0, 5), indices(0, high=5), reduction="sum"),
        "aligned": fast(scores(16, 128), padded_labels(16, high=128), reduction="none"),
        "model_like": fast(scores(4, 2048), padded_labels(4, high=2048)),
        "batch_mismatch": Invalid(scores(4, 5), indices(3, high=5)),
        "weight_mismatch": Invalid(scores(4, 5), indices(4, high=5), class_weights(4)),
        "unknown_reduction": Invalid(scores(4, 5), indices(4, high=5), reduction="median"),
    }


nll_loss_cases = cases(
    nll_loss, **index_cases(lambda *shape: log_probabilities(*shape, axis=min(1, len(shape) - 1)))
)

cross_entropy_cases = cases(
    cross_entropy,
    **index_cases(normal),
    smoothed=Case(normal(7, 5), padded_labels(7, high=5), label_smoothing=0.2),
    smoothed_weighted=Case(normal(7, 5), padded_labels(7, high=5), class_weights(5), label_smoothing=0.3),
    smoothed_extra_axis=Case(
        normal(2, 4, 3), padded_labels(2, 3, high=4), reduction="none", label_smoothing=0.4
    ),
    soft_targets=Case(normal(6, 5), probabilities(6, 5)),
    # The gradient is softmax - target only if the target sums to one.
    unnormalized_targets=Case(normal(4, 5), constant(uniform(4, 5)), reduction="none"),
    soft_weighted_smoothed=Case(
        normal(2, 4, 3), probabilities(2, 4, 3, axis=1), positive(4), label_smoothing=0.2
    ),
    extreme_rows=Case(extreme_rows(4, 9), indices(4, high=9), reduction="none"),
    wide_range=Case(scaled_rows(normal(4, 9), 1, 60, 1e-3, 5), indices(4, high=9), reduction="none"),
    far_below_zero=Case(normal(3, 37, mean=-6), indices(3, high=37)),
    masked_blocks=Case(masked(normal(2, 2063)), labels(2062, 5), reduction="none"),
    # Longer than the largest block that kernels use, 32768.
    vocabulary=Case(late_peak(1, 33001, peak=11), labels(32999)).only("float32", "bfloat16"),
    smoothing_above_one=Invalid(normal(4, 5), indices(4, high=5), label_smoothing=1.5),
)


def head(samples, features, classes):
    """Hidden states, and an output layer that gives them logits of about unit size."""
    return normal(samples, features), normal(classes, features, std=features**-0.5)


linear_cross_entropy_cases = cases(
    linear_cross_entropy,
    ignored=Case(*head(7, 4, 5), padded_labels(7, high=5)),
    partial_block=Case(*head(3, 4, 1031), labels(0, 1030, 515), reduction="none"),
    biased_smoothed=Case(
        *head(7, 4, 5), padded_labels(7, high=5), linear_bias=normal(5), label_smoothing=0.2
    ),
    weighted=Case(
        *head(8, 4, 5), padded_labels(8, high=5, ignored=2), weight=class_weights(5), ignore_index=2
    ),
    sum=Case(*head(6, 6, 6), indices(6, high=6), linear_bias=normal(6), reduction="sum"),
    ignored_none=Case(*head(6, 3, 5), padded_labels(6, high=5, ignored=0), ignore_index=0, reduction="none"),
    all_ignored=Case(*head(2, 3, 5), labels(-100, -100), reduction="sum"),
    # A chunked kernel must divide by the count over all chunks, and the first ones here are all padding.
    many_samples=Case(*head(1031, 2, 3), with_value(indices(1031, high=3), -100, np.s_[:300])),
    many_features=Case(*head(2, 263, 3), indices(2, high=3)),
    large_logits=Case(
        scaled_rows(normal(4, 4), 1, 200, 1, 1), normal(6, 4), indices(4, high=6), reduction="none"
    ),
    soft_targets=Case(*head(4, 3, 5), constant(probabilities(4, 5))),
    unbatched=Case(normal(4), normal(5, 4), indices(high=5)),
    empty_batch=Case(*head(0, 4, 5), indices(0, high=5), reduction="sum"),
    aligned=fast(*head(16, 64, 32), padded_labels(16, high=32)),
    model_like=fast(*head(16, 128, 128), padded_labels(16, high=128), reduction="sum"),
    feature_mismatch=Invalid(normal(3, 4), normal(5, 3), indices(3, high=5)),
    batch_mismatch=Invalid(*head(3, 4, 5), indices(2, high=5)),
)
