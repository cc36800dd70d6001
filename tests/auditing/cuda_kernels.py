"""Stand-ins on the CPU for the kernels that only CUDA has, with its op names and output conventions.

They are made of torch's CPU ops and share nothing with the audit's references. A backward reads what its
forward saved, as CUDA's does. Attention is in `cuda_attention.py`.
"""

import warnings
from contextlib import contextmanager
from functools import partial

import torch
from torch.nn import functional

from harness.auditing import recorder

KERNELS = {}
_INCLUDED, _EXCLUDED = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def kernel(*names):
    def register(function):
        KERNELS.update(dict.fromkeys(names, function))
        return function

    return register


@contextmanager
def installed(replacements=()):
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for name, function in (KERNELS | dict(replacements)).items():
                library.impl(name, function, "CPU")
        # `_fused_rms_norm` is a composite on the CPU, but not while it has a kernel.
        _forget_kernels()
        try:
            yield
        finally:
            _forget_kernels()


def _forget_kernels():
    recorder._is_composite.cache_clear()
    recorder._kernel_key.cache_clear()


def gradients(function, inputs, cotangents):
    """By autograd, which is off inside a kernel."""
    with torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED), torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        pairs = [pair for pair in zip(function(*leaves), cotangents) if pair[1] is not None]
        return torch.autograd.grad(
            [y for y, _ in pairs], leaves, [g for _, g in pairs], materialize_grads=True
        )


def _recur(x, state, weights, stride, mode, layers, batch_first, bidirectional, batch_sizes):
    """In half precision it rounds more than cuDNN does, as it sums each weight's gradient step by step."""
    run = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[mode]
    shared = state if mode == 2 else state[0], weights, stride >= 4, layers, 0.0, True, bidirectional
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return run(x, torch.tensor(batch_sizes), *shared) if batch_sizes else run(x, *shared, batch_first)


def _unpacked(buffer, weights):
    return [part.view_as(like) for part, like in zip(buffer.split([x.numel() for x in weights]), weights)]


@kernel("_cudnn_rnn")
def _(x, weights, stride, buffer, hx, cx, mode, _, __, layers, batch_first, p, train, both, sizes, ___):
    buffer = torch.cat([weight.flatten() for weight in weights]) if buffer is None else buffer
    state, options = [hx] if cx is None else [hx, cx], (stride, mode, layers, batch_first, both, sizes)
    y, hy, *cy = _recur(x, state, _unpacked(buffer, weights), *options)
    return y, hy, cy[0] if cy else hx.new_empty(0), torch.ones(16 * train, dtype=torch.uint8), buffer


@kernel("_cudnn_rnn_backward")
def _(x, weights, stride, buffer, hx, cx, y, to_y, to_hy, to_cy, mode, *rest):
    _, _, layers, batch_first, _, _, both, sizes, _, reserve, wanted = rest
    state, options = [hx] if cx is None else [hx, cx], (stride, mode, layers, batch_first, both, sizes)

    def forward(x, *others):
        return _recur(x, others[: len(state)], others[len(state) :], *options)

    found = gradients(forward, [x, *state, *_unpacked(buffer, weights)], [to_y, to_hy, to_cy])
    # cuDNN uses up its reserve.
    found, _ = [gradient * reserve[0] for gradient in found], reserve.numpy().fill(0)
    return *found[:2], None if cx is None else found[2], found[1 + len(state) :] if wanted[3] else []


def _biased(gates, bias):
    return gates.float() if bias is None else gates.float() + bias


