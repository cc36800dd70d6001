import numpy as np

from harness import Case, Invalid, indices, normal, positive, values, with_value
from harness.reference.graphs import edge_aggregate, edge_dot, edge_softmax

from ._aligned import fast
from ._catalogue import cases
from ._moving import MANY, at, same_place
from ._rows import extreme_rows

# Out of order, with a loop, a repeated edge, and no edge to node 3.
EDGES = at([[1, 0, 2, 2, 3, 1, 4, 0], [0, 4, 2, 1, 0, 0, 1, 1]])
HUB = values([np.arange(MANY) % 3, np.ones(MANY)], "int64")

edge_softmax_cases = cases(
    edge_softmax,
    unsorted=Case(normal(9, 3), at([2, 0, 4, 2, 0, 2, 1, 4, 0]), num_nodes=6),
    partial_block=Case(normal(1031, 1), indices(1031, high=200), num_nodes=200),
    hub=Case(normal(MANY, 2), same_place(MANY), num_nodes=2),
    extreme_nodes=Case(extreme_rows(8, 2), at([0, 1, 2, 3] * 2), num_nodes=4),
    masked_edge=Case(with_value(normal(6, 2), -np.inf, 0), at([0, 1] * 3), num_nodes=2),
    no_edges=Case(normal(0, 2), indices(0, high=3), num_nodes=3),
    no_such_node=Invalid(normal(2, 2), at([0, 3]), num_nodes=3),
)

edge_aggregate_cases = cases(
    edge_aggregate,
    weighted=Case(normal(5, 4), EDGES, normal(8)),
    mean=Case(normal(5, 3), EDGES, positive(8), reduce="mean"),
    partial_block=Case(normal(5, 1031), EDGES),
    hub=Case(positive(3, 2), HUB, reduce="mean"),
    int32=Case(normal(6, 3), indices(2, 20, high=6, dtype="int32")),
    no_edges=Case(normal(3, 2), indices(2, 0, high=3), reduce="mean"),
    aligned=fast(normal(16, 64), indices(2, 64, high=16), normal(64)),
    no_such_node=Invalid(normal(4, 3), EDGES),
    unknown_reduction=Invalid(normal(5, 3), EDGES, reduce="median"),
)

edge_dot_cases = cases(
    edge_dot,
    heads=Case(normal(5, 2, 4), normal(5, 2, 4), EDGES),
    bipartite=Case(normal(3, 1, 5), normal(6, 1, 5), at([[2, 0, 2, 1], [5, 5, 0, 3]])),
    partial_block=Case(normal(5, 1, 1031), normal(5, 1, 1031), EDGES),
    hub=Case(normal(3, 1, 2), normal(2, 1, 2), HUB),
    no_edges=Case(normal(3, 2, 2), normal(3, 2, 2), indices(2, 0, high=3)),
    aligned=fast(normal(8, 2, 64), normal(8, 2, 64), indices(2, 32, high=8)),
    no_such_node=Invalid(normal(5, 2, 4), normal(4, 2, 4), EDGES),
)
