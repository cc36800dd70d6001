"""A model-like case for each catalogue op: about 1,024 tokens of width 768, or a batch of feature maps."""

import numpy as np

from harness.bench import fused_sizes
from harness.model.case import Case, CaseSet, cases
from harness.model.dtypes import Array
from harness.model.inputs import (
    WORKING_DTYPE,
    Input,
    booleans,
    constant,
    indices,
    normal,
    permutations,
    positive,
    ragged,
    uniform,
    values,
)
from harness.reference import catalogue_ops

# What is timed by default on a backend that lists more ops than these.
_COMMON = (
    "add batch_norm bmm conv2d cross_entropy embedding gelu group_norm layer_norm linear log_softmax matmul "
    "max_pool2d mean mul relu rms_norm rotary_embedding scaled_dot_product_attention silu softmax sum swiglu"
)
COMMON_OPS = _COMMON.split()

TOKENS, WIDTH, VOCABULARY = 1024, 768, 32_000
HEADS, CONTEXT, HEAD_WIDTH = 12, 512, 64
LENGTHS = [320, 47, 256, 129, 200, 72]


def _symmetric(array: Array) -> Array:
    return (array + array.swapaxes(-1, -2)) / 2


def _rotation(part: np.ufunc) -> Input:
    frequencies = 10_000 ** -np.linspace(0, 1, HEAD_WIDTH // 2, endpoint=False)
    return constant(values(part(np.outer(np.arange(CONTEXT), frequencies))))


hidden, features = normal(TOKENS, WIDTH), normal(WIDTH)
projection = normal(WIDTH, WIDTH, std=WIDTH**-0.5)
probabilities = uniform(TOKENS, WIDTH, low=0.02, high=0.98)
soft_labels, mask = constant(probabilities), booleans(TOKENS, WIDTH)
signs = constant(hidden.map(np.sign))
row_signs = constant(normal(TOKENS).map(np.sign))
logits, labels = normal(64, VOCABULARY), indices(64, high=VOCABULARY)
table, rows = normal(4096, WIDTH), indices(TOKENS, high=TOKENS)
places, distinct_places = indices(TOKENS, WIDTH, high=WIDTH), permutations(TOKENS, WIDTH)
heads = normal(1, HEADS, CONTEXT, HEAD_WIDTH)
queries, keys = normal(HEADS, CONTEXT, HEAD_WIDTH), normal(HEADS, HEAD_WIDTH, 128)
sequences = ragged(LENGTHS, WIDTH)
audio, images, volumes = normal(4, 64, 2048), normal(4, 64, 56, 56), normal(2, 16, 16, 32, 32)
channels, running = normal(64), (constant(normal(64)), constant(positive(64)))
# Near the identity, so well conditioned, with a determinant that stays in range.
matrices = normal(16, 64, 64, std=0.03).map(lambda noise: noise + np.eye(64))
right_sides = normal(16, 64, 64)
# Eigenvectors have a useful gradient only while their eigenvalues are apart.
spread_spectra = normal(16, 64, 64, std=0.05).map(lambda noise: _symmetric(noise) + np.diag(np.arange(1, 65)))
bits = indices(TOKENS, WIDTH, high=2**30, dtype="int32")
bytes_in, byte_weights = (indices(rows, WIDTH, low=-128, high=128, dtype="int8") for rows in (TOKENS, WIDTH))
fp8_in, fp8_weights = (Input(normal(rows, WIDTH).draw, "float8_e4m3fn") for rows in (TOKENS, WIDTH))
scale = values(0.1, "float32")
by_token = normal(1, CONTEXT, 4, HEAD_WIDTH, std=HEAD_WIDTH**-0.5)
cache = normal(256, 16, HEADS, HEAD_WIDTH)
parameters = [projection, features]

ADAM = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8, "amsgrad": False}
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "dampening": 0.0, "nesterov": False}
ONE_LAYER = {"has_biases": True, "num_layers": 1, "bidirectional": False, "batch_first": False}


def _recurrent_weights(gates: int) -> list[Input]:
    return [normal(gates * 256, 256, std=1 / 16)] * 2 + [normal(gates * 256)] * 2


def _log_decays(*shape: int) -> Input:
    return uniform(*shape, low=-0.5, high=-0.01)


