"""Calls of the ops that only CUDA has. Autograd makes the calls of their backwards, as it does on CUDA."""

from dataclasses import dataclass, field
from functools import partial

import torch

from harness.auditing.schemas import tensors_in
from tests.auditing import cuda_attention  # noqa: F401

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
_RANDOM = torch.Generator().manual_seed(0)


def constant(*shape, dtype=F32):
    return torch.randn(shape, generator=_RANDOM).to(dtype)


def leaf(*shape, dtype=F32, scale=1.0):
    return (constant(*shape) * scale).to(dtype).requires_grad_()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@dataclass
class Call:
    name: str
    args: tuple
    # The op of its backward, if only CUDA has that too.
    backward: str | None = None
    kwargs: dict = field(default_factory=dict)

    @property
    def op(self):
        name, _, overload = self.name.partition(".")
        return getattr(getattr(torch.ops.aten, name), overload or "default")

    @property
    def names(self):
        return [self.name, self.backward] if self.backward else [self.name]

    def step(self, cotangent=torch.randn_like):
        """What runs it once, on new copies of its arguments."""
        args = torch.utils._pytree.tree_map_only(torch.Tensor, _copy, self.args)

        def run():
            torch.manual_seed(0)
            with torch.set_grad_enabled(self.backward is not None):
                outputs = [
                    y for y in tensors_in(self.op(*args, **self.kwargs)) if y.requires_grad and y.numel()
                ]
            # A model does not use the statistics of a norm.
            outputs = outputs[:1] if "norm" in self.name else outputs
            if self.backward:
                torch.autograd.backward(outputs, list(map(cotangent, outputs)))

        return run


def _copy(x):
    return x.detach().clone().requires_grad_(x.requires_grad)


def heads(queries, keys, shared=4, dtype=BF16, batch=2, last=False):
    shapes = [(batch, 4, queries, 8), *[(batch, shared, keys, 8)] * 2]
    return [leaf(*((b, n, h, e) if last else (b, h, n, e)), dtype=dtype) for b, h, n, e in shapes]


def sdpa(kind, *args, **kwargs):
    name = f"_scaled_dot_product_{kind}_attention"
    return Call(name, args, f"{name}_backward", kwargs)


def direct(kind, *args, backward=True, **kwargs):
    name = f"_{kind}_attention"
    return Call(f"{name}_forward", args, f"{name}_backward" if backward else None, kwargs)


def packed(*batch):
    """Three sequences, with fewer queries than keys, as many, and more."""
    return [leaf(*batch, length, 4, 8, dtype=F16) for length in (14, 16, 16)]


STARTS = ints(0, 3, 8, 14), ints(0, 7, 12, 16), 6, 7


def rnn(mode, dtype=F32, layers=1, both=False, biased=True, first=False, sizes=(), p=0.0, projected=0):
    """As `nn.LSTM` calls it, with the weights in one buffer too."""
    gates, ways, width = (1, 1, 4, 3)[mode] * 6, 1 + both, projected or 6
    shapes = [
        [(gates, width * ways if layer else 5), (gates, width), *[(gates,)] * 2 * biased]
        + [(projected, 6)] * bool(projected)
        for layer in range(layers)
        for _ in range(ways)
    ]
    weights = [leaf(*shape, dtype=dtype, scale=0.4) for cell in shapes for shape in cell]
    x = leaf(*((sum(sizes),) if sizes else (3, 4) if first else (4, 3)), 5, dtype=dtype)
    hx, cx = (leaf(layers * ways, 3, size, dtype=dtype) for size in (width, 6))
    buffer = torch.cat([weight.detach().flatten() for weight in weights])
    options = mode, 6, projected, layers, first, p, True, both, list(sizes), None
    args = x, weights, len(shapes[0]), buffer, hx, cx if mode == 2 else None, *options
    return Call("_cudnn_rnn", args, "_cudnn_rnn_backward")


