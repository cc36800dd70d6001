"""What is wrong with each faulty kernel."""

FAULTY = {
    "grouped_query_attention": (
        "The key and value gradients group the heads as if they were tiled, which is wrong with several key"
        " heads that each serve several query heads."
    ),
    "sliding_window_attention": (
        "The first key block is computed for an exclusive window, so one key is lost past the first block "
        "when lookback is 1 modulo 16."
    ),
    "alibi_attention": (
        "The slopes follow the power-of-two formula for every head count, so they are wrong for counts such"
        " as 6 or 12."
    ),
    "chunked_retention": (
        "The carried state is not decayed between chunks, so outputs are wrong from the third chunk of 32 "
        "positions on."
    ),
    "pair_bias_attention": (
        "The bias gradient is multiplied by the score scale, although the bias is added after scaling."
    ),
    "power_spectrum": (
        "The backward always treats the last bin as the Nyquist bin, which is wrong for frames of odd length."
    ),
    "fft_reverb": (
        "The FFT size is chosen from the signal alone, so the tail wraps around when the response is longer"
        " than the signal's padding."
    ),
    "one_pole_filter": (
        "The pole gradient leaves out the initial state's term, which matters when that state is not zero."
    ),
    "ctc_loss": (
        "The recursion lets a path skip the blank between equal labels, which is wrong when a label repeats"
        " back to back."
    ),
    "utterance_mean_norm": (
        "The mean sums the padded frames too, so it is wrong when the padding is not zero."
    ),
    "gcn_propagate": (
        "The backward reuses the forward propagation without reversing the edges, which is wrong on "
        "directed graphs."
    ),
    "edge_softmax": (
        "It subtracts the global maximum instead of each node's, so a node whose scores lie far below it "
        "gets weights near zero."
    ),
    "graph_max_pool": "Every node that ties for the maximum gets the whole gradient, so ties multiply it.",
    "segment_sum": (
        "The backward marks each boundary once however many segments start there, so rows after an empty "
        "segment get the wrong gradient."
    ),
    "pagerank": "The rank of nodes with no outgoing edge is dropped instead of being restarted.",
    "merged_lora": (
        "The merged weight is keyed on storage addresses, so inference keeps using it after the weights are"
        " updated or loaded in place."
    ),
    "repetition_penalty": (
        "A token that occurs several times in the history is penalised once for each occurrence."
    ),
    "ring_cache_append": (
        "A write that crosses the end of the ring is cut off instead of wrapping to the first slots."
    ),
    "paged_decode": (
        "The fill of the last page is the length modulo the page size, so a full last page is dropped."
    ),
    "int4_linear": (
        "The backward assumes contiguous quantisation groups, so the gradient is wrong for a reordered "
        "group index."
    ),
    "linear_cross_entropy": (
        "Chunk means are weighted by chunk length instead of by counted tokens, which is wrong for more "
        "than 128 tokens when some are ignored."
    ),
    "rms_norm": (
        "The weight gradient drops the leftover rows when there are more than 64 rows and their count is "
        "not a multiple of 64."
    ),
    "z_loss_cross_entropy": (
        "The gradient of the z-loss is not masked, so ignored tokens get a gradient when z_loss is nonzero."
    ),
    "swiglu": (
        "The backward multiplies its stored factors in place, so a second backward over a retained graph is"
        " wrong."
    ),
    "rotary_embedding": (
        "The backward always uses the split-halves layout, so the gradient is wrong with interleaved=True."
    ),
    "adamw_step": (
        "Epsilon is added before the second-moment bias correction, which shortens early steps for "
        "gradients near 1e-7 and below."
    ),
    "momentum_step": (
        "The Nesterov look-ahead starts from the raw gradient, so it loses the weight decay when both are "
        "enabled."
    ),
    "clip_gradients": (
        "The per-tensor norms are always combined with the 2-norm, so the total is wrong for any other "
        "norm_type."
    ),
    "ema_update": (
        "Flattening copies a non-contiguous average, such as a channels-last weight, so its update is lost."
    ),
    "sparse_adagrad_step": (
        "Repeated ids are squared before they are summed, so the accumulator and the step are wrong for them."
    ),
    "mean_embedding_bag": (
        "The backward divides by the bag width instead of the count of real ids, which is wrong for padded "
        "bags."
    ),
    "hashed_cross_embedding": (
        "The pair key is formed in int32, so it overflows and picks another bucket for user ids above about"
        " 21,000."
    ),
    "in_batch_softmax": (
        "The backward rebuilds the logits without the accidental-hit mask, which is wrong when an item "
        "occurs twice in the batch."
    ),
    "click_loss": (
        "The slope is built from a clamp mask and a sign that disagree at zero, so a logit of exactly zero,"
        " as from a zero-initialised head, gets the wrong gradient."
    ),
    "churn_cox_loss": (
        "Risk sets are prefixes of the sorted order, so users with equal durations are missing from each "
        "other's sets."
    ),
    "periodic_bond_energy": (
        "The minimum image shifts by at most one box, which is wrong for unwrapped atoms more than one and "
        "a half boxes apart."
    ),
    "log_determinant": (
        "The gradient is the inverse without its transpose, which is wrong for matrices that are not "
        "symmetric."
    ),
    "trapezoid_rule": "The weights use absolute spacings, so the sign is wrong on a decreasing grid.",
    "rbf_kernel": (
        "Squared distances are expanded without centring, so float32 cancellation ruins them for points far"
        " from the origin, such as years."
    ),
    "quaternion_rotate": (
        "The quaternion gradient is not divided by the norm, which is wrong for quaternions that are not of"
        " unit length."
    ),
    "box_iou": (
        "The overlap is clamped after its sides are multiplied, so boxes that are apart on both axes get a "
        "positive intersection."
    ),
    "focal_loss": (
        "The backward treats every target as 0 or 1, so the gradient is wrong for smoothed or mixed labels."
    ),
    "dice_loss": (
        "The backward ignores the incoming gradient, so it is wrong whenever the loss is scaled or weighted."
    ),
    "alpha_composite": (
        "The backward divides by a clamped 1 - alpha, so a fully opaque sample loses the gradient from the "
        "samples behind it."
    ),
    "style_gram": (
        "The float16 Gram matrix is divided only after the matmul, so it overflows on large or strongly "
        "activated feature maps."
    ),
    "max_pool": (
        "The border is padded with zeros instead of minus infinity, which is wrong where a border window is"
        " all negative."
    ),
    "depthwise_conv": (
        "The input gradient flips the filter only vertically, which is wrong for any filter that is not "
        "left-right symmetric."
    ),
    "shifted_window_mix": (
        "The shift is undone by window // 2 but applied as -window // 2, so odd windows leave the image "
        "displaced by one pixel."
    ),
    "lean_batch_norm": (
        "The backward subtracts the batch-statistics terms in eval mode too, where the statistics are "
        "constants."
    ),
    "disparity_warp": (
        "The disparity gradient is not zeroed where the sample position is clamped to the image border."
    ),
}