# For the ops of a family that CASES does not name.
FAMILY_CASES = {
    **dict.fromkeys(("activations", "dropouts", "fourier", "special", "unary"), Case(hidden)),
    **dict.fromkeys(("binary", "distances", "gated_units", "regression_losses"), Case(hidden, hidden)),
    **dict.fromkeys(
        ("order_statistics", "reductions", "scans", "softmaxes", "sorting"), Case(hidden, dim=-1)
    ),
    **dict.fromkeys(("factorizations", "linear_systems", "matrix_functions"), Case(matrices)),
    "diagonals": Case(hidden),
    "likelihood_losses": Case(hidden, soft_labels),
    "predicates": Case(hidden, hidden),
    "sequences": Case(sequences),
    "spectra": Case(spread_spectra),
}

_CASES_BY_NAMES = {
    **fused_sizes.CASES_BY_NAMES,
    "acos asin atanh entr erfinv logit ndtri tan": Case(probabilities),
    "digamma lgamma log log10 log1p log2 reciprocal rsqrt sqrt": Case(positive(TOKENS, WIDTH)),
    "acosh": Case(uniform(TOKENS, WIDTH, low=1.5, high=4)),
    "clamp": Case(hidden, min=-1, max=1),
    "threshold": Case(hidden, threshold=0.5, value=0.0),
    "prelu": Case(images, channels),
    "div fmod remainder xlog1py xlogy": Case(hidden, positive(TOKENS, WIDTH)),
    "pow": Case(positive(TOKENS, WIDTH), hidden),
    "addcdiv addcmul lerp": Case(hidden, hidden, positive(TOKENS, WIDTH)),
    # Reductions and scans
    "cumprod prod": Case(normal(TOKENS, WIDTH, mean=1, std=0.02), dim=-1),
    "normalize vector_norm": Case(hidden, dim=-1),
    "matrix_norm trace": Case(hidden),
    "kthvalue topk": Case(hidden, k=8),
    "pdist": Case(normal(256, 64)),
    "cdist": Case(normal(256, 64), normal(256, 64)),
    # Products and matrices
    "matmul mm": Case(hidden, projection),
    "grouped_mm": Case(
        hidden, normal(4, WIDTH, WIDTH, std=WIDTH**-0.5), offs=values([192, 512, 640, TOKENS], "int32")
    ),
    "linear": Case(hidden, projection, features),
    "addmm": Case(features, hidden, projection),
    "tensordot": Case(hidden, projection, dims=1),
    "bmm": Case(queries, keys),
    "baddbmm": Case(normal(CONTEXT, 128), queries, keys),
    "einsum": Case("hqd,hdk->hqk", queries, keys),
    "bilinear": Case(normal(256, 64), normal(256, 64), normal(32, 64, 64), normal(32)),
    "cross": Case(normal(262_144, 3), normal(262_144, 3)),
    "dot": Case(normal(TOKENS * WIDTH), normal(TOKENS * WIDTH)),
    "kron": Case(normal(32, 32), normal(32, 24)),
    "outer": Case(normal(TOKENS), features),
    "cholesky": Case(matrices.map(_symmetric)),
    "matrix_power": Case(matrices, n=3),
    "solve": Case(matrices, right_sides),
    "solve_triangular": Case(matrices, right_sides, upper=False),
    # Norms and attention
    "layer_norm": Case(hidden, normalized_shape=(WIDTH,), weight=features, bias=features),
    "rms_norm": Case(hidden, normalized_shape=(WIDTH,), weight=features, eps=1e-6),
    "batch_norm": Case(images, *running, channels, channels, training=True),
    "instance_norm": Case(images, weight=channels, bias=channels),
    "group_norm": Case(images, num_groups=32, weight=channels, bias=channels),
    "local_response_norm": Case(images, size=5),
    "scaled_dot_product_attention": Case(heads, heads, heads, is_causal=True),
    "varlen_attention": Case(*[ragged(LENGTHS, HEADS, HEAD_WIDTH)] * 3, is_causal=True),
    "rotary_embedding": Case(heads, _rotation(np.cos), _rotation(np.sin)),
    # Losses
    "cross_entropy nll_loss": Case(logits, labels),
    "linear_cross_entropy": Case(normal(256, WIDTH), normal(4096, WIDTH, std=0.03), indices(256, high=4096)),
    "binary_cross_entropy": Case(probabilities, soft_labels),
    "kl_div": Case(hidden, soft_labels, reduction="batchmean"),
    "gaussian_nll_loss": Case(hidden, constant(hidden), positive(TOKENS, WIDTH)),
    "hinge_embedding_loss soft_margin_loss": Case(hidden, signs),
    "margin_ranking_loss": Case(hidden, hidden, signs),
    "cosine_embedding_loss": Case(hidden, hidden, row_signs),
    "triplet_margin_loss": Case(hidden, hidden, hidden),
    "ctc_loss": Case(
        normal(200, 16, 32).map(lambda scores: scores - np.log(np.exp(scores).sum(-1, keepdims=True))),
        indices(16, 40, low=1, high=32),
        [200] * 16,
        [40] * 16,
    ),
    # Images
    "conv1d conv_transpose1d": Case(audio, normal(64, 64, 3, std=0.07), channels, padding=1),
    "conv2d conv_transpose2d": Case(images, normal(64, 64, 3, 3, std=0.04), channels, padding=1),
    "conv3d conv_transpose3d": Case(volumes, normal(16, 16, 3, 3, 3, std=0.05), normal(16), padding=1),
    "avg_pool1d max_pool1d": Case(audio, kernel_size=2),
    "avg_pool2d max_pool2d": Case(images, kernel_size=3, stride=2, padding=1),
    "avg_pool3d max_pool3d": Case(volumes, kernel_size=2),
    "lp_pool2d": Case(images, norm_type=2, kernel_size=2),
    "adaptive_avg_pool1d adaptive_max_pool1d": Case(audio, output_size=64),
    "adaptive_avg_pool2d adaptive_max_pool2d": Case(images, output_size=7),
    "adaptive_avg_pool3d adaptive_max_pool3d": Case(volumes, output_size=4),
    "unfold": Case(normal(4, 3, 224, 224), kernel_size=16, stride=16),
    "fold": Case(normal(4, 768, 196), output_size=224, kernel_size=16, stride=16),
    "interpolate": Case(normal(4, 64, 28, 28), scale_factor=2.0, mode="bilinear"),
    "grid_sample": Case(images, uniform(4, 56, 56, 2, low=-1), align_corners=False),
    "affine_grid": Case(normal(8, 2, 3), size=(8, 3, 224, 224), align_corners=False),
    "pad": Case(images, pad=(1, 1, 1, 1)),
    "pixel_shuffle": Case(images, upscale_factor=2),
    "pixel_unshuffle": Case(images, downscale_factor=2),
    # Indexing
    "embedding": Case(indices(TOKENS, high=4096), table),
    "embedding_bag": Case(indices(128, 16, high=4096), table),
    "one_hot": Case(indices(TOKENS, high=WIDTH), num_classes=WIDTH),
    "gather": Case(hidden, dim=1, index=places),
    "take_along_dim": Case(hidden, places, dim=1),
    "index_select": Case(hidden, dim=0, index=rows),
    "index_add": Case(hidden, dim=0, index=rows, source=hidden),
    "index_copy": Case(hidden, dim=0, index=permutations(TOKENS), source=hidden),
    "index_fill": Case(hidden, dim=0, index=rows, value=0.0),
    "index_put": Case(hidden, (rows,), hidden, accumulate=True),
    "scatter": Case(hidden, dim=1, index=distinct_places, src=hidden),
    "scatter_add": Case(hidden, dim=1, index=places, src=hidden),
    "scatter_reduce": Case(hidden, dim=1, index=places, src=hidden, reduce="mean"),
    "masked_fill": Case(hidden, mask, value=0.0),
    "masked_scatter": Case(hidden, mask, hidden),
    "masked_select": Case(hidden, mask),
    "where": Case(mask, hidden, hidden),
    "set_value": Case(hidden, normal(TOKENS // 2, WIDTH), axes=[0], starts=[0], ends=[TOKENS], steps=[2]),
    "batch_permute": Case(permutations(TOKENS), hidden),
    "combinations": Case(normal(512)),
    "randperm": Case(n=50_000),
    # Shapes
    "cat stack": Case([hidden, hidden], dim=1),
    "chunk": Case(hidden, chunks=3, dim=1),
    "split": Case(hidden, split_size_or_sections=256, dim=1),
    "narrow": Case(hidden, dim=1, start=256, length=256),
    "flatten squeeze": Case(heads),
    "unbind": Case(queries),
    "unsqueeze": Case(hidden, dim=0),
    "reshape": Case(hidden, shape=(TOKENS, HEADS, HEAD_WIDTH)),
    "permute": Case(heads, dims=(0, 2, 1, 3)),
    "transpose": Case(heads, dim0=1, dim1=2),
    "flip": Case(hidden, dims=(1,)),
    "roll": Case(images, shifts=(3, 3), dims=(2, 3)),
    "broadcast_to": Case(features, size=(TOKENS, WIDTH)),
    "repeat_interleave": Case(heads, repeats=2, dim=1),
    "tile": Case(hidden, dims=(2, 1)),
    "unfold_copy": Case(audio, dimension=2, size=128, step=64),
    "diag_embed": Case(normal(192, 64)),
    "select": Case(hidden, dim=1, index=5),
    "select_scatter": Case(hidden, features, dim=0, index=5),
    "slice_scatter": Case(hidden, normal(TOKENS, 256), dim=1, start=256, end=512),
    "diagonal_scatter": Case(hidden, features),
    # Predicates and new tensors
    "all any isinf isnan logical_not nonzero": Case(hidden),
    "bitwise_and bitwise_or bitwise_xor": Case(bits, bits).only("int32"),
    "bitwise_not": Case(bits).only("int32"),
    "arange": Case(end=50_000, dtype=WORKING_DTYPE).only("float32", "int64"),
    "full": Case(size=(TOKENS, WIDTH), fill_value=1, dtype=WORKING_DTYPE),
    "full_like": Case(hidden, fill_value=1),
    "fill": Case(hidden, value=1),
    "copy": Case(hidden, hidden),
    "rand randn": Case(size=(TOKENS, WIDTH), dtype=WORKING_DTYPE),
    "native_dropout": Case(hidden, p=0.1, train=True),
    # Fused layers and steps
    "add_rms_norm": Case(hidden, hidden, features),
    "batch_norm_update": Case(images, *running, channels, channels, training=True),
    "sliding_window_attention": Case(heads, heads, heads, window_size=(128, 0)),
    "softcap_attention": Case(heads, heads, heads, softcap=50.0, is_causal=True),
    "paged_attention": Case(
        normal(8, HEADS, HEAD_WIDTH),
        cache,
        cache,
        values(np.arange(256).reshape(32, 8).T, "int32"),
        values([CONTEXT] * 8, "int32"),
    ),
    "causal_conv1d": Case(audio, normal(64, 4), channels, activation="silu"),
    "selective_scan": Case(
        normal(1, 256, CONTEXT),
        uniform(1, 256, CONTEXT, low=0.01, high=0.5),
        _log_decays(256, 16),
        *[normal(1, 16, CONTEXT)] * 2,
    ),
    "gated_linear_attention": Case(*[by_token] * 3, _log_decays(1, CONTEXT, 4, HEAD_WIDTH)),
    "gated_delta_rule": Case(
        *[by_token] * 3, _log_decays(1, CONTEXT, 4), uniform(1, CONTEXT, 4, low=0.1, high=0.9)
    ),
    "lstm_cell": Case(normal(64, 256), [normal(64, 256)] * 2, *_recurrent_weights(4)),
    "gru_cell": Case(normal(64, 256), normal(64, 256), *_recurrent_weights(3)),
    "lstm": Case(normal(64, 16, 256), [normal(1, 16, 256)] * 2, _recurrent_weights(4), **ONE_LAYER),
    "gru": Case(normal(64, 16, 256), normal(1, 16, 256), _recurrent_weights(3), **ONE_LAYER),
    "foreach_sgd fused_sgd": Case(*[parameters] * 3, **SGD, maximize=False, is_first_step=False),
    "foreach_adam foreach_adamw fused_adam fused_adamw": Case(
        *[parameters] * 3,
        [positive(WIDTH, WIDTH), positive(WIDTH)],
        [],
        [values(3, "int64")] * 2,
        **ADAM,
        maximize=False,
    ),
    # Low precision
    "_int_mm": Case(bytes_in, byte_weights),
    "_weight_int8pack_mm": Case(hidden, byte_weights, positive(WIDTH)),
    "_scaled_mm": Case(fp8_in, fp8_weights, scale, scale, out_dtype=WORKING_DTYPE),
    "scaled_int_mm": Case(bytes_in, byte_weights, scale, scale, out_dtype=WORKING_DTYPE),
    "block_scaled_mm": Case(
        fp8_in,
        fp8_weights,
        *(Input(positive(rows, WIDTH // 128).draw, "float32") for rows in (TOKENS, WIDTH // 128)),
        out_dtype=WORKING_DTYPE,
    ),
    # Sequences
    "pad_sequences": Case([normal(length, WIDTH) for length in LENGTHS]),
    "sequence_pool": Case(sequences, pool_type="mean"),
    "sequence_unpad": Case(normal(len(LENGTHS), max(LENGTHS), WIDTH), values(LENGTHS, "int64")),
}
CASES = {name: case for names, case in _CASES_BY_NAMES.items() for name in names.split()}


def model_sized_cases() -> dict[str, CaseSet]:
    found = {
        name: (op, CASES.get(name) or FAMILY_CASES.get(op.family)) for name, op in catalogue_ops().items()
    }
    return {name: cases(op, model_size=case) for name, (op, case) in found.items() if case}
