"""Labels and descriptions for the modules imported here."""

from . import (
    activations,
    attention,
    classification,
    norms,
    objectives,
    pooling,
    signals,
    transformers,
)
from .common import entry

ENTRIES = [
    entry(
        norms.build_gemma_rms_norm,
        True,
        "The input gradient is scaled by the weight, although the forward scales by one plus the weight.",
    ),
    entry(
        norms.build_welford_layer_norm,
        False,
        "Tile means and squared deviations are merged with Chan's formula, short last tile included.",
    ),
    entry(
        norms.build_group_norm,
        True,
        "The variance is the mean square less the squared mean, which cancels in float32 when the mean is"
        " large.",
    ),
    entry(
        norms.build_llama_rms_norm,
        False,
        "The bfloat16 inputs are widened for every reduction, and each result is rounded once.",
    ),
    entry(
        norms.build_batch_norm,
        True,
        "The running variance is updated with the biased batch variance instead of the unbiased one.",
    ),
    entry(
        norms.build_weight_norm,
        False,
        "The backward projects the gradient off the saved direction of each row.",
    ),
    entry(
        norms.build_residual_layer_norm,
        True,
        "The weight gradient is summed over four equal row groups, so leftover rows are dropped.",
    ),
    entry(
        norms.build_observation_scaler,
        False,
        "The in-place merge of running moments equals the pooled mean and variance, and stops in eval mode.",
    ),
    entry(
        attention.build_flash_attention,
        False,
        "The online softmax rescales its sum and accumulator for every key tile, and the backward "
        "recomputes tiles.",
    ),
    entry(
        attention.build_prefill_attention,
        True,
        "The causal mask is aligned to the first key instead of the last, which is wrong with a cached "
        "prefix.",
    ),
    entry(
        attention.build_grouped_query_attention,
        True,
        "Key and value gradients are summed over strided query heads, although each group is consecutive.",
    ),
    entry(
        attention.build_linear_attention,
        False,
        "Each chunk adds its causal part to the carried state's, and the gradients are the same scan, "
        "permuted.",
    ),
    entry(
        attention.build_softcap_attention,
        True,
        "The backward omits the derivative of the tanh that caps the logits.",
    ),
    entry(
        attention.build_sink_attention,
        False,
        "The sink joins the softmax maximum and denominator, and gets the gradient of a key whose value "
        "is zero.",
    ),
    entry(
        attention.build_sliding_window_attention,
        True,
        "The number of earlier key blocks is rounded down, so long sequences lose keys that are in the "
        "window.",
    ),
    entry(
        transformers.build_rope,
        True,
        "The table cache is not keyed by the base, so a call with another base reuses the first call's "
        "angles.",
    ),
    entry(
        transformers.build_partial_rope,
        False,
        "The cached table is keyed by width, base, dtype and device, and is rebuilt when a longer "
        "sequence arrives.",
    ),
    entry(
        transformers.build_relative_position_bias,
        False,
        "The bias is a window view of one gathered row, and the backward sums each diagonal into its bucket.",
    ),
    entry(
        transformers.build_ring_cache_write,
        True,
        "Tokens that run past the end of the ring buffer are dropped instead of wrapping to its start.",
    ),
    entry(
        transformers.build_merge_attention_states,
        False,
        "Two partial outputs are weighted by sigmoids of the gap in their log-sum-exps, which cannot "
        "overflow.",
    ),
    entry(
        transformers.build_top_k_router,
        True,
        "The backward treats the sum that renormalises the chosen gates as a constant.",
    ),
    entry(
        transformers.build_expert_matmul,
        False,
        "Tokens are sorted by expert and put back afterwards, and an idle expert gets a zero gradient.",
    ),
    entry(
        classification.build_cross_entropy,
        True,
        "The backward divides by all rows, although the forward averages over the rows that are not ignored.",
    ),
    entry(
        classification.build_z_loss_cross_entropy,
        False,
        "Vocabulary tiles share one row maximum, and ignored rows add to neither the loss nor the gradient.",
    ),
    entry(
        classification.build_fused_linear_cross_entropy,
        True,
        "The gradients are computed in the forward, and only the hidden state's is scaled by the upstream"
        " gradient.",
    ),
    entry(
        classification.build_weighted_bce,
        False,
        "Both log-sigmoids are evaluated stably, and logits, soft targets and class weights all get "
        "gradients.",
    ),
    entry(
        classification.build_focal_loss,
        True,
        "The derivative of the modulating factor lacks its factor of gamma.",
    ),
    entry(
        classification.build_distillation_kl,
        True,
        "A teacher probability of exactly zero gives zero times minus infinity, so the loss is NaN.",
    ),
    entry(
        classification.build_info_nce,
        False,
        "Row blocks of the similarity matrix are recomputed in the backward, with the diagonal offset for"
        " each block.",
    ),
    entry(objectives.build_huber_loss, True, "The backward clips the residual at one instead of at delta."),
    entry(
        objectives.build_dice_loss,
        False,
        "The quotient rule is applied to each sample's saved overlap and mass.",
    ),
    entry(
        objectives.build_cox_likelihood,
        False,
        "A sorted log-cumsum-exp gives each risk set, and tied times all read the end of their run.",
    ),
    entry(
        objectives.build_preference_loss,
        True,
        "The loss takes the log of a sigmoid, which underflows to minus infinity for a large negative "
        "margin.",
    ),
    entry(
        objectives.build_ensemble_crps,
        False,
        "The pairwise spread comes from ranks, and tied members share their mean rank as the pairwise sum"
        " requires.",
    ),
    entry(activations.build_bias_gelu, True, "The derivative of the cubic term lacks its factor of three."),
    entry(
        activations.build_sparsemax,
        False,
        "The sorted threshold gives the simplex projection, and the backward centres the gradient on its "
        "support.",
    ),
    entry(
        activations.build_prelu,
        True,
        "The backward picks the branch from the sign of the output, which is wrong once a learned slope "
        "is negative.",
    ),
    entry(
        activations.build_snake,
        False,
        "Both gradients follow from the double-angle identity, with the same guarded reciprocal as the "
        "forward.",
    ),
    entry(
        activations.build_swiglu,
        True,
        "The backward overwrites the upstream gradient, which corrupts any other branch that shares it.",
    ),
    entry(
        activations.build_packed_geglu,
        False,
        "The float16 halves are widened, and the backward recomputes the Gaussian's density and "
        "distribution.",
    ),
    entry(
        activations.build_tempered_softmax,
        True,
        "The backward always reduces over the last dimension, whichever one the forward normalised.",
    ),
    entry(
        activations.build_log1mexp,
        False,
        "The forward switches between expm1 and log1p at log two, and the derivative is stable on both "
        "sides.",
    ),
    entry(
        pooling.build_max_pool,
        True,
        "The backward stores instead of adding, so a maximum shared by overlapping windows gets only one "
        "gradient.",
    ),
    entry(
        pooling.build_adaptive_avg_pool,
        False,
        "Two averaging matrices use floor and ceiling bounds, so uneven and overlapping bins are exact.",
    ),
    entry(
        pooling.build_border_avg_pool,
        True,
        "The backward divides by the whole window, although the forward counts only the pixels inside the"
        " image.",
    ),
    entry(
        pooling.build_box_blur,
        False,
        "The zero-padded box filter is separable and self-adjoint, so two passes serve in both directions.",
    ),
    entry(
        pooling.build_bilinear_sample,
        True,
        "The point gradient scales x by the height and y by the width, which is wrong for images that are"
        " not square.",
    ),
    entry(
        pooling.build_total_variation,
        False,
        "Each smoothed difference sends equal and opposite gradients to its two pixels.",
    ),
    entry(
        pooling.build_pixel_shuffle,
        True,
        "The backward exchanges the row and column offsets within each upscaled cell.",
    ),
    entry(
        pooling.build_box_iou,
        True,
        "The overlap is clamped after its sides are multiplied, so boxes apart on both axes appear to "
        "intersect.",
    ),
    entry(
        signals.build_im2col_conv,
        False,
        "The columns are rebuilt for the weight gradient and folded with the same geometry for the input "
        "gradient.",
    ),
    entry(
        signals.build_causal_depthwise_conv,
        True,
        "The weight gradient steps through the input one sample per tap, whatever the dilation.",
    ),
    entry(
        signals.build_winograd_conv,
        False,
        "The F(2, 3) transform is exact, and an odd output length is padded and trimmed.",
    ),
    entry(
        signals.build_fft_long_conv,
        True,
        "The transform size covers the signal but not the filter's tail, so lengths near a power of two "
        "wrap round.",
    ),
    entry(
        signals.build_overlap_add,
        False,
        "Windowed frames are accumulated by index, and the backward frames the gradient with the same hop.",
    ),
]
