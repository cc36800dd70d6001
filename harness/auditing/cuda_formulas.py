"""References for the ops that only CUDA has kernels for: cuDNN's, the fused cells and SyncBatchNorm's."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

from harness.auditing import bindings, formulas
from harness.auditing.formulas import NoAnswer, by_channel, formula, forward_of, vjp_of
from harness.model.dtypes import Array
from harness.reference import recurrent

formula("masked_scale")(lambda self, mask, scale: self * mask * scale)


@formula("cudnn_convolution cudnn_convolution_transpose conv_depthwise2d conv_depthwise3d")
def _convolved(self: Array, **rest: Any) -> Any:
    implied = {"input": self, "groups": self.shape[1], "transposed": "output_padding" in rest}
    op, kwargs = bindings.convolution(implied | rest)
    return op.forward(**kwargs)


@formula("cudnn_convolution_relu cudnn_convolution_add_relu")
def _(z: Array | None = None, alpha: float | None = None, **rest: Any) -> Array:
    y = _convolved(**rest)
    return np.maximum(y if z is None else y + (1 if alpha is None else alpha) * z, 0)


_SAMPLING = {"mode": "bilinear", "padding_mode": "zeros", "align_corners": True}
formula("cudnn_grid_sampler")(lambda self, grid: forward_of("grid_sample", self, grid, **_SAMPLING))
formula("cudnn_grid_sampler_backward")(
    lambda self, grid, grad_output: vjp_of("grid_sample", grad_output, self, grid, **_SAMPLING)
)
formula("cudnn_affine_grid_generator")(
    lambda theta, N, C, H, W: forward_of("affine_grid", theta, size=(N, C, H, W), align_corners=True)
)
formula("cudnn_affine_grid_generator_backward")(
    lambda grad, N, C, H, W: vjp_of("affine_grid", grad, None, size=(N, C, H, W), align_corners=True)
)


@formula("cudnn_ctc_loss")
def _(log_probs: Array, targets: Array, blank: int, **rest: Any) -> list[Array]:
    """cuDNN normalizes its input, and gives each sample's loss and the gradient of their sum."""
    normalized = forward_of("log_softmax", log_probs, dim=-1)
    inputs = normalized, targets, rest["input_lengths"], rest["target_lengths"]
    options = {"blank": blank, "reduction": "none", "zero_infinity": False}
    losses = forward_of("ctc_loss", *inputs, **options)
    if np.isinf(losses).any():
        raise NoAnswer("a target is too long for its input")
    g = vjp_of("ctc_loss", np.ones_like(losses), *inputs, **options)
    # The backward of the normalization takes away zero, but a kernel that has that step rounds in it.
    return [losses, g - np.exp(normalized) * g.sum(-1, keepdims=True)]


@formula("batch_norm_stats")
def _(input: Array, eps: float) -> list[Array]:
    mean, variance = formulas.statistics(input)
    return [mean, 1 / np.sqrt(variance + eps)]


@formula("batch_norm_gather_stats batch_norm_gather_stats_with_counts")
def _(mean: Array, invstd: Array, momentum: float, eps: float, **rest: Any) -> list[Any]:
    """`mean` and `invstd` have a row for each rank."""
    counts = (rest["counts"] if "counts" in rest else np.full(len(mean), rest["count"])).reshape(-1, 1)
    total = float(np.asarray(counts).sum())
    overall = (counts * mean).sum(0) / total
    squares = (counts * (1 / invstd**2 - eps + (mean - overall) ** 2)).sum(0)
    running, batch = [rest["running_mean"], rest["running_var"]], (overall, squares / (total - 1))
    return [overall, 1 / np.sqrt(squares / total + eps), *formulas.averaged_in(running, batch, momentum)]


@formula("batch_norm_elemt")
def _(input: Array, weight: Any, bias: Any, mean: Array, invstd: Array, eps: float) -> Array:
    scale = by_channel(invstd if weight is None else invstd * weight, input)
    return (input - by_channel(mean, input)) * scale + (0 if bias is None else by_channel(bias, input))


@formula("batch_norm_backward_reduce")
def _(grad_out: Array, input: Array, mean: Array, invstd: Array, **_: Any) -> list[Array]:
    axes = (0, *range(2, input.ndim))
    sum_dy, sum_dy_xmu = grad_out.sum(axes), (grad_out * (input - by_channel(mean, input))).sum(axes)
    return [sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy]


@formula("batch_norm_backward_elemt")
def _(
    grad_out: Array, input: Array, mean: Array, invstd: Array, weight: Any, count: Array, **sums: Any
) -> Array:
    shift, slope = sums["sum_dy"] / count.sum(), sums["sum_dy_xmu"] / count.sum() * invstd**2
    scale = invstd if weight is None else invstd * weight
    mean, shift, slope, scale = (by_channel(values, input) for values in (mean, shift, slope, scale))
    return (grad_out - shift - (input - mean) * slope) * scale


def _gates(count: int, gates: Array, bias: Array | None) -> list[Array]:
    return np.split(gates if bias is None else gates + bias, count, 1)


