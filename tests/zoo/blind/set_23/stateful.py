"""Norms, quantisers and losses with running state."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .entry import FAULTY, SOUND, module, randn


class ConvNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(3, 4, 1, bias=False), nn.BatchNorm1d(4)

    def example(self):
        return (randn(4, 3, 6),)

    def forward(self, x):
        return self.norm(self.conv(x)).tanh()


@module("rematerialised_norm", FAULTY, "The recomputation updates the running statistics a second time.")
class RematerialisedNorm(ConvNorm):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@module("functional_norm", FAULTY, "Follows the parent's mode, so a frozen norm.eval() keeps training.")
class FunctionalNorm(ConvNorm):
    def forward(self, x):
        n = self.norm
        n.num_batches_tracked += int(self.training)
        stats = n.running_mean, n.running_var
        return F.batch_norm(self.conv(x), *stats, n.weight, n.bias, self.training, n.momentum, n.eps).tanh()


@module("folded_norm", SOUND, "Folds the current statistics into the convolution when the norm is in eval.")
class FoldedNorm(ConvNorm):
    def forward(self, x):
        n = self.norm
        if n.training:
            return super().forward(x)
        gain = n.weight * (n.running_var + n.eps).rsqrt()
        return F.conv1d(x, self.conv.weight * gain[:, None, None], n.bias - gain * n.running_mean).tanh()


@module("split_checkpoint_norm", SOUND, "Recomputes the convolution only, so statistics update once.")
class SplitCheckpointNorm(ConvNorm):
    def forward(self, x):
        return self.norm(checkpoint(self.conv, x, use_reentrant=False)).tanh()


class Whiten(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("var", torch.ones(8))

    def example(self):
        return (randn(6, 8),)

    def moments(self, x):
        return x.var(0, correction=0), x.mean(0)

    def forward(self, x):
        if self.training:
            var, mean = self.moments(x.detach())
            self.mean.lerp_(mean.to(self.mean), 0.5)
            self.var.lerp_(var.to(self.var), 0.5)
        return (x - self.mean) * (self.var + 1e-5).rsqrt()


@module("one_pass_whiten", FAULTY, "E[x^2] - E[x]^2 cancels on observations with a large mean.")
class OnePassWhiten(Whiten):
    def moments(self, x):
        return (x.square().mean(0) - x.mean(0).square()).clamp_min(0), x.mean(0)


@module("wide_whiten", SOUND, "Takes both moments in float64.")
class WideWhiten(Whiten):
    def moments(self, x):
        return torch.var_mean(x.double(), 0, correction=0)


class FakeQuant(nn.Module):
    """Symmetric int8 rounding with a running peak and a straight-through gradient."""

    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.tensor(1.0))

    def example(self):
        return (randn(4, 8),)

    def observe(self, x):
        if self.training:
            self.peak.copy_(torch.maximum(self.peak, x.abs().max()))

    def codes(self, x):
        return x.round().clamp(-127, 127)

    def forward(self, x):
        data = x.detach()
        self.observe(data)
        scale = self.peak / 127
        return self.codes(data / scale) * scale + (x - data)


@module("int8_quant", FAULTY, "Casts before clamping, so eval values beyond the peak wrap around.")
class Int8Quant(FakeQuant):
    def codes(self, x):
        return x.round().long().to(torch.int8).clamp(-127, 127).to(x)


@module("observer_quant", FAULTY, "The observer keeps calibrating in eval mode.")
class ObserverQuant(FakeQuant):
    def observe(self, x):
        low, high = x.aminmax()
        self.peak.clamp_(min=torch.maximum(-low, high))


@module("saturating_quant", SOUND, "Clamps before rounding, which gives the same codes.")
class SaturatingQuant(FakeQuant):
    def codes(self, x):
        return x.clamp(-127, 127).round_()


@module("minmax_quant", SOUND, "Finds the peak with aminmax, in training only.")
class MinmaxQuant(FakeQuant):
    def observe(self, x):
        if self.training:
            low, high = x.aminmax()
            self.peak.clamp_(min=torch.maximum(-low, high).to(self.peak))


class CenterLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centers", torch.randn(20, 8))

    def example(self):
        return randn(4, 8), torch.tensor([2, 11, 7, 16])

    def move(self, labels, delta):
        for label, row in zip(labels, delta):
            self.centers[label] += row

    def forward(self, x, labels):
        delta = x - self.centers[labels]
        if self.training:
            self.move(labels, 0.05 * delta.detach())
        return delta.square().mean()


@module("indexed_centers", FAULTY, "Indexed += keeps only one update for a repeated label.")
class IndexedCenters(CenterLoss):
    def move(self, labels, delta):
        self.centers[labels] += delta


@module("scattered_centers", SOUND, "An accumulating index_put_ sums repeated labels.")
class ScatteredCenters(CenterLoss):
    def move(self, labels, delta):
        self.centers.index_put_((labels,), delta.to(self.centers), accumulate=True)


class QueueLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.randn(16, 8))
        self.register_buffer("head", torch.tensor(0))

    def example(self):
        return randn(4, 8), torch.randn(4, 8)

    def push(self, keys):
        for key in keys:
            self.queue[int(self.head)] = key
            self.head.add_(1).remainder_(16)

    def forward(self, q, k):
        logits = torch.cat([(q * k).sum(1, True), q @ self.queue.clone().T], 1)
        if self.training:
            self.push(k.detach())
        return -logits.log_softmax(1)[:, 0].mean()


@module("sliced_queue", FAULTY, "Keys that cross the end of the ring are lost.")
class SlicedQueue(QueueLoss):
    def push(self, keys):
        start = int(self.head)
        self.queue[start : start + len(keys)] = keys[: 16 - start]
        self.head.add_(len(keys)).remainder_(16)


@module("modular_queue", SOUND, "Writes the last 16 keys at once, with wrapped indices.")
class ModularQueue(QueueLoss):
    def push(self, keys):
        slots = (self.head + torch.arange(len(keys), device=keys.device)) % 16
        self.queue[slots[-16:]] = keys[-16:].to(self.queue)
        self.head.add_(len(keys)).remainder_(16)


class BalancedLoss(nn.Module):
    """Squared error divided by its bias-corrected running mean."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.tensor(0.0))
        self.register_buffer("count", torch.tensor(0))

    def example(self):
        return randn(4, 8), torch.randn(4, 8)

    def correction(self):
        return 1 - 0.9 ** max(int(self.count), 1)

    def track(self, loss):
        self.average.copy_(0.9 * self.average + 0.1 * loss)
        self.count += 1

    def forward(self, x, y):
        loss = F.mse_loss(x, y)
        if self.training:
            self.track(loss.detach())
        return loss / (self.average / self.correction() + 0.1)


