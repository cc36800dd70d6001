"""Why each sound kernel is right."""

SOUND = {
    "tiled_causal_attention": (
        "Runs an online softmax over key tiles and rebuilds each tile from the saved row maximum and sum."
    ),
    "gated_scan": "Uses a doubling scan with no division, and the same scan in reverse for the gradients.",
    "sink_attention": (
        "Folds the sink logit into the softmax denominator and takes its gradient from the leftover mass."
    ),
    "latent_attention": (
        "Absorbs the key and value projections into the query and the output, which only reorders the "
        "matmuls."
    ),
    "merge_attention_states": (
        "Weights the two partial results by a sigmoid of their log-sum-exp gap and differentiates both "
        "outputs."
    ),
    "overlap_add": (
        "Scatters all frames at once and reads the gradient back through the same index, for any hop."
    ),
    "snake": (
        "Recomputes the phase in the backward and differentiates alpha in both the sine and the divisor."
    ),
    "snr_loss": (
        "Saves only the two energies and rebuilds the error signal for the gradients of both inputs."
    ),
    "cepstral_transform": (
        "Computes the DCT-II and its transpose with zero-padded FFTs, for even and odd lengths."
    ),
    "polyphase_upsample": (
        "Filters each output phase with its own taps, which equals filtering the zero-stuffed signal."
    ),
    "weighted_aggregate": (
        "Streams the edges in tiles and accumulates parallel edges and self-loops in both passes."
    ),
    "edge_cosine": (
        "Normalises each node once and projects the accumulated gradient, with eps inside the square root."
    ),
    "attention_readout": (
        "Shifts the scores by each graph's own maximum, and an empty graph pools to zeros."
    ),
    "polynomial_filter": (
        "Evaluates the filter by Horner's rule on sparse products instead of forming powers of the "
        "adjacency matrix."
    ),
    "edge_conv": (
        "Averages the differences before the matmul, which is the same linear map, and leaves isolated "
        "nodes at zero."
    ),
    "cached_positions": (
        "The table is rebuilt whenever the width, dtype or base changes or a later position is needed."
    ),
    "split_decode": (
        "Each split keeps its own float32 maximum and sum, and splits beyond a sequence's length get zero "
        "weight."
    ),
    "int8_linear": (
        "Accumulates int8 weight tiles in float32 and applies the channel scales once at the end."
    ),
    "batched_adapters": (
        "Groups the tokens by adapter, skips those with a negative id and leaves unused adapters a zero "
        "gradient."
    ),
    "streaming_conv": (
        "Convolves the history and the whole chunk at once and stores the same trailing samples as single "
        "steps do."
    ),
    "routed_experts": (
        "Sorts the token and expert pairs into one matmul per expert and accumulates every pair, repeats "
        "included."
    ),
    "add_layer_norm": (
        "Adds and normalises in float32, saves the row statistics and rounds each result once."
    ),
    "distillation_loss": (
        "Recomputes both softmaxes tile by tile and differentiates the KL divergence for student and teacher."
    ),
    "geglu": ("Writes tanh GELU as a sigmoid and recomputes it, with its exact derivative, in the backward."),
    "token_logprob_entropy": (
        "Both outputs are differentiated from one recomputed log-softmax and the saved entropy."
    ),
    "lamb_step": (
        "Fuses the moment updates and falls back to a trust ratio of one when either norm is zero."
    ),
    "adafactor_step": (
        "Scales by the row and column factors separately, which equals dividing by the root of their outer "
        "product."
    ),
    "master_weight_step": (
        "Unscales the half gradient in float32, skips the whole step on overflow and rounds only the "
        "working copy."
    ),
    "muon_step": (
        "Runs the Newton-Schulz polynomial on the smaller Gram matrix, which commutes with transposition."
    ),
    "running_moments": (
        "Merges block means and variances with Chan's formula, which equals pooling all the samples."
    ),
    "factorisation_machine": (
        "Pairs each field with the running sum of the earlier ones, which covers every pair once."
    ),
    "dot_interaction": (
        "Scatters the gradient into a triangle and symmetrises it, which doubles the diagonal as "
        "self-products require."
    ),
    "cross_layer": (
        "Saves only the low-rank activations and recomputes the projection for the product rule."
    ),
    "bpr_loss": "Uses the stable log-sigmoid and accumulates the gradients of repeated users and items.",
    "quotient_embedding": (
        "Gathers the factors again in the backward and accumulates the rows that several ids share."
    ),
    "tridiagonal_solve": (
        "Uses the Thomas algorithm and its transpose, and refuses systems that are not diagonally dominant."
    ),
    "chebyshev_series": (
        "Sums the series by Clenshaw's recurrence and takes the derivative from polynomials of the second "
        "kind."
    ),
    "spectral_diffusion": (
        "Applies all the periodic explicit steps as one Fourier multiplier, and refuses rates at which they"
        " are unstable."
    ),
    "leave_one_out_product": (
        "Multiplies prefix and suffix products and never divides, so zeros are handled exactly."
    ),
    "softened_potential": (
        "Tiles the sources and recomputes the separations from differences, with softening that keeps "
        "coincident points finite."
    ),
    "total_variation": (
        "The gradient is the negative divergence of the normalised differences, with eps keeping flat "
        "regions smooth."
    ),
    "soft_argmax": (
        "Takes the expected coordinates from the two marginals and differentiates them around the saved "
        "means."
    ),
    "nearest_distance": (
        "Searches the cloud in tiles, keeps the first of equal minima and sends the gradient to the saved "
        "winner."
    ),
    "modulated_conv": (
        "Scales the activations before and after one shared convolution, which equals demodulating a filter"
        " for each sample."
    ),
    "gated_residual": (
        "Multiplies in float32 and reduces the gate gradient over the tokens before rounding it."
    ),
    "group_norm_silu": (
        "Saves only the group statistics and recomputes the normalised activations for the fused backward."
    ),
    "adaptive_pool": (
        "Pools with two small averaging matrices whose overlapping bins match the floor and ceiling rule."
    ),
    "winograd_conv": (
        "Winograd F(2, 3) tiles cover odd sizes by padding and cropping and give the same convolution."
    ),
    "bilinear_resize": (
        "Builds the two interpolation matrices from tent weights, for either corner convention, and "
        "transposes them in the backward."
    ),
    "patch_embedding": (
        "Turns the strided convolution into one matmul and gives the cropped border a zero gradient."
    ),
}
