"""LSTM and GRU: one cell, and whole stacks of layers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from harness.model.dtypes import Array
from harness.model.op import in_pytorch, op
from harness.reference.products import linear

Tensors = Sequence[Array]
Pullback = Callable[..., tuple[Array, list[Array], list[Array]]]
# A cell gives its new state, hidden state first, and a pullback from that state's cotangent to those of its
# input, its old state and its parameters.
Cell = Callable[..., tuple[list[Array], Pullback]]
LAYERS = "input, hx, params, has_biases, num_layers, dropout=0.0, train=..., bidirectional, batch_first"


def _projections(
    gates: int, x: Array, state: Tensors, w_ih: Array, w_hh: Array, b_ih: Any = None, b_hh: Any = None
) -> tuple[list[Array], list[Array], Callable[[Tensors, Tensors], tuple[Array, Array, list[Array]]]]:
    """What the input and the hidden state each add to every gate, and the pullback of both."""
    h = state[0]
    if x.ndim != 2 or any(tensor.shape != (len(x), w_hh.shape[-1]) for tensor in state):
        raise ValueError(f"an input of shape {x.shape} and a state of {h.shape} do not fit these weights")
    if not len(w_ih) == len(w_hh) == gates * h.shape[1]:
        raise ValueError(f"the weights need {gates} rows for each of the {h.shape[1]} hidden features")

    def pullback(to_inputs: Tensors, to_hiddens: Tensors) -> tuple[Array, Array, list[Array]]:
        a, b = np.concatenate(to_inputs, 1), np.concatenate(to_hiddens, 1)
        return a @ w_ih, b @ w_hh, [a.T @ x, b.T @ h, a.sum(0), b.sum(0)]

    return np.split(linear(x, w_ih, b_ih), gates, 1), np.split(linear(h, w_hh, b_hh), gates, 1), pullback


def lstm_gate_gradients(to_h: Any, to_cell: Any, *saved: Array) -> tuple[list[Array], Array]:
    """The gradients to the four gates before their activations, and to the old cell state."""
    old, squashed, admit, forget, fresh, emit = saved
    to_cell = to_cell + to_h * emit * (1 - squashed * squashed)
    to_sums = [
        to_cell * fresh * admit * (1 - admit),
        to_cell * old * forget * (1 - forget),
        to_cell * admit * (1 - fresh * fresh),
        to_h * squashed * emit * (1 - emit),
    ]
    return to_sums, to_cell * forget


def gru_gate_gradients(to_h: Array, *saved: Array) -> tuple[list[Array], list[Array], Array]:
    """The gradients to what the input and the hidden state add to each gate, and straight to that state."""
    reset, keep, fresh, old, hidden = saved
    to_fresh = to_h * (1 - keep) * (1 - fresh * fresh)
    to_gates = [to_fresh * hidden * reset * (1 - reset), to_h * (old - fresh) * keep * (1 - keep)]
    return [*to_gates, to_fresh], [*to_gates, to_fresh * reset], to_h * keep


def _lstm_step(x: Array, state: Tensors, *params: Any) -> tuple[list[Array], Pullback]:
    inputs, hiddens, project_back = _projections(4, x, state, *params)
    sums = [a + b for a, b in zip(inputs, hiddens)]
    admit, forget, fresh, emit = expit(sums[0]), expit(sums[1]), np.tanh(sums[2]), expit(sums[3])
    _, old = state
    cell = forget * old + admit * fresh
    squashed = np.tanh(cell)

    def pullback(to_h: Array, to_cell: Array) -> tuple[Array, list[Array], list[Array]]:
        to_sums, to_old = lstm_gate_gradients(to_h, to_cell, old, squashed, admit, forget, fresh, emit)
        to_x, to_old_h, to_params = project_back(to_sums, to_sums)
        return to_x, [to_old_h, to_old], to_params

    return [emit * squashed, cell], pullback


def _gru_step(x: Array, state: Tensors, *params: Any) -> tuple[list[Array], Pullback]:
    inputs, hiddens, project_back = _projections(3, x, state, *params)
    reset, keep = expit(inputs[0] + hiddens[0]), expit(inputs[1] + hiddens[1])
    fresh, (old,) = np.tanh(inputs[2] + reset * hiddens[2]), state

    def pullback(to_h: Array) -> tuple[Array, list[Array], list[Array]]:
        to_inputs, to_hiddens, to_kept = gru_gate_gradients(to_h, reset, keep, fresh, old, hiddens[2])
        to_x, to_old, to_params = project_back(to_inputs, to_hiddens)
        return to_x, [to_old + to_kept], to_params

    return [fresh + keep * (old - fresh)], pullback


@op
def lstm_cell(
    x: Array, hx: Tensors, w_ih: Array, w_hh: Array, b_ih: Array | None = None, b_hh: Array | None = None
) -> tuple[Array, ...]:
    return tuple(_lstm_step(x, hx, w_ih, w_hh, b_ih, b_hh)[0])


@lstm_cell.vjp
def _(g: Tensors, y: Tensors, x: Array, hx: Tensors, *params: Any) -> tuple[Any, ...]:
    to_x, to_state, to_params = _lstm_step(x, hx, *params)[1](*g)
    return to_x, to_state, *to_params


@op
def gru_cell(
    x: Array, hx: Array, w_ih: Array, w_hh: Array, b_ih: Array | None = None, b_hh: Array | None = None
) -> Array:
    return _gru_step(x, [hx], w_ih, w_hh, b_ih, b_hh)[0][0]


@gru_cell.vjp
def _(g: Array, y: Array, x: Array, hx: Array, *params: Any) -> tuple[Array, ...]:
    to_x, to_state, to_params = _gru_step(x, [hx], *params)[1](g)
    return to_x, *to_state, *to_params


def _unrolled(
    cell: Cell, x: Array, state: Tensors, params: Tensors, way: int
) -> tuple[Array, Tensors, Pullback]:
    """One cell along the first axis of `x`: forwards if `way` is 1, and backwards if it is -1."""
    outputs, pullbacks = [], []
    for row in x[::way]:
        state, back = cell(row, state, *params)
        outputs.append(state[0])
        pullbacks.append(back)

    def pullback(to_outputs: Array, to_state: list[Array]) -> tuple[Array, list[Array], list[Array]]:
        to_rows, to_params = [], []
        for back, to_output in zip(pullbacks[::-1], to_outputs[::-way]):
            to_row, to_state, parts = back(to_state[0] + to_output, *to_state[1:])
            to_rows.append(to_row)
            to_params.append(parts[: len(params)])
        return (
            np.stack(to_rows[::-way]),
            to_state,
            [np.stack(gradients).sum(0) for gradients in zip(*to_params)],
        )

    return np.stack(outputs[::way]), state, pullback


def _stacked(
    cell: Cell,
    x: Array,
    hx: Tensors,
    params: Tensors,
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[tuple[Array, ...], Pullback]:
    ways, size = (1, -1) if bidirectional else (1,), 4 if has_biases else 2
    count = num_layers * len(ways)
    if x.ndim != 3 or len(params) != count * size or any(len(tensor) != count for tensor in hx):
        raise ValueError(f"expected a 3-D input, {count} initial states and {count * size} parameters")

    def by_time(array: Array) -> Array:
        return array.swapaxes(0, 1) if batch_first else array

    x, runs = by_time(x), []
    for first in range(0, count, len(ways)):
        for at, way in enumerate(ways, first):
            runs.append(_unrolled(cell, x, [tensor[at] for tensor in hx], params[at * size :][:size], way))
        x = np.concatenate([run[0] for run in runs[first:]], -1)

    def pullback(to_x: Array, *to_final: Array) -> tuple[Array, list[Array], list[Array]]:
        to_x = by_time(to_x)
        found: list[Any] = []
        for first in reversed(range(0, count, len(ways))):
            halves = enumerate(np.split(to_x, len(ways), -1), first)
            layer = [runs[at][2](half, [gradients[at] for gradients in to_final]) for at, half in halves]
            to_x, found = sum((gradients[0] for gradients in layer[1:]), layer[0][0]), layer + found
        to_initial = [np.stack(tensor) for tensor in zip(*(part[1] for part in found))]
        return by_time(to_x), to_initial, [gradient for part in found for gradient in part[2]]

    return (by_time(x), *map(np.stack, zip(*(run[1] for run in runs)))), pullback


@in_pytorch(LAYERS)
@op
def lstm(
    x: Array,
    hx: Tensors,
    params: Tensors,
    *,
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Array, ...]:
    """Gives the output and final states. `params` has w_ih, w_hh, b_ih, b_hh by layer, then direction."""
    return _stacked(_lstm_step, x, hx, params, has_biases, num_layers, bidirectional, batch_first)[0]


@lstm.vjp
def _(g: Tensors, y: Tensors, x: Array, hx: Tensors, params: Tensors, **layers: Any) -> tuple[Any, ...]:
    return _stacked(_lstm_step, x, hx, params, **layers)[1](*g)


@in_pytorch(LAYERS)
@op
def gru(
    x: Array,
    hx: Array,
    params: Tensors,
    *,
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Array, ...]:
    """Gives the output and the final state. `params` is as for `lstm`."""
    return _stacked(_gru_step, x, [hx], params, has_biases, num_layers, bidirectional, batch_first)[0]


@gru.vjp
def _(g: Tensors, y: Tensors, x: Array, hx: Array, params: Tensors, **layers: Any) -> tuple[Any, ...]:
    to_x, (to_hx,), to_params = _stacked(_gru_step, x, [hx], params, **layers)[1](*g)
    return to_x, to_hx, to_params
