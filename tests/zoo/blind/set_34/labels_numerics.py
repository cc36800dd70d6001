"""Labels and descriptions for the modules imported here."""

from . import geometry, graphs, linear, optimizers, physics, recurrences
from .common import entry

ENTRIES = [
    entry(
        graphs.build_padded_embedding,
        True,
        "The padding index is tested for truth, so row zero is trained when it is the padding row.",
    ),
    entry(
        graphs.build_edge_softmax,
        False,
        "Each node's scores are shifted by their own maximum, and the backward reduces within each node.",
    ),
    entry(
        graphs.build_scatter_mean,
        True,
        "A segment with no members is divided by a zero count and becomes NaN instead of zero.",
    ),
    entry(
        graphs.build_weighted_embedding_bag,
        False,
        "Repeated ids are merged before one write per row, and the sample weights get their dot products.",
    ),
    entry(
        graphs.build_graph_propagate,
        True,
        "The backward sends gradients along the edges instead of against them, which is wrong on a "
        "directed graph.",
    ),
    entry(
        graphs.build_coo_matmul,
        False,
        "Blocks of nonzeros are accumulated by row, so unsorted and repeated coordinates add up.",
    ),
    entry(
        graphs.build_point_max_pool,
        True,
        "Every point that ties for the maximum gets the whole gradient, so duplicated points multiply it.",
    ),
    entry(
        graphs.build_factorization_machine,
        False,
        "Each field is multiplied by the sum of the earlier ones, which counts every pair once.",
    ),
    entry(
        recurrences.build_stateful_scan,
        True,
        "The first decay's gradient uses a zero previous state instead of the initial state.",
    ),
    entry(
        recurrences.build_min_gru,
        False,
        "A doubling scan gives the states, and the same scan reversed gives their adjoints.",
    ),
    entry(
        recurrences.build_advantage_estimate,
        True,
        "An episode's end masks the bootstrap value but not the trace, so advantages leak across episodes.",
    ),
    entry(
        recurrences.build_discounted_returns,
        False,
        "Each chunk is one triangular product plus the discounted carry from the chunk after it.",
    ),
    entry(
        recurrences.build_lstm_cell, True, "The backward recomputes the forget gate without the forget bias."
    ),
    entry(
        recurrences.build_gru_cell,
        False,
        "The saved gates give all three gradients, with the reset gate applied only to the recurrent "
        "candidate.",
    ),
    entry(
        recurrences.build_survival_curve,
        True,
        "The backward divides by a clamped factor, so a hazard of exactly one gets no gradient.",
    ),
    entry(
        recurrences.build_crf_partition,
        False,
        "The backward pushes the marginals back through transition posteriors recomputed from the saved "
        "messages.",
    ),
    entry(
        optimizers.build_adamw_step,
        True,
        "Epsilon is added before the second moment's bias correction, which shrinks early steps on tiny "
        "gradients.",
    ),
    entry(
        optimizers.build_amsgrad_step,
        False,
        "The bias corrections are folded into the step size, and epsilon is rescaled to match.",
    ),
    entry(
        optimizers.build_nesterov_step,
        True,
        "Weight decay is added into the caller's gradient, which stays changed after the step.",
    ),
    entry(
        optimizers.build_rmsprop_step,
        False,
        "The multi-tensor operations apply the same update to each parameter and leave the gradients alone.",
    ),
    entry(
        optimizers.build_lion_step,
        True,
        "The stored momentum is blended with the first beta instead of the second.",
    ),
    entry(
        optimizers.build_sparse_adagrad_step,
        False,
        "Gradients of repeated rows are summed before they are squared, as in the dense update.",
    ),
    entry(
        optimizers.build_ema_update,
        True,
        "Flattening copies an average that is not contiguous, so the update never reaches it.",
    ),
    entry(
        optimizers.build_lars_step,
        False,
        "The trust ratio is selected without a branch, and is one when either norm is zero.",
    ),
    entry(
        optimizers.build_clip_gradients,
        True,
        "The clipping factor is not capped at one, so gradients below the limit are scaled up to it.",
    ),
    entry(
        optimizers.build_adafactor_step,
        False,
        "Row and column factors are applied one after the other, without forming the full second moment.",
    ),
    entry(
        geometry.build_quaternion_product,
        True,
        "The right factor's gradient multiplies in the wrong order, as if quaternions commuted.",
    ),
    entry(
        geometry.build_axis_angle_rotate,
        False,
        "Rodrigues' formula switches to a series near zero, so values and gradients stay accurate there.",
    ),
    entry(
        geometry.build_pairwise_distance,
        True,
        "The backward divides by the distance, so coincident points give NaN gradients instead of zero.",
    ),
    entry(
        geometry.build_nearest_neighbour_distance,
        False,
        "The tiled search keeps the first nearest point, and points chosen more than once accumulate "
        "gradients.",
    ),
    entry(
        geometry.build_volume_render,
        True,
        "The density gradient leaves out the background that shows through the ray.",
    ),
    entry(
        physics.build_periodic_spring_energy,
        True,
        "Separations are wrapped by at most one box length, which is wrong for unwrapped coordinates.",
    ),
    entry(
        physics.build_gravity_potential,
        False,
        "Tiles leave out self-interaction, and the backward recomputes the softened forces tile by tile.",
    ),
    entry(
        physics.build_heat_steps,
        False,
        "The periodic diffusion step is self-adjoint, so the backward runs the same steps and saves nothing.",
    ),
    entry(
        physics.build_black_scholes_call,
        True,
        "The maturity gradient lacks the term that comes from discounting the strike.",
    ),
    entry(
        physics.build_kuramoto_coupling,
        False,
        "The angle-difference identity turns the all-pairs sum into two means, in both directions.",
    ),
    entry(
        linear.build_lu_solve,
        True,
        "The backward solves with the matrix instead of its transpose, which is right only when it is "
        "symmetric.",
    ),
    entry(
        linear.build_gram_logdet,
        False,
        "Sylvester's identity lets a float64 Cholesky factor of the smaller Gram matrix give the value "
        "and gradient.",
    ),
    entry(
        linear.build_bf16_bias_add,
        True,
        "The bias gradient is accumulated row by row in bfloat16, so it stops growing on long batches.",
    ),
    entry(
        linear.build_whittaker_smoother,
        False,
        "The system is symmetric and diagonally dominant, so the Thomas sweep is stable and serves as its"
        " own adjoint.",
    ),
    entry(
        linear.build_fake_quantize,
        True,
        "The straight-through mask ignores the zero point, so it clips the gradient over the wrong range.",
    ),
    entry(
        linear.build_int4_linear,
        False,
        "Low and high nibbles multiply the even and odd features, and the row scales are applied afterwards.",
    ),
    entry(
        linear.build_cosine_head,
        True,
        "The unit weights cached for inference are never refreshed, so evaluation after more training "
        "uses old weights.",
    ),
    entry(
        linear.build_lora_linear,
        False,
        "The low-rank path is never merged into the weight, and only the gradients that are needed are "
        "computed.",
    ),
    entry(
        linear.build_chebyshev_series,
        False,
        "Clenshaw's recurrence gives the value, and the backward uses polynomials of both kinds.",
    ),
]