@formula("thnn_fused_lstm_cell")
def _(input_gates: Array, hidden_gates: Array, cx: Array, input_bias: Any, hidden_bias: Any) -> list[Array]:
    """The workspace of a fused cell is compared too, since its backward is judged on it."""
    sums = [a + b for a, b in zip(_gates(4, input_gates, input_bias), _gates(4, hidden_gates, hidden_bias))]
    admit, forget, fresh, emit = gates = [expit(sums[0]), expit(sums[1]), np.tanh(sums[2]), expit(sums[3])]
    cy = forget * cx + admit * fresh
    return [emit * np.tanh(cy), cy, np.concatenate(gates, 1)]


@formula("thnn_fused_lstm_cell_backward_impl")
def _(grad_hy: Any, grad_cy: Any, cx: Array, cy: Array, workspace: Array, has_bias: bool) -> list[Array]:
    to_h, to_cell = (0 if g is None else g for g in (grad_hy, grad_cy))
    to_sums, to_cx = recurrent.lstm_gate_gradients(to_h, to_cell, cx, np.tanh(cy), *np.split(workspace, 4, 1))
    to_gates = np.concatenate(to_sums, 1)
    return [to_gates, to_cx, to_gates.sum(0)]


@formula("thnn_fused_gru_cell")
def _(input_gates: Array, hidden_gates: Array, hx: Array, input_bias: Any, hidden_bias: Any) -> list[Array]:
    inputs, hiddens = _gates(3, input_gates, input_bias), _gates(3, hidden_gates, hidden_bias)
    reset, keep = expit(inputs[0] + hiddens[0]), expit(inputs[1] + hiddens[1])
    fresh = np.tanh(inputs[2] + reset * hiddens[2])
    return [fresh + keep * (hx - fresh), np.concatenate([reset, keep, fresh, hx, hiddens[2]], 1)]


@formula("thnn_fused_gru_cell_backward")
def _(grad_hy: Array, workspace: Array, has_bias: bool) -> list[Array]:
    *parts, to_hx = recurrent.gru_gate_gradients(grad_hy, *np.split(workspace, 5, 1))
    to_inputs, to_hiddens = (np.concatenate(gates, 1) for gates in parts)
    return [to_inputs, to_hiddens, to_hx, to_inputs.sum(0), to_hiddens.sum(0)]


def _elman_step(relu: bool, x: Array, state: list[Array], *params: Any) -> tuple[list[Array], Any]:
    (from_input,), (from_hidden,), project_back = recurrent._projections(1, x, state, *params)
    h = np.maximum(from_input + from_hidden, 0) if relu else np.tanh(from_input + from_hidden)

    def pullback(to_h: Array) -> tuple[Array, list[Array], list[Array]]:
        to_sum = to_h * (h > 0 if relu else 1 - h * h)
        to_x, to_old, to_params = project_back([to_sum], [to_sum])
        return to_x, [to_old], to_params

    return [h], pullback


# By cuDNN's `mode`.
_CELLS: list[recurrent.Cell] = [
    *(partial(_elman_step, relu) for relu in (True, False)),
    *(recurrent._lstm_step, recurrent._gru_step),
]


def _runs(input: Array, state: list[Array], batch_sizes: list[int], **rest: Any) -> Iterator[tuple[Any, ...]]:
    """For the sequences of each length: their places in the input and the states, results and pullback."""
    groups: list[tuple[Any, Any]] = [(..., slice(None))]
    if batch_sizes:
        starts, ended = np.cumsum([0, *batch_sizes]), [*batch_sizes[1:], 0]
        ending = [(time, np.arange(*span)) for time, span in enumerate(zip(ended, batch_sizes), 1)]
        groups = [(starts[:time, None] + samples, samples) for time, samples in ending if len(samples)]
    layers = rest["weight"], rest["weight_stride0"] == 4, rest["num_layers"], rest["bidirectional"]
    cell, batch_first = _CELLS[rest["mode"]], rest["batch_first"] and not batch_sizes
    for rows, samples in groups:
        run = recurrent._stacked(cell, input[rows], [x[:, samples] for x in state], *layers, batch_first)
        yield [rows, *[(slice(None), samples)] * len(state)], *run


@formula("cudnn_rnn")
def _(input: Array, hx: Array, cx: Any, **rest: Any) -> list[Array]:
    state, width = [hx] if cx is None else [hx, cx], hx.shape[-1] * (1 + rest["bidirectional"])
    results = [np.zeros_like(input, shape=(*input.shape[:-1], width)), *map(np.zeros_like, state)]
    for places, parts, _ in _runs(input, state, **rest):
        for result, place, part in zip(results, places, parts):
            result[place] = part
    return results


@formula("cudnn_rnn_backward")
def _(input: Array, hx: Array, cx: Any, output: Array, **rest: Any) -> list[Any]:
    state = [hx] if cx is None else [hx, cx]
    cotangents = formulas.cotangents_of([output, *state], rest)
    results, to_weights = [np.zeros_like(x) for x in (input, *state)], []
    for places, _, pullback in _runs(input, state, **rest):
        to_input, to_state, to_params = pullback(*(g[place] for g, place in zip(cotangents, places)))
        to_weights.append(to_params)
        for result, place, part in zip(results, places, (to_input, *to_state)):
            result[place] = part
    return [*results, *[None] * (cx is None), *(sum(others, first) for first, *others in zip(*to_weights))]