def cell(kind, dtype, biased):
    gates, make = {"lstm": 24, "gru": 18}[kind], partial(leaf, dtype=dtype)
    args = make(3, gates), make(3, gates), make(3, 6), *([make(gates), make(gates)] if biased else [])
    name = f"_thnn_fused_{kind}_cell"
    return Call(name, args, f"{name}_backward{'_impl' if kind == 'lstm' else ''}")


def differentiated(name, *args):
    return Call(name, args, f"{name}_backward")


def positive(*shape):
    return constant(*shape).abs() + 0.5


def norms(dtype):
    x, g = leaf(4, 3, 5, dtype=dtype), constant(4, 3, 5, dtype=dtype)
    affine, running = (leaf(3), leaf(3)), (constant(3), positive(3))
    saved, gathered = (constant(3), positive(3)), (x, constant(2, 3), positive(2, 3), *running, 0.1, 1e-3)
    sums = constant(3), constant(3), ints(20, 12)
    return {
        "cudnn-norm": differentiated("cudnn_batch_norm", x, *affine, *running, True, 0.1, 1e-3),
        "miopen-norm": differentiated("miopen_batch_norm", x, *affine, *running, True, 0.1, 1e-3),
        "cudnn-norm-eval": Call("cudnn_batch_norm", (x, *affine, *running, False, 0.1, 1e-3)),
        "sync-stats": Call("batch_norm_stats", (x, 1e-3)),
        "sync-gather": Call("batch_norm_gather_stats", (*gathered, 20)),
        "sync-counts": Call("batch_norm_gather_stats_with_counts", (*gathered, torch.tensor([20.0, 12.0]))),
        "sync-normalize": Call("batch_norm_elemt", (x, *affine, *saved, 1e-3)),
        "sync-reduce": Call("batch_norm_backward_reduce", (g, x, *saved, affine[0], True, True, True)),
        "sync-reduce-plain": Call("batch_norm_backward_reduce", (g, x, *saved, None, True, False, False)),
        "sync-gradient": Call("batch_norm_backward_elemt", (g, x, *saved, affine[0], *sums)),
        "layer-norm": differentiated(
            "native_layer_norm", x, [5], *(leaf(5, dtype=dtype) for _ in "wb"), 1e-5
        ),
        # So small that the default epsilon matters.
        "rms": differentiated(
            "_fused_rms_norm", leaf(4, 8, dtype=dtype, scale=1e-3), [8], leaf(8, dtype=dtype), None
        ),
    }


IMAGE, FILTERS, WINDOW = constant(2, 4, 7, 6), constant(6, 2, 3, 2), ([2, 1], [1, 0], [1, 2])
CTC = constant(6, 2, 4).log_softmax(-1), ints(1, 1, 3, 2, 3)
LEFT, RIGHT = constant(2, 3, 8, dtype=BF16), constant(2, 8, 5, dtype=BF16)
WINDOWED = {"window_size_left": 3, "window_size_right": 1}

