from harness import Case, Invalid, indices, normal, permutations, positive, tied
from harness.reference.experts import load_balancing_loss, moe_combine, moe_experts, moe_route, sinkhorn

from ._aligned import fast
from ._catalogue import cases
from ._moving import at, distinct_indices, same_place
from ._reducing import distinct
from ._rows import extreme_rows, late_peak

moe_route_cases = cases(
    moe_route,
    top_2=Case(normal(6, 8), k=2),
    sigmoid=Case(normal(5, 7), k=3, score="sigmoid"),
    partial_block=Case(late_peak(3, 131, peak=4), k=6, renormalize=False),
    raw_sigmoid=Case(distinct(5, 7), k=2, score="sigmoid", renormalize=False),
    every_expert=Case(normal(4, 3), k=3),
    top_1=Case(normal(5, 4), k=1, renormalize=False),
    ties=Case(tied(6, 8), k=3),
    extreme_rows=Case(extreme_rows(4, 6), k=2, renormalize=False),
    no_tokens=Case(normal(0, 4), k=2),
    aligned=fast(normal(16, 64), k=8),
    too_many=Invalid(normal(3, 4), k=5),
    unknown_score=Invalid(normal(3, 4), k=2, score="relu"),
)

load_balancing_loss_cases = cases(
    load_balancing_loss,
    top_2=Case(normal(7, 4), distinct_indices(7, 2, high=4)),
    collapsed=Case(normal(5, 3), same_place(5, 1)),
    partial_block=Case(normal(1031, 5), distinct_indices(1031, 2, high=3)),
    extreme_rows=Case(extreme_rows(4, 6), distinct_indices(4, 2, high=6)),
    aligned=fast(normal(16, 64), distinct_indices(16, 8, high=64)),
    no_such_expert=Invalid(normal(2, 3), at([[0], [3]])),
)


def shuffled(tokens, k):
    return permutations(tokens * k).map(lambda order: order.reshape(tokens, k))


moe_combine_cases = cases(
    moe_combine,
    top_2=Case(normal(10, 6), shuffled(5, 2), positive(5, 2)),
    dropped=Case(normal(6, 5), at([[3, -1], [-1, -1], [0, 5], [-1, 1]]), positive(4, 2)),
    partial_block=Case(normal(6, 1031), shuffled(2, 3), positive(2, 3)),
    shared_rows=Case(normal(3, 4), indices(6, 2, high=3, dtype="int32"), normal(6, 2)),
    no_tokens=Case(normal(2, 4), indices(0, 2, high=2), normal(0, 2)),
    aligned=fast(normal(32, 128), shuffled(4, 8), positive(4, 8)),
    no_such_row=Invalid(normal(2, 4), at([[0, 2]]), normal(1, 2)),
)


def layer(choices, tokens, k, experts, width, hidden):
    gate_up = normal(experts, 2 * hidden, width, std=width**-0.5)
    down = normal(experts, width, hidden, std=hidden**-0.5)
    return normal(tokens, width), choices, positive(tokens, k), gate_up, down


moe_experts_cases = cases(
    moe_experts,
    top_2=Case(*layer(distinct_indices(6, 2, high=3), 6, 2, 3, 5, 4)),
    idle_experts=Case(*layer(at([[3], [1], [3]]), 3, 1, 4, 4, 3)),
    partial_block=Case(*layer(distinct_indices(67, 1, high=2), 67, 1, 2, 3, 5)),
    one_token=Case(*layer(at([[2, 0]], "int32"), 1, 2, 3, 6, 4)),
    aligned=fast(*layer(distinct_indices(16, 2, high=4), 16, 2, 4, 32, 16)),
    no_such_expert=Invalid(*layer(at([[2]]), 1, 1, 2, 4, 3)),
)

sinkhorn_cases = cases(
    sinkhorn,
    square=Case(normal(3, 4, 4, std=2)),
    one_iteration=Case(normal(6, 3, std=2), iterations=1),
    partial_block=Case(normal(131, 5), iterations=2),
    converged=Case(normal(2, 4, 4), iterations=20),
    extreme_matrices=Case(extreme_rows(4, 20).map(lambda rows: rows.reshape(4, 4, 5))),
    vector=Invalid(normal(4)),
)
