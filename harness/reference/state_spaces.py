"""Layers that mix a sequence through a decaying state: Mamba's scan and convolution, and linear attention."""

from typing import Any

import numpy as np
from scipy.special import expit

from harness.model.dtypes import Array
from harness.model.op import op
from harness.reference.activations import silu, softplus
from harness.reference.gated_units import gated_gradients


def _recurrence(decays: Array, terms: Array, initial: Array) -> Array:
    """`initial`, then each `state = decay * state + term` along the first axis."""
    states = [initial]
    for decay, term in zip(decays, terms, strict=True):
        states.append(decay * states[-1] + term)
    return np.stack(states)


def _recurrence_gradients(to_states: Array, to_last: Any, decays: Array, states: Array) -> tuple[Array, ...]:
    """To the logarithms of the decays, the terms and the initial state. `to_states` leaves that one out."""
    carried, to_terms = to_last, np.zeros_like(to_states)
    for step in reversed(range(len(decays))):
        to_terms[step] = to_states[step] + carried
        carried = decays[step] * to_terms[step]
    return to_terms * decays * states[:-1], to_terms, carried


def _with_last(output: Array, state: Array, wanted: bool) -> Any:
    return (output, state) if wanted else output


def _by_channel(x: Array, u: Array) -> Array:
    """B or C as [length, batch, channels, state], from [batch, state, length] or [batch, groups, ...]."""
    grouped = x[:, None] if x.ndim == 3 else x
    if grouped.ndim != 4 or u.shape[1] % grouped.shape[1] or grouped.shape[::3] != u.shape[::2]:
        raise ValueError(f"B or C of shape {x.shape} does not fit an input of shape {u.shape}")
    return np.moveaxis(grouped.repeat(u.shape[1] // grouped.shape[1], 1), -1, 0)


def _by_group(gradient: Array, x: Array) -> Array:
    """The transpose of `_by_channel`."""
    groups, (length, batch, channels, size) = x.shape[1] if x.ndim == 4 else 1, gradient.shape
    summed = gradient.reshape(length, batch, groups, channels // groups, size).sum(3)
    return np.moveaxis(summed, 0, -1).reshape(x.shape)


def _by_time(x: Array) -> Array:
    return np.moveaxis(x, -1, 0)[..., None]


def _total(x: Array) -> Array:
    """The transpose of `_by_time`, and of broadcasting its result over the state."""
    return np.moveaxis(x.sum(-1), 0, -1)


def _scanned(
    u: Array, delta: Array, A: Array, B: Array, C: Array, D: Any, delta_bias: Any, delta_softplus: bool
) -> tuple[Array, ...]:
    if u.ndim != 3 or delta.shape != u.shape or A.shape != (u.shape[1], B.shape[-2]):
        raise ValueError(f"u, delta and A of shapes {u.shape}, {delta.shape} and {A.shape} do not fit B")
    biased = delta if delta_bias is None else delta + delta_bias[:, None]
    steps = softplus(biased) if delta_softplus else biased
    decays = np.exp(_by_time(steps) * A)
    initial = np.zeros_like(u, shape=(len(u), *A.shape))
    states = _recurrence(decays, _by_time(steps * u) * _by_channel(B, u), initial)
    read = _total(states[1:] * _by_channel(C, u))
    return read if D is None else read + D[:, None] * u, biased, steps, decays, states


@op
def selective_scan(
    u: Array,
    delta: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    z: Array | None = None,
    delta_bias: Array | None = None,
    *,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """Mamba's scan: `h = exp(delta * A) * h + delta * B * u`, and the output is `(C @ h + D * u) * silu(z)`.

    u, delta and z are [batch, channels, length] and A is [channels, state]. B and C are
    [batch, state, length], or [batch, groups, state, length]. D and delta_bias are [channels].
    """
    read, *_, states = _scanned(u, delta, A, B, C, D, delta_bias, delta_softplus)
    return _with_last(read if z is None else read * silu(z), states[-1], return_last_state)


@selective_scan.vjp
def _(
    g: Any,
    y: Any,
    u: Array,
    delta: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Any,
    z: Any,
    delta_bias: Any,
    *,
    delta_softplus: bool,
    return_last_state: bool,
) -> dict[str, Any]:
    g, to_last = g if isinstance(g, tuple) else (g, 0.0)
    read, biased, steps, decays, states = _scanned(u, delta, A, B, C, D, delta_bias, delta_softplus)
    to_z, g = (None, g) if z is None else gated_gradients(silu, g, z, read)
    to_logs, to_terms, _ = _recurrence_gradients(_by_time(g) * _by_channel(C, u), to_last, decays, states)
    to_product = _total(to_terms * _by_channel(B, u))
    to_steps = _total(to_logs * A) + to_product * u
    # Above its threshold, softplus is the identity.
    to_delta = to_steps * np.where(biased > 20, 1.0, expit(biased)) if delta_softplus else to_steps
    return {
        "u": to_product * steps if D is None else to_product * steps + g * D[:, None],
        "delta": to_delta,
        "A": to_logs * _by_time(steps),
        "B": _by_group(to_terms * _by_time(steps * u), B),
        "C": _by_group(states[1:] * _by_time(g), C),
        "D": (g * u).sum((0, 2)),
        "z": to_z,
        "delta_bias": to_delta.sum((0, 2)),
    }


def _history(x: Array, width: int) -> Array:
    """On a new last axis, the `width` elements up to each one, with zeros before the start."""
    padded = np.concatenate([np.zeros_like(x, shape=(*x.shape[:-1], width - 1)), x], -1)
    return padded[..., np.arange(x.shape[-1])[:, None] + np.arange(width)]


@op
def causal_conv1d(
    x: Array, weight: Array, bias: Array | None = None, *, activation: str | None = None
) -> Array:
    """x is [batch, channels, length] and weight [channels, width]. The last tap reads the present element."""
    if x.ndim != 3 or weight.shape[:-1] != x.shape[1:2] or activation not in (None, "silu"):
        raise ValueError(f"shapes {x.shape} and {weight.shape} must fit, and activation be None or 'silu'")
    mixed = (_history(x, weight.shape[1]) * weight[:, None]).sum(-1)
    mixed = mixed if bias is None else mixed + bias[:, None]
    return silu(mixed) if activation else mixed


@causal_conv1d.vjp
def _(g: Array, y: Array, x: Array, weight: Array, bias: Any, *, activation: str | None) -> tuple[Array, ...]:
    if activation:
        g = gated_gradients(silu, g, causal_conv1d(x, weight, bias), np.ones(()))[0]
    to_weight = (g[..., None] * _history(x, weight.shape[1])).sum((0, 2))
    return causal_conv1d(g[..., ::-1], weight)[..., ::-1], to_weight, g.sum((0, 2))


def _start(q: Array, k: Array, v: Array, initial_state: Array | None) -> Array:
    if q.ndim != 4 or k.shape != q.shape or v.shape[:-1] != q.shape[:-1]:
        raise ValueError(f"q, k and v of shapes {q.shape}, {k.shape} and {v.shape} do not fit each other")
    shape = (len(q), *q.shape[2:], v.shape[-1])
    if initial_state is not None and initial_state.shape != shape:
        raise ValueError(f"the initial state has shape {initial_state.shape}, not {shape}")
    return np.zeros_like(q, shape=shape) if initial_state is None else initial_state


def _columns(x: Array) -> Array:
    """[batch, length, heads, width] as [length, batch, heads, width, 1]."""
    return x.swapaxes(0, 1)[..., None]


def _from_columns(x: Array) -> Array:
    return x[..., 0].swapaxes(0, 1)


def _scale(q: Array, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _gated_states(q: Array, k: Array, v: Array, g: Array, initial_state: Array | None) -> tuple[Array, Array]:
    initial, decays = (
        _start(q, k, v, initial_state),
        np.exp(_columns(np.broadcast_to(g, q.shape, subok=True))),
    )
    return decays, _recurrence(decays, _columns(k) * _columns(v).mT, initial)


@op
def gated_linear_attention(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    *,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
) -> Any:
    """`S = exp(g)[:, None] * S + outer(k, v)`, and the output is `scale * q @ S`.

    All four are [batch, length, heads, width]; g holds the logarithm of a decay for each feature of k.
    A state is [batch, heads, key width, value width].
    """
    _, states = _gated_states(q, k, v, g, initial_state)
    output = _from_columns(states[1:].mT @ _columns(q * _scale(q, scale)))
    return _with_last(output, states[-1], output_final_state)


@gated_linear_attention.vjp
def _(
    to: Any, y: Any, q: Array, k: Array, v: Array, g: Array, *, scale: Any, initial_state: Any, **_: Any
) -> dict[str, Any]:
    to_output, to_last = to if isinstance(to, tuple) else (to, 0.0)
    to_read = _columns(to_output * _scale(q, scale))
    decays, states = _gated_states(q, k, v, g, initial_state)
    to_logs, to_terms, to_initial = _recurrence_gradients(_columns(q) * to_read.mT, to_last, decays, states)
    return {
        "q": _from_columns(states[1:] @ to_read),
        "k": _from_columns(to_terms @ _columns(v)),
        "v": _from_columns(to_terms.mT @ _columns(k)),
        "g": to_logs.sum(-1).swapaxes(0, 1),
        "initial_state": to_initial,
    }


def _delta_states(q: Array, k: Array, v: Array, g: Array, beta: Array, initial: Any) -> tuple[Array, ...]:
    """The states, and for each step the decay and what the decayed state gets wrong about v."""
    states, misses = [_start(q, k, v, initial)], []
    if not g.shape == beta.shape == q.shape[:-1]:
        raise ValueError(f"g and beta must have shape {q.shape[:-1]}, not {g.shape} and {beta.shape}")
    decays = np.exp(_columns(g[..., None]))
    for decay, key, value, rate in zip(decays, _columns(k), _columns(v), _columns(beta[..., None])):
        decayed = decay * states[-1]
        misses.append(value - decayed.mT @ key)
        states.append(decayed + key * (rate * misses[-1]).mT)
    return np.stack(states), decays, np.stack(misses)


@op
def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
) -> Any:
    """`S = exp(g) * S`, then `S += beta * outer(k, v - k @ S)`, and the output is `scale * q @ S`.

    Shapes are those of `gated_linear_attention`, but g and beta are [batch, length, heads].
    """
    states, *_ = _delta_states(q, k, v, g, beta, initial_state)
    output = _from_columns(states[1:].mT @ _columns(q * _scale(q, scale)))
    return _with_last(output, states[-1], output_final_state)


@gated_delta_rule.vjp
def _(
    to: Any,
    y: Any,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: Any,
    initial_state: Any,
    **_: Any,
) -> dict[str, Any]:
    to_output, carried = to if isinstance(to, tuple) else (to, 0.0)
    to_read, keys, rates = _columns(to_output * _scale(q, scale)), _columns(k), _columns(beta[..., None])
    states, decays, misses = _delta_states(q, k, v, g, beta, initial_state)
    to_states, to_updates = _columns(q) * to_read.mT, np.zeros_like(misses)
    to_decayed = np.zeros_like(to_states)
    for step in reversed(range(len(keys))):
        to_states[step] = to_states[step] + carried
        to_updates[step] = to_states[step].mT @ keys[step]
        to_decayed[step] = to_states[step] - keys[step] * (rates[step] * to_updates[step]).mT
        carried = decays[step] * to_decayed[step]
    decayed, to_misses = decays * states[:-1], rates * to_updates
    return {
        "q": _from_columns(states[1:] @ to_read),
        "k": _from_columns(to_states @ (rates * misses) - decayed @ to_misses),
        "v": _from_columns(to_misses),
        "g": (to_decayed * decayed).sum((-2, -1)).swapaxes(0, 1),
        "beta": (to_updates * misses).sum((-2, -1)).swapaxes(0, 1),
        "initial_state": carried,
    }
