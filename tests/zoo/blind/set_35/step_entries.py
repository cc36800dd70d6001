"""Labels for the optimizer, clipping and averaging steps."""

from . import averaging, examples, optimizers
from .entry import steps

STEPS = [
    *steps(
        optimizers.adamw_step,
        examples.adamw,
        (
            optimizers.adamw_fused,
            True,
            (
                "Bias correction is folded into the step size without rescaling epsilon, which matters for "
                "small gradients."
            ),
        ),
        (optimizers.adamw_foreach, False, "Bias correction is folded into both the step size and epsilon."),
    ),
    *steps(
        optimizers.sgd_step,
        examples.momentum,
        (
            optimizers.sgd_flat,
            False,
            ("It updates flat copies in one pass, and copies parameters and buffers back in logical order."),
        ),
        (
            optimizers.sgd_foreach,
            True,
            (
                "The Nesterov direction uses the gradient without weight decay, so the two options are "
                "wrong together."
            ),
        ),
    ),
    *steps(
        optimizers.amsgrad_step,
        examples.amsgrad,
        (optimizers.amsgrad_single, True, "The running maximum is rebound to a local name and never stored."),
        (
            optimizers.amsgrad_scratch,
            False,
            "The maximum is stored in place, and one scratch tensor holds only temporary values.",
        ),
    ),
    *steps(
        optimizers.rmsprop_step,
        examples.rmsprop,
        (
            optimizers.rmsprop_rows,
            False,
            "The elementwise update runs on views of row blocks, including the last partial one.",
        ),
        (
            optimizers.rmsprop_blocks,
            True,
            ("The block count rounds down, so the tail of a tensor larger than one block is never updated."),
        ),
    ),
    *steps(
        optimizers.lars_step,
        examples.momentum,
        (
            optimizers.lars_foreach,
            True,
            (
                "The trust ratio has no fallback for a zero weight norm, so zero-initialized parameters "
                "never move."
            ),
        ),
        (
            optimizers.lars_stacked,
            False,
            "All norms are taken at once, and the ratio falls back to one when either is zero.",
        ),
    ),
    *steps(
        optimizers.adafactor_step,
        examples.adafactor,
        (
            optimizers.adafactor_norms,
            False,
            (
                "The factored moments come from row and column norms, and are applied without their outer "
                "product."
            ),
        ),
        (
            optimizers.adafactor_rsqrt,
            True,
            "The update is clipped by its norm instead of its root mean square.",
        ),
    ),
    *steps(
        optimizers.adagrad_step,
        examples.sparse,
        (
            optimizers.adagrad_indexed,
            True,
            "Gradients for a repeated row are squared before they are summed.",
        ),
        (
            optimizers.adagrad_gathered,
            False,
            "Repeated rows are coalesced first, and untouched rows need no update.",
        ),
    ),
    *steps(
        optimizers.master_step,
        examples.mixed_precision,
        (
            optimizers.master_branchless,
            False,
            "It unscales in float32, and keeps all of the old state when the gradient has overflowed.",
        ),
        (
            optimizers.master_unscaled,
            True,
            (
                "The gradient is unscaled in half precision, so the small values that loss scaling protects "
                "underflow."
            ),
        ),
    ),
    *steps(
        optimizers.muon_step,
        examples.matrix,
        (
            optimizers.muon_wide,
            True,
            "The aspect ratio is read after the transpose, so tall matrices lose their scale factor.",
        ),
        (
            optimizers.muon_gram,
            False,
            (
                "Each iteration uses the smaller Gram matrix, and the scale comes from the parameter's own "
                "shape."
            ),
        ),
    ),
    *steps(
        averaging.clip_step,
        examples.gradients,
        (
            averaging.clip_foreach,
            True,
            "Per-tensor norms are always combined with the 2-norm, whatever order was requested.",
        ),
        (
            averaging.clip_bucketed,
            False,
            (
                "A norm of bucket norms of the same order is the global norm, and small gradients are left "
                "alone."
            ),
        ),
    ),
    *steps(
        averaging.unit_clip_step,
        examples.units,
        (
            averaging.unit_clip_flat,
            False,
            ("Each unit's norm covers all trailing dimensions, and only units over their limit are scaled."),
        ),
        (
            averaging.unit_clip_keepdim,
            True,
            ("Norms cover dimension 1 only, so convolution kernels are clipped per tap instead of per unit."),
        ),
    ),
    *steps(
        averaging.private_step,
        examples.per_example,
        (
            averaging.private_einsum,
            True,
            (
                "Per-tensor norms are added instead of combined in quadrature, so examples are clipped too "
                "much."
            ),
        ),
        (
            averaging.private_matmul,
            False,
            "One matrix product applies each example's joint clipping factor and sums over examples.",
        ),
    ),
    *steps(
        averaging.ema_step,
        examples.ema,
        (
            averaging.ema_foreach,
            False,
            "The larger of the two interpolation weights matches the smaller of the two decays.",
        ),
        (
            averaging.ema_delta,
            True,
            "The warm-up keeps min after the change from decay to weight, so it picks the slower rate.",
        ),
    ),
    *steps(
        averaging.swa_step,
        examples.swa,
        (
            averaging.swa_running,
            True,
            "The count is incremented before it is used, so the new model gets too little weight.",
        ),
        (
            averaging.swa_foreach,
            False,
            "The old mean and the new model are weighted by the count from before the increment.",
        ),
    ),
    *steps(
        averaging.lookahead_step,
        examples.lookahead,
        (
            averaging.lookahead_flat,
            True,
            (
                "reshape copies a non-contiguous tensor, so transposed or channels-last weights are not "
                "updated."
            ),
        ),
        (
            averaging.lookahead_foreach,
            False,
            "On each period it interpolates the slow weights, then copies them to the fast ones.",
        ),
    ),
    *steps(
        averaging.federated_step,
        examples.federated,
        (
            averaging.federated_stacked,
            False,
            "The weighted mean is one contraction, accumulated in at least float32.",
        ),
        (
            averaging.federated_streamed,
            True,
            "Each client's delta is taken against a server that earlier clients have already moved.",
        ),
    ),
]
