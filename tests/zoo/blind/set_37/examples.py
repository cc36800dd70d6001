"""For each reference, its constructor arguments (None for a function) and one ordinary call."""

import torch
from torch import randn, tensor, zeros

from . import (
    adapters,
    averaging,
    blocks,
    caches,
    losses,
    norms,
    optimizers,
    recurrent,
    scalers,
)


def trained(*shape, dtype=torch.float32):
    return randn(shape).to(dtype).requires_grad_()


def positive(*shape):
    return 0.1 + torch.rand(shape)


def several(make):
    return [make(4, 6), make(4)]


def step_args(*states):
    return trained(4, 6), randn(4, 6), *(make(4, 6) for make in states)


EXAMPLES = {
    norms.MaskedNorm: ((6,), lambda: (trained(2, 5, 6), torch.ones(2, 5, dtype=torch.bool))),
    norms.RowNorm: ((6,), lambda: (trained(8, 6), 0.1)),
    norms.GhostNorm: ((6,), lambda: (trained(8, 6), 4)),
    norms.ConvNorm: ((4, 6), lambda: (trained(2, 4, 8),)),
    norms.Renorm: ((6,), lambda: (trained(16, 6),)),
    norms.InstanceNorm: ((6,), lambda: (trained(2, 8, 6),)),
    scalers.ObservationScaler: ((6,), lambda: (trained(8, 6),)),
    scalers.ActNorm: ((6,), lambda: (trained(8, 6),)),
    scalers.SpectralLinear: ((6, 5), lambda: (trained(4, 6),)),
    scalers.RMSNorm: ((16,), lambda: (trained(4, 16, dtype=torch.float16),)),
    adapters.LoRA: ((6, 5, 2), lambda: (trained(4, 6), 0.5)),
    adapters.DoRA: ((6, 5, 2), lambda: (trained(4, 6), 1.0)),
    adapters.AdapterBank: ((6, 2, 4), lambda: (trained(3, 6), tensor([2, 0, 3]))),
    adapters.PrefixAttention: ((6, 3), lambda: (trained(2, 5, 6),)),
    adapters.FiLM: ((6, 5), lambda: (trained(2, 4, 6), trained(2, 5))),
    blocks.SwiGLU: ((6, 20), lambda: (trained(2, 4, 6),)),
    blocks.Experts: ((6, 4), lambda: (trained(12, 6),)),
    blocks.SqueezeExcite: ((6, 3), lambda: (trained(2, 6, 4, 4),)),
    blocks.LocalAttention: ((6,), lambda: (trained(2, 20, 6), 4)),
    blocks.GraphMean: ((6,), lambda: (trained(4, 6), tensor([[0, 1, 2, 3, 0], [1, 2, 3, 0, 2]]))),
    recurrent.GRUEncoder: ((6, 5), lambda: (trained(3, 4, 6), trained(3, 5), tensor([4, 2, 3]))),
    recurrent.ClippedLSTM: ((6, 5), lambda: (trained(3, 6), trained(3, 5), trained(3, 5), 5.0)),
    recurrent.MinGRU: ((6, 5), lambda: (trained(2, 8, 6), trained(2, 5))),
    recurrent.EpisodeRNN: (
        (6, 5),
        lambda: (trained(2, 6, 6), trained(2, 5), torch.arange(6) == tensor([[2], [4]])),
    ),
    caches.StreamConv: ((6, 4), lambda: (trained(8, 6),)),
    caches.RingAttention: ((6, 16), lambda: (trained(5, 6),)),
    caches.Rotary: ((8,), lambda: (trained(5, 8), 0)),
    caches.Retention: ((6,), lambda: (trained(12, 6), 0.9)),
    losses.CenterLoss: ((6, 3), lambda: (trained(6, 6), tensor([0, 1, 2, 1, 0, 2]))),
    losses.QueueContrast: ((6, 16), lambda: (trained(4, 6), randn(4, 6))),
    losses.CenteredDistillation: ((6,), lambda: (trained(5, 6), randn(5, 6))),
    losses.Commitment: ((6, 4), lambda: (trained(10, 6),)),
    losses.BalancedSoftmax: ((6,), lambda: (trained(5, 6), tensor([1, 0, 5, 1, 3]))),
    optimizers.adamw: (None, lambda: (*step_args(randn, positive, positive), 10)),
    optimizers.sgd: (None, lambda: (*step_args(randn), 0.1, 0.9, 0.01, False)),
    optimizers.rmsprop: (None, lambda: (*step_args(positive), 0.01, 0.9, 0.0)),
    optimizers.sparse_adagrad: (
        None,
        lambda: (trained(8, 6), tensor([1, 3, 3, 6]), randn(4, 6), positive(8, 6)),
    ),
    optimizers.lars: (None, lambda: step_args(zeros)),
    optimizers.adadelta: (None, lambda: step_args(positive, positive)),
    optimizers.adafactor: (None, lambda: (*step_args(), positive(4), positive(6))),
    optimizers.adamax: (
        None,
        lambda: (*map(several, (trained, randn, randn, positive)), [tensor(3), tensor(3)]),
    ),
    optimizers.muon: (None, lambda: step_args(zeros)),
    optimizers.scaled_sgd: (None, lambda: (several(trained), several(randn), tensor(8.0))),
    averaging.clip_norm: (None, lambda: (several(randn), 1.0, 2.0)),
    averaging.unit_clip: (None, step_args),
    averaging.private_sum: (None, lambda: (zeros(5, 6), randn(4, 3, 6), randn(4, 3, 5))),
    averaging.ema: (None, lambda: (randn(4, 6), trained(4, 6), 5, 0.99)),
    averaging.swa: (None, lambda: (randn(4, 6).half(), trained(4, 6, dtype=torch.float16), tensor(4))),
    averaging.lookahead: (None, lambda: (trained(4, 6), randn(4, 6), randn(4, 6), 5)),
    averaging.schedule_free: (None, lambda: (trained(4, 6), randn(4, 6), randn(4, 6), 3)),
}
