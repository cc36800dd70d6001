"""Recurrences that are linear in their state: a gated scan, Mamba-2's scan and a recursive filter."""

from typing import Any

import numpy as np

from harness.model.dtypes import WIDE_FLOATS, Array
from harness.model.op import op
from harness.reference._composing import require_axes
from harness.reference.state_spaces import _recurrence, _recurrence_gradients


def _states(decay: Array, x: Array, initial_state: Array | None) -> Array:
    axes = "batch length width"
    require_axes(decay=(decay, axes), x=(x, axes), initial_state=(initial_state, "batch width"))
    first = np.zeros_like(x, shape=x.shape[::2]) if initial_state is None else initial_state
    return _recurrence(decay.swapaxes(0, 1), x.swapaxes(0, 1), first)


@op
def linear_recurrence(decay: Array, x: Array, initial_state: Array | None = None) -> Array:
    """Every `h[t] = decay[t] * h[t - 1] + x[t]`, as in an RG-LRU. Tensors are [batch, length, width]."""
    return _states(decay, x, initial_state)[1:].swapaxes(0, 1)


@linear_recurrence.vjp
def _(g: Array, y: Array, decay: Array, x: Array, initial_state: Array | None) -> tuple[Array, ...]:
    states = _states(decay, x, initial_state)
    _, to_x, to_initial = _recurrence_gradients(g.swapaxes(0, 1), 0, decay.swapaxes(0, 1), states)
    return (to_x * states[:-1]).swapaxes(0, 1), to_x.swapaxes(0, 1), to_initial


def _ssd(x: Array, dt: Array, A: Array, B: Array, C: Array, D: Any, initial_states: Any) -> tuple[Array, ...]:
    """x, dt, B, C, the decays and the states. Each broadcasts to [length, batch, heads, width, state]."""
    require_axes(
        x=(x, "batch length heads width"),
        dt=(dt, "batch length heads"),
        A=(A, "heads"),
        B=(B, "batch length groups state"),
        C=(C, "batch length groups state"),
        D=(D, "heads"),
        initial_states=(initial_states, "batch heads width state"),
    )
    if not B.shape[2] or len(A) % B.shape[2]:
        raise ValueError(f"{len(A)} heads do not split into {B.shape[2]} groups")
    B, C = (matrix.repeat(len(A) // matrix.shape[2], 2)[..., None, :] for matrix in (B, C))
    x, dt, B, C = (tensor.swapaxes(0, 1) for tensor in (x[..., None], dt[..., None, None], B, C))
    decays, terms = np.exp(dt * A[:, None, None]), dt * x * B
    first = np.zeros_like(x, shape=terms.shape[1:]) if initial_states is None else initial_states
    return x, dt, B, C, decays, _recurrence(decays, terms, first)


@op
def ssd_scan(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    initial_states: Array | None = None,
) -> tuple[Array, Array]:
    """Mamba-2's `h = exp(dt * A) * h + dt * outer(x, B)`: every `h @ C + D * x`, and the last `h`.

    x is [batch, length, heads, width], and B and C [batch, length, groups, state]. A and D are by head.
    """
    *_, readers, _, states = _ssd(x, dt, A, B, C, D, initial_states)
    y = (states[1:] * readers).sum(-1).swapaxes(0, 1)
    return y if D is None else y + D[:, None] * x, states[-1]


@ssd_scan.vjp
def _(g: Any, y: Any, x: Array, dt: Array, A: Array, B: Array, C: Array, D: Any, initial_states: Any) -> Any:
    def by_group(gradient: Array) -> Array:
        length, batch, heads, _, size = gradient.shape
        grouped = gradient.sum(3).reshape(length, batch, B.shape[2], heads // B.shape[2], size)
        return grouped.sum(3).swapaxes(0, 1)

    inputs, steps, writers, readers, decays, states = _ssd(x, dt, A, B, C, D, initial_states)
    to_y = g[0].swapaxes(0, 1)[..., None]
    to_logs, to_terms, to_initial = _recurrence_gradients(to_y * readers, g[1], decays, states)
    to_x = (to_terms * steps * writers).sum(-1).swapaxes(0, 1)
    return (
        to_x if D is None else to_x + D[:, None] * g[0],
        (to_logs * A[:, None, None] + to_terms * inputs * writers).sum((3, 4)).swapaxes(0, 1),
        (to_logs * steps).sum((0, 1, 3, 4)),
        by_group(to_terms * steps * inputs),
        by_group(to_y * states[1:]),
        (g[0] * x).sum((0, 1, 3)),
        to_initial,
    )


def _delayed(x: Array, count: int) -> Array:
    """[..., t, k] is x[..., t - k], and zero before the start."""
    times = np.arange(x.shape[-1])[:, None] - np.arange(count)
    return np.where(times >= 0, x[..., times.clip(0)], 0.0)


def _fed_back(x: Array, a: Array) -> Array:
    """The state is the latest outputs. Each pass doubles the span of the inputs that it accounts for."""
    states, step = np.zeros_like(x, shape=(*x.shape, len(a))), np.zeros_like(a, shape=(len(a), len(a)))
    states[..., 0], step[:-1, 0], step[:-1, 1:] = x / a[0], -a[1:] / a[0], np.eye(len(a) - 1)
    for span in 2 ** np.arange(x.shape[-1].bit_length()):
        states[..., span:, :] = states[..., span:, :] + states[..., :-span, :] @ step
        step = step @ step
    return states[..., 0]


@op(dtypes=WIDE_FLOATS)
def lfilter(x: Array, a: Array, b: Array) -> Array:
    """The `y` with `sum(a[k] * y[t - k]) = sum(b[k] * x[t - k])` along the last axis, starting from rest."""
    require_axes(a=(a, "taps"), b=(b, "taps"))
    if not x.ndim or not len(a) or a[0] == 0:
        raise ValueError("x needs an axis of time, and a[0] must not be zero")
    return _fed_back((_delayed(x, len(b)) * b).sum(-1), a)


@lfilter.vjp
def _(g: Array, y: Array, x: Array, a: Array, b: Array) -> tuple[Array, ...]:
    # The transpose of a filter is the same filter with time reversed.
    backwards = _fed_back(g[..., ::-1], a)
    to_sums, to_x = backwards[..., ::-1, None], (_delayed(backwards, len(b)) * b).sum(-1)[..., ::-1]
    return to_x, -to_sums * _delayed(y, len(a)), to_sums * _delayed(x, len(b))