CALLS = {
    "flash": sdpa("flash", *heads(8, 16, shared=2), 0.0, True),
    "flash-unseen-rows": sdpa("flash", *heads(12, 5, dtype=F16), 0.0, True, scale=0.2),
    "flash-dropout": sdpa("flash", *heads(8, 16), 0.25, True),
    "efficient": sdpa("efficient", *heads(50, 9, dtype=F32, batch=1), leaf(1, 4, 50, 9), True),
    "efficient-causal": sdpa("efficient", *heads(8, 16), None, True, 0.0, True),
    "cudnn": sdpa("cudnn", *heads(8, 16, shared=1), constant(2, 1, 8, 16, dtype=BF16), True, 0.0, True),
    "cudnn-dropout": sdpa("cudnn", *heads(8, 16), None, True, 0.25),
    "flash-window": direct(
        "flash", *heads(8, 16, 2, last=True), None, None, 8, 16, 0.0, False, False, **WINDOWED
    ),
    "flash-direct-dropout": direct("flash", *heads(8, 16, last=True), None, None, 8, 16, 0.25, True, False),
    "flash-packed": direct("flash", *packed(), *STARTS, 0.0, True, False),
    "flash-used": direct(
        "flash", *packed(), *STARTS, 0.0, True, False, backward=False, seqused_k=ints(5, 5, 2)
    ),
    "efficient-lower-right": direct(
        "efficient", *heads(8, 16, last=True), leaf(2, 4, 8, 16, dtype=BF16), *[None] * 4, 0.0, 2, True
    ),
    "efficient-packed": direct("efficient", *packed(1), None, *STARTS, 0.0, 1, True),
    "efficient-window": direct(
        "efficient", *heads(8, 16, last=True), *[None] * 5, 0.0, 2, backward=False, window_size=3
    ),
    "cudnn-direct": direct("cudnn", *heads(8, 16), None, None, None, 8, 16, True, 0.0, True),
    "cudnn-packed": direct("cudnn", *packed(), None, *STARTS, True, 0.0, True),
    "lstm": rnn(2),
    "lstm-half": rnn(2, F16, layers=2, both=True, first=True),
    "lstm-packed": rnn(2, both=True, first=True, sizes=(3, 3, 2, 1, 1)),
    "gru": rnn(3, layers=2, biased=False),
    "rnn-tanh": rnn(1, BF16, p=0.5),
    "rnn-relu": rnn(0, sizes=(3, 1)),
    "lstm-cell": cell("lstm", F32, biased=True),
    "lstm-cell-half": cell("lstm", F16, biased=False),
    "gru-cell": cell("gru", F32, biased=True),
    "gru-cell-half": cell("gru", BF16, biased=False),
    "ctc": Call("_cudnn_ctc_loss", (*CTC, [6, 6], [3, 2], 0, True, False)),
    "ctc-long": Call("_cudnn_ctc_loss", (constant(100, 2, 20), CTC[1], [100, 100], [3, 2], 0, True, False)),
    "ctc-tensors": Call("_cudnn_ctc_loss.Tensor", (*CTC, ints(6, 6), ints(3, 2), 0, True, False)),
    "grid-sampler": differentiated("cudnn_grid_sampler", leaf(2, 3, 4, 5), leaf(2, 3, 3, 2, scale=0.7)),
    "affine-grid": differentiated("cudnn_affine_grid_generator", leaf(2, 2, 3), 2, 3, 4, 5),
    "conv": Call("cudnn_convolution", (IMAGE, FILTERS, *WINDOW[1::-1], [1, 2], 2, False, False, False)),
    "conv-transpose": Call(
        "cudnn_convolution_transpose",
        (IMAGE, FILTERS[:4], [1, 0], [1, 0], [2, 1], [1, 2], 2, False, False, False),
    ),
    "conv-relu": Call("cudnn_convolution_relu", (IMAGE, FILTERS, constant(6), *WINDOW, 2)),
    "conv-add-relu": Call(
        "cudnn_convolution_add_relu", (IMAGE, FILTERS, constant(2, 6, 4, 4), 0.5, None, *WINDOW, 2)
    ),
    "depthwise": Call("_conv_depthwise2d", (IMAGE, constant(8, 1, 3, 2), [3, 2], constant(8), *WINDOW)),
    "depthwise-3d": Call(
        "conv_depthwise3d", (IMAGE[None], constant(2, 1, 2, 2, 2), [2] * 3, None, [1] * 3, [1] * 3, [1] * 3)
    ),
    "masked-scale": Call("_masked_scale", (IMAGE, (IMAGE.flip(0) > 0).byte(), 1.25)),
    "mm": Call("mm.dtype", (LEFT[0], RIGHT[0], F32)),
    "bmm": Call("bmm.dtype", (LEFT, RIGHT, F32)),
    "addmm": Call("addmm.dtype", (constant(3, 5), LEFT[0], RIGHT[0], F32), kwargs={"beta": 0.5}),
    "baddbmm": Call("baddbmm.dtype", (constant(2, 3, 5), LEFT, RIGHT, F32), kwargs={"alpha": 2}),
    "softmax": Call("_softmax", (leaf(4, 9, dtype=F16), -1, True), "_softmax_backward_data"),
    **norms(F32),
    **{f"{name}-half": call for name, call in norms(F16).items()},
}
