"""Message passing. `edge_index` is [2, edges]: the source of each edge, then its target."""

from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import op
from harness.reference._composing import require_axes
from harness.reference._indexing import in_range, segment_argmax, summed_at, take_or_zero
from harness.reference._losses import weighted


def _target_sums(values: Array, index: Array, num_nodes: int) -> Array:
    return summed_at((num_nodes, values.shape[1]), index, values)[index]


@op
def edge_softmax(scores: Array, index: Array, *, num_nodes: int) -> Array:
    """The softmax of `scores`, [edges, heads], among the edges with the same `index`, in any order."""
    require_axes(scores=(scores, "edges heads"), index=(index, "edges"))
    peaks = take_or_zero(scores, segment_argmax(scores, in_range(index, num_nodes), num_nodes))
    weights = np.exp(scores - peaks[index])
    return weights / _target_sums(weights, index, num_nodes)


@edge_softmax.vjp
def _(g: Array, y: Array, scores: Array, index: Array, *, num_nodes: int) -> Array:
    return y * (g - _target_sums(g * y, index, int(index.max(initial=0)) + 1))


def _edge_factors(x: Array, edge_index: Array, edge_weight: Any, reduce: str) -> tuple[Any, Any]:
    """Each edge's weight, and what each node's sum is divided by, as columns."""
    require_axes(x=(x, "nodes width"), edge_index=(edge_index, "2 edges"), edge_weight=(edge_weight, "edges"))
    if reduce not in ("sum", "mean"):
        raise ValueError(f"reduce must be 'sum' or 'mean', not {reduce!r}")
    degrees = np.bincount(in_range(edge_index, len(x))[1], minlength=len(x)).clip(1)
    return edge_weight if edge_weight is None else edge_weight[:, None], degrees[:, None] ** (
        reduce == "mean"
    )


@op
def edge_aggregate(
    x: Array, edge_index: Array, edge_weight: Array | None = None, *, reduce: str = "sum"
) -> Array:
    """A sparse-dense product: each node's sum or mean of `edge_weight * x[source]`, or 0 with no edge."""
    weights, divisors = _edge_factors(x, edge_index, edge_weight, reduce)
    return summed_at(x.shape, edge_index[1], weighted(x[edge_index[0]], weights)) / divisors


@edge_aggregate.vjp
def _(g: Array, y: Array, x: Array, edge_index: Array, edge_weight: Any, *, reduce: str) -> tuple[Any, ...]:
    weights, divisors = _edge_factors(x, edge_index, edge_weight, reduce)
    sources, to_messages = edge_index[0], (g / divisors)[edge_index[1]]
    return (
        summed_at(x.shape, sources, weighted(to_messages, weights)),
        None,
        (to_messages * x[sources]).sum(1),
    )


@op
def edge_dot(a: Array, b: Array, edge_index: Array) -> Array:
    """A sampled product: for each edge and head, the dot product of `a[source]` and `b[target]`."""
    require_axes(
        a=(a, "sources heads width"), b=(b, "targets heads width"), edge_index=(edge_index, "2 edges")
    )
    return (a[in_range(edge_index[0], len(a))] * b[in_range(edge_index[1], len(b))]).sum(-1)


@edge_dot.vjp
def _(g: Array, y: Array, a: Array, b: Array, edge_index: Array) -> tuple[Array, Array]:
    (sources, targets), g = edge_index, g[..., None]
    return summed_at(a.shape, sources, g * b[targets]), summed_at(b.shape, targets, g * a[sources])