@kernel("_thnn_fused_lstm_cell")
def _(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    i, f, c, o = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    cy = f.sigmoid() * cx + i.sigmoid() * c.tanh()
    workspace = torch.cat([i.sigmoid(), f.sigmoid(), c.tanh(), o.sigmoid()], 1)
    return tuple(x.to(cx.dtype) for x in (o.sigmoid() * cy.tanh(), cy, workspace))


_sigmoid_backward, _tanh_backward = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward


@kernel("_thnn_fused_lstm_cell_backward_impl")
def _(to_hy, to_cy, cx, cy, workspace, has_bias):
    i, f, c, o = workspace.float().chunk(4, 1)
    to_hy, to_cy = (torch.zeros_like(o) if g is None else g.float() for g in (to_hy, to_cy))
    total = to_cy + _tanh_backward(to_hy * o, cy.float().tanh())
    parts = [_sigmoid_backward(total * c, i), _sigmoid_backward(total * cx, f), _tanh_backward(total * i, c)]
    to_gates = torch.cat([*parts, _sigmoid_backward(to_hy * cy.float().tanh(), o)], 1).to(cx.dtype)
    return to_gates, (total * f).to(cx.dtype), to_gates.sum(0) if has_bias else None


@kernel("_thnn_fused_gru_cell")
def _(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    (ir, iz, n), (hr, hz, hn) = (
        _biased(*pair).chunk(3, 1) for pair in ((input_gates, input_bias), (hidden_gates, hidden_bias))
    )
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    n = (n + r * hn).tanh()
    return n.lerp(hx.float(), z).to(hx.dtype), torch.cat([r, z, n, hx, hn], 1).to(hx.dtype)


@kernel("_thnn_fused_gru_cell_backward")
def _(g, workspace, has_bias):
    r, z, n, hx, hn = workspace.float().chunk(5, 1)
    to_n = _tanh_backward(g * (1 - z), n)
    shared = [_sigmoid_backward(to_n * hn, r), _sigmoid_backward(g * (hx - n), z)]
    both = [torch.cat([*shared, last], 1).to(g.dtype) for last in (to_n, to_n * r)]
    return *both, (g * z).to(g.dtype), *(gates.sum(0) if has_bias else None for gates in both)


@kernel("_cudnn_ctc_loss", "_cudnn_ctc_loss.Tensor")
def _(log_probs, targets, frames, labels, blank, deterministic, zero_infinity):
    def losses(x):
        return [functional.ctc_loss(x.log_softmax(-1), targets.long(), frames, labels, blank, "none")]

    return *losses(log_probs), *gradients(losses, [log_probs], [torch.ones(len(frames))])


_sample = partial(functional.grid_sample, align_corners=True)
_grid = partial(functional.affine_grid, align_corners=True)
kernel("cudnn_grid_sampler")(lambda x, grid: _sample(x, grid))
kernel("cudnn_grid_sampler_backward")(lambda x, grid, g: gradients(lambda *a: [_sample(*a)], [x, grid], [g]))
kernel("cudnn_affine_grid_generator")(lambda theta, *size: _grid(theta, size))
kernel("cudnn_affine_grid_generator_backward")(
    lambda g, *size: gradients(lambda theta: [_grid(theta, size)], [g.new_zeros(len(g), 2, 3)], [g])[0]
)


def _convolve(x, weight, bias, stride, padding, dilation, groups, output_padding=None):
    extra = output_padding is not None, output_padding or [0] * len(stride), groups
    return torch.convolution(x.float(), weight.float(), bias, stride, padding, dilation, *extra).to(x.dtype)


@kernel("cudnn_convolution")
def _(x, weight, padding, stride, dilation, groups, *_):
    return _convolve(x, weight, None, stride, padding, dilation, groups)


@kernel("cudnn_convolution_transpose")
def _(x, weight, padding, output_padding, stride, dilation, groups, *_):
    return _convolve(x, weight, None, stride, padding, dilation, groups, output_padding)


kernel("cudnn_convolution_relu")(lambda *args: _convolve(*args).relu())
kernel("cudnn_convolution_add_relu")(
    lambda x, weight, z, alpha, *rest: _convolve(x, weight, *rest).add(z, alpha=alpha or 1).relu()
)
kernel("_conv_depthwise2d", "conv_depthwise3d")(
    lambda x, weight, _, *rest: _convolve(x, weight, *rest, x.shape[1])
)
kernel("_masked_scale")(lambda x, mask, scale: x * scale * mask)
kernel("mm.dtype", "bmm.dtype")(lambda left, right, dtype: left.to(dtype) @ right.to(dtype))
kernel("addmm.dtype", "baddbmm.dtype")(
    lambda x, left, right, dtype, beta=1, alpha=1: (
        beta * x.to(dtype) + alpha * (left.to(dtype) @ right.to(dtype))
    )
)


def _rows(x):
    """One for each channel."""
    return x.float().transpose(0, 1).flatten(1)


def _unrows(rows, like):
    return rows.view(like.transpose(0, 1).shape).transpose(0, 1).contiguous().to(like.dtype)


@kernel("batch_norm_stats")
def _statistics(x, eps):
    variance, mean = torch.var_mean(_rows(x), 1, correction=0)
    return mean, (variance + eps).rsqrt()


@kernel("batch_norm_gather_stats_with_counts")
def _gather(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    mean = squares = seen = 0
    for own, invstd, count in zip(means, invstds, counts.tolist()):
        squares += (invstd**-2 - eps) * count + (mean - own) ** 2 * seen * count / (seen + count)
        mean, seen = (mean * seen + own * count) / (seen + count), seen + count
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(squares / (seen - 1), momentum)
    return mean, (squares / seen + eps).rsqrt()


kernel("batch_norm_gather_stats")(lambda *args: _gather(*args[:-1], torch.full([len(args[1])], args[-1])))


@kernel("batch_norm_elemt")
def _normalize(x, weight, bias, mean, invstd, eps):
    y = (_rows(x).T - mean) * invstd * (1 if weight is None else weight) + (0 if bias is None else bias)
    return _unrows(y.T, x)


@kernel("batch_norm_backward_reduce")
def _reduce(g, x, mean, invstd, weight, for_input=True, for_weight=True, for_bias=True):
    plain, centred = _rows(g).sum(1), torch.linalg.vecdot(_rows(g), _rows(x) - mean[:, None])
    found = zip(
        (plain, centred, centred * invstd, plain.clone()), (for_input, for_input, for_weight, for_bias)
    )
    return tuple(value if wanted else None for value, wanted in found)


@kernel("batch_norm_backward_elemt")
def _to_input(g, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    along = (sum_dy + (_rows(x).T - mean) * invstd * invstd * sum_dy_xmu) / counts.sum()
    return _unrows(((_rows(g).T - along) * invstd * (1 if weight is None else weight)).T, x)


@kernel("miopen_batch_norm")
def _batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps):
    if not training:
        y = _normalize(x, weight, bias, running_mean, (running_var + eps).rsqrt(), eps)
        return y, weight.new_empty(0), weight.new_empty(0)
    mean, invstd = _statistics(x, eps)
    _gather(
        x, mean[None], invstd[None], running_mean, running_var, momentum, eps, torch.tensor([x[:, 0].numel()])
    )
    return _normalize(x, weight, bias, mean, invstd, eps), mean, invstd


kernel("cudnn_batch_norm")(lambda *args: (*_batch_norm(*args), torch.empty(0, dtype=torch.uint8)))


@kernel("cudnn_batch_norm_backward", "miopen_batch_norm_backward")
def _(x, g, weight, running_mean, running_var, mean, invstd, *_):
    sums = _reduce(g, x, mean, invstd, weight)
    return _to_input(g, x, mean, invstd, weight, *sums[:2], torch.tensor(x[:, 0].numel())), *sums[2:]


@kernel("_fused_rms_norm")
def _(x, shape, weight, eps):
    squares = x.float().square().mean(list(range(-len(shape), 0)), keepdim=True)
    rstd = (squares + (torch.finfo(torch.float32).eps if eps is None else eps)).rsqrt()
    return (x * rstd * (1 if weight is None else weight)).to(x.dtype), rstd


@kernel("_fused_rms_norm_backward")
def _(g, x, shape, rstd, weight, wanted):
    unit, to_unit = x * rstd, g.float() * (1 if weight is None else weight)
    to_x = (to_unit - unit * (unit * to_unit).mean(list(range(-len(shape), 0)), keepdim=True)) * rstd
    return to_x.to(x.dtype), (g * unit).sum_to_size(shape).to(x.dtype) if wanted[1] else None


# The CPU has kernels for the rest too, with other conventions.
@kernel("native_layer_norm")
def _(x, shape, weight, bias, eps):
    """The statistics are in float32, whatever the input's dtype."""
    variance, mean = torch.var_mean(x.float(), list(range(-len(shape), 0)), correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    return ((x - mean) * rstd * weight + bias).to(x.dtype), mean, rstd


@kernel("native_layer_norm_backward")
def _(g, x, shape, mean, rstd, weight, bias, wanted):
    unit, to_unit, axes = (x - mean) * rstd, g.float() * weight, list(range(-len(shape), 0))
    to_x = (to_unit - to_unit.mean(axes, True) - unit * (unit * to_unit).mean(axes, True)) * rstd
    found = to_x, (g * unit).sum_to_size(shape), g.float().sum_to_size(shape)
    return tuple(y.to(x.dtype) if is_wanted else None for y, is_wanted in zip(found, wanted))


@kernel("_softmax")
def _(x, dim, half_to_float):
    """Under autocast it is given float16 and gives float32, which the CPU's refuses."""
    return (x.float() - x.float().logsumexp(dim, True)).exp().to(torch.float32 if half_to_float else x.dtype)


@kernel("_softmax_backward_data")
def _(g, y, dim, dtype):
    return ((g.float() - (g.float() * y).sum(dim, True)) * y).to(dtype)