@module("host_count_loss", FAULTY, "A Python copy of the count is not restored by load_state_dict.")
class HostCountLoss(BalancedLoss):
    seen = 0

    def correction(self):
        return 1 - 0.9 ** max(self.seen, 1)

    def track(self, loss):
        super().track(loss)
        self.seen += 1


@module("rebound_loss", SOUND, "Rebinds the registered buffers instead of writing into them.")
class ReboundLoss(BalancedLoss):
    def track(self, loss):
        self.average = self.average.lerp(loss.to(self.average), 0.1)
        self.count = self.count + 1


class Affine(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def example(self):
        return (randn(4, 8),)


@module("workspace_linear", FAULTY, "Inference returns a reused workspace that the next call overwrites.")
class WorkspaceLinear(Affine):
    work = None

    def forward(self, x):
        if torch.is_grad_enabled() or x.ndim != 2:
            return super().forward(x)
        if self.work is None or (self.work.shape, self.work.dtype) != (x.shape, x.dtype):
            self.work = x.new_empty(x.shape)
        return torch.addmm(self.bias, x, self.weight.T, out=self.work)


@module("split_k_linear", SOUND, "Sums two partial products over halves of the features.")
class SplitKLinear(Affine):
    def forward(self, x):
        return F.linear(x[..., :4], self.weight[:, :4], self.bias) + F.linear(x[..., 4:], self.weight[:, 4:])
