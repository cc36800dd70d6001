"""Model-like cases for the ops of expert, recurrent, graph, detection, audio and diffusion models."""

import numpy as np

from harness.model.case import Case
from harness.model.inputs import constant, indices, normal, positive, real, uniform, values

TOKENS, WIDTH, EXPERTS, NODES, EDGES = 1024, 768, 64, 2048, 16_384

hidden, features, router = normal(TOKENS, WIDTH), normal(WIDTH), normal(TOKENS, EXPERTS)
sequence, by_sample, shares = normal(4, 256, WIDTH), normal(4, WIDTH), uniform(TOKENS, 2)
heads, edges = normal(1, 12, 512, 64), indices(2, EDGES, high=NODES)
boxes = uniform(256, 4, high=24).map(lambda corners: corners + np.array([0, 0, 28, 28]))
window = real(constant(values(np.hanning(513)[:-1])))

CASES_BY_NAMES = {
    "moe_route": Case(router, k=8),
    "load_balancing_loss": Case(router, indices(TOKENS, 8, high=EXPERTS)),
    "sinkhorn": Case(router),
    "moe_combine": Case(normal(2 * TOKENS, WIDTH), indices(TOKENS, 2, high=2 * TOKENS), shares),
    "moe_experts": Case(
        hidden,
        indices(TOKENS, 2, high=8),
        shares,
        normal(8, 256, WIDTH, std=0.04),
        normal(8, WIDTH, 128, std=0.1),
    ),
    "sink_attention": Case(heads, heads, heads, normal(12), is_causal=True),
    "merge_attention_states": Case(normal(2, 512, 12, 64), normal(2, 512, 12)),
    "linear_recurrence": Case(uniform(4, 256, WIDTH), sequence),
    "ssd_scan": Case(
        normal(1, 512, 4, 64), uniform(1, 512, 4), uniform(4, low=-1, high=-0.1), *[normal(1, 512, 1, 16)] * 2
    ),
    "lfilter": Case(normal(16, 2048), values([1, -1.2, 0.7]), normal(3)),
    "weight_norm": Case(hidden, positive(TOKENS, 1)),
    "gated_rms_norm": Case(hidden, hidden, features),
    "modulated_layer_norm": Case(sequence, by_sample, by_sample),
    "global_response_norm": Case(normal(4, 16, 16, WIDTH), features, features),
    "edge_softmax": Case(normal(EDGES, 8), indices(EDGES, high=NODES), num_nodes=NODES),
    "edge_aggregate": Case(normal(NODES, 64), edges, uniform(EDGES)),
    "edge_dot": Case(*[normal(NODES, 4, 16)] * 2, edges),
    "roi_align": Case(normal(4, 16, 56, 56), constant(boxes), indices(256, high=4), output_size=(7, 7)),
    "box_iou": Case(boxes, boxes, generalized=True),
    "sigmoid_focal_loss": Case(hidden, constant(uniform(TOKENS, WIDTH).map(np.round))),
    "deformable_attention": Case(
        normal(2, 1280, 8, 32),
        uniform(2, 300, 8, 2, 4, 2),
        uniform(2, 300, 8, 2, 4),
        shapes=[(32, 32), (16, 16)],
    ),
    "upfirdn2d": Case(normal(4, 16, 32, 32), constant(positive(4, 4)), up=2, padding=(2, 1)),
    "correlation": Case(*[normal(2, 32, 28, 28)] * 2, max_displacement=4),
    "stft": Case(normal(4, 16_000), n_fft=512, window=window),
    "istft": Case(normal(4, 257, 126), n_fft=512, window=window),
    "snake": Case(normal(4, 64, 2048), positive(64), positive(64)),
    "rnnt_loss": Case(
        normal(2, 50, 11, 256),
        indices(2, 10, low=1, high=256),
        values([50, 40], "int32"),
        values([10, 8], "int32"),
    ),
    "multi_margin_loss": Case(hidden, indices(TOKENS, high=WIDTH)),
    "polar": Case(positive(TOKENS, WIDTH), hidden),
    "index": Case(hidden, [indices(TOKENS, high=TOKENS)]),
    "slice_copy": Case(hidden, dim=1, step=2),
    "as_strided": Case(hidden, size=(2 * TOKENS - 1, WIDTH), stride=(WIDTH // 2, 1)),
}
