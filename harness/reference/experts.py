"""Mixtures of experts: routing tokens, running the experts, and combining their results."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import expit, log_expit

from harness.model.dtypes import Array
from harness.model.op import op
from harness.reference._composing import pulled_back, require_axes
from harness.reference._indexing import in_range, summed_at
from harness.reference._reducing import require_same_elements
from harness.reference.gated_units import swiglu
from harness.reference.softmaxes import log_softmax, softmax, softmax_gradient


def _best(logits: Array, k: int) -> Array:
    require_axes(logits=(logits, "tokens experts"))
    if not 0 < k <= logits.shape[1]:
        raise ValueError(f"cannot choose {k} of {logits.shape[1]} experts")
    return np.argsort(np.asarray(logits), 1)[:, : -k - 1 : -1]


def _routed(logits: Array, experts: Array, score: str, renormalize: bool) -> tuple[Array, Array]:
    if score not in ("softmax", "sigmoid"):
        raise ValueError(f"score must be 'softmax' or 'sigmoid', not {score!r}")
    if renormalize:
        chosen = np.take_along_axis(logits, experts, 1)
        return softmax(chosen if score == "softmax" else log_expit(chosen), dim=1), experts
    scores = softmax(logits, dim=1) if score == "softmax" else expit(logits)
    return np.take_along_axis(scores, experts, 1), experts


@op
def moe_route(
    logits: Array, *, k: int, score: str = "softmax", renormalize: bool = True
) -> tuple[Array, Array]:
    """The weights and indices of each token's `k` best experts, best first. Ties may go either way.

    The weights are the scores of those experts, divided by their sum if `renormalize`.
    """
    return _routed(logits, _best(logits, k), score, renormalize)


@moe_route.properties
def _(actual: Any, logits: Array, *, k: int, **_: Any) -> None:
    experts, best = actual[1], _best(logits, k)
    if experts.shape != best.shape or ((experts < 0) | (experts >= logits.shape[1])).any():
        raise AssertionError(f"the indices must have shape {best.shape}, and name experts")
    if (np.diff(np.sort(experts, 1)) == 0).any():
        raise AssertionError("a token goes to one expert twice")
    require_same_elements(experts, *(np.take_along_axis(logits, at, 1) for at in (experts, best)))


@moe_route.follow
def _(actual: Any, logits: Array, *, k: int, score: str, renormalize: bool) -> tuple[Array, Array]:
    return _routed(logits, actual[1].astype(np.int64), score, renormalize)


@moe_route.vjp
def _(g: Any, y: Any, logits: Array, *, k: int, score: str, renormalize: bool) -> Array:
    weights, chosen = y[0], (np.arange(len(logits))[:, None], y[1])
    if score == "softmax" and not renormalize:
        return pulled_back(softmax, summed_at(logits.shape, chosen, g[0]), logits, dim=1)
    to_logs = softmax_gradient(g[0], weights, 1) if renormalize else g[0] * weights
    return summed_at(logits.shape, chosen, to_logs * (1 - expit(logits[chosen]) if score == "sigmoid" else 1))


def _loads(logits: Array, experts: Array) -> Array:
    """The number of experts, times the share of the tokens that each was sent, over the number of tokens."""
    require_axes(logits=(logits, "tokens experts"), experts=(experts, "tokens k"))
    tokens, count = logits.shape
    return count * np.bincount(in_range(experts, count).ravel(), minlength=count) / max(tokens, 1) ** 2


@op
def load_balancing_loss(logits: Array, experts: Array) -> Array:
    """The number of experts, times the sum over them of their share of the tokens and mean probability."""
    loads = _loads(logits, experts)
    return (softmax(logits, dim=1).sum(0) * loads).sum()


@load_balancing_loss.vjp
def _(g: Array, y: Array, logits: Array, experts: Array) -> Array:
    return pulled_back(softmax, g * _loads(logits, experts), logits, dim=1)


def _kept(rows: Array, positions: Array, weights: Array) -> tuple[Array, Array]:
    """The token and the choice of each pair that was not dropped."""
    require_axes(rows=(rows, "rows width"), positions=(positions, "tokens k"), weights=(weights, "tokens k"))
    in_range(positions[positions != -1], len(rows))
    tokens, choices = np.nonzero(positions != -1)
    return tokens, choices


@op
def moe_combine(rows: Array, positions: Array, weights: Array) -> Array:
    """For each token, the weighted sum of the experts' `rows` at its `positions`. -1 is a dropped choice."""
    kept = _kept(rows, positions, weights)
    return summed_at((len(positions), rows.shape[1]), kept[0], rows[positions[kept]] * weights[kept][:, None])


@moe_combine.vjp
def _(g: Array, y: Array, rows: Array, positions: Array, weights: Array) -> dict[str, Array]:
    kept = _kept(rows, positions, weights)
    return {
        "rows": summed_at(rows.shape, positions[kept], g[kept[0]] * weights[kept][:, None]),
        "weights": summed_at(weights.shape, kept, (g[kept[0]] * rows[positions[kept]]).sum(1)),
    }


def _by_expert(x: Array, experts: Array, weights: Array, gate_up: Array, down: Array) -> Iterator[Any]:
    """Each expert, with the pairs of token and choice that it gets, and their two projections."""
    require_axes(x=(x, "tokens width"), experts=(experts, "tokens k"), weights=(weights, "tokens k"))
    require_axes(x=(x, "tokens width"), down=(down, "experts width hidden"))
    require_axes(gate_up=(gate_up, f"{len(down)} {2 * down.shape[2]} {x.shape[1]}"))
    if experts.shape[1] > len(down):
        raise ValueError(f"a token cannot choose {experts.shape[1]} of {len(down)} experts")
    for expert in np.unique(in_range(experts, len(down))):
        pairs = np.nonzero(experts == expert)
        yield expert, pairs, np.split(x[pairs[0]] @ gate_up[expert].T, 2, 1)


@op
def moe_experts(x: Array, experts: Array, weights: Array, gate_up: Array, down: Array) -> Array:
    """For each token, the weighted sum of its experts' SwiGLU layers.

    `gate_up` is [experts, 2 * hidden, width] with the gates first, and `down` [experts, width, hidden].
    """
    y = np.zeros_like(x)
    for expert, pairs, projections in _by_expert(x, experts, weights, gate_up, down):
        np.add.at(y, pairs[0], weights[pairs][:, None] * (swiglu(*projections) @ down[expert].T))
    return y


@moe_experts.vjp
def _(g: Array, y: Array, x: Array, experts: Array, weights: Array, gate_up: Array, down: Array) -> Any:
    to_x, to_weights, to_gate_up, to_down = map(np.zeros_like, (x, weights, gate_up, down))
    for expert, pairs, projections in _by_expert(x, experts, weights, gate_up, down):
        tokens, weight, hidden = pairs[0], weights[pairs][:, None], swiglu(*projections)
        to_hidden = g[tokens] @ down[expert]
        to_projections = np.concatenate(pulled_back(swiglu, weight * to_hidden, *projections), 1)
        np.add.at(to_x, tokens, to_projections @ gate_up[expert])
        to_weights[pairs] = (to_hidden * hidden).sum(1)
        to_gate_up[expert], to_down[expert] = to_projections.T @ x[tokens], g[tokens].T @ (weight * hidden)
    return to_x, None, to_weights, to_gate_up, to_down


def _balanced(logits: Array, iterations: int) -> list[tuple[int, Array]]:
    """The axis and the result of each normalization, in logarithms."""
    if logits.ndim < 2 or iterations < 1:
        raise ValueError("logits must hold matrices, and iterations be positive")
    steps = []
    for dim in (-1, -2) * iterations:
        steps.append((dim, logits := log_softmax(logits, dim=dim)))
    return steps


@op
def sinkhorn(logits: Array, *, iterations: int = 3) -> Array:
    """`exp(logits)`, with its rows and then its columns scaled to sum to 1, `iterations` times."""
    return np.exp(_balanced(logits, iterations)[-1][1])


@sinkhorn.vjp
def _(g: Array, y: Array, logits: Array, *, iterations: int) -> Array:
    g = g * y
    for dim, logs in reversed(_balanced(logits, iterations)):
        g = g - np.exp(logs) * g.sum(dim, keepdims=True)
    return g
