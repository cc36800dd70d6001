"""Modules whose forward updates buffers: running statistics, codebooks, queues and counters."""

import torch
import torch.nn.functional as F
from torch import nn

from .common import faulty, leaf, modules, rows, sound


class BatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        self._check_input_dim(x)
        channels_last = x.movedim(1, -1)
        mean, var = self.running_mean, self.running_var
        if self.training:
            samples = rows(channels_last)
            if len(samples) < 2:
                raise ValueError("training needs more than one value per channel")
            var, mean = torch.var_mean(samples, 0, correction=0)
            self.track(mean.detach(), var.detach(), len(samples))
        normal = (channels_last - mean) * torch.rsqrt(var + self.eps)
        return torch.addcmul(self.bias, normal, self.weight).movedim(-1, 1)

    def track(self, mean, var, count):
        self.num_batches_tracked += 1
        rate = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, rate)
        self.running_var.lerp_(var * (count / (count - 1)), rate)


class CumulativeBatchNorm(BatchNorm):
    def track(self, mean, var, count):
        rate = 1 / (int(self.num_batches_tracked) + 1)
        self.running_mean.lerp_(mean, rate)
        self.running_var.lerp_(var * (count / (count - 1)), rate)
        self.num_batches_tracked.add(1)


class PopulationBatchNorm(BatchNorm):
    def track(self, mean, var, count):
        self.num_batches_tracked += 1
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(var, self.momentum)


@sound("Tracks the unbiased variance and the batch count as nn.BatchNorm1d does.")
def batch_norm_lerp():
    return modules(BatchNorm(6), nn.BatchNorm1d(6), leaf(8, 6, 10))


@faulty("The counter is bumped out of place, so the cumulative average only ever holds the last batch.")
def batch_norm_counter_stuck():
    return modules(CumulativeBatchNorm(6, momentum=None), nn.BatchNorm1d(6, momentum=None), leaf(16, 6))


@faulty("running_var receives the biased variance, which shows only in the buffer and later in eval mode.")
def batch_norm_biased_running_var():
    return modules(PopulationBatchNorm(4), nn.BatchNorm1d(4), leaf(16, 4, 32))


class Codebook(nn.Module):
    """Looks up the given codes, and moves each code towards the mean of the vectors assigned to it."""

    def __init__(self, size, width, decay=0.9):
        super().__init__()
        self.decay = decay
        self.register_buffer("usage", torch.ones(size))
        self.register_buffer("total", torch.randn(size, width))

    def forward(self, x, codes):
        quantized = F.embedding(codes, self.total / self.usage.clamp_min(1e-5)[:, None])
        if self.training:
            self.update(rows(x.detach()), codes.flatten())
        return quantized + (x - x.detach()), F.mse_loss(x, quantized)

    def update(self, x, codes):
        assigned = F.one_hot(codes, len(self.usage)).to(x.dtype)
        self.usage.copy_(self.decay * self.usage + (1 - self.decay) * assigned.sum(0))
        self.total.copy_(self.decay * self.total + (1 - self.decay) * assigned.T @ x)


class ScatterCodebook(Codebook):
    def update(self, x, codes):
        self.usage.mul_(self.decay).index_add_(0, codes, x.new_ones(len(x)), alpha=1 - self.decay)
        self.total.mul_(self.decay).index_add_(0, codes, x, alpha=1 - self.decay)


class IndexedCodebook(Codebook):
    def update(self, x, codes):
        counts = torch.bincount(codes, minlength=len(self.usage))
        self.usage.lerp_(counts.to(x.dtype), 1 - self.decay)
        self.total.mul_(self.decay)
        self.total[codes] += (1 - self.decay) * x


@sound("index_add_ accumulates repeated codes as the one-hot product does.")
def ema_codebook_index_add():
    return modules(ScatterCodebook(8, 6), Codebook(8, 6), leaf(20, 6), torch.randint(8, (20,)))


@faulty("Indexed += keeps one vector per code, so the codebook is wrong once two vectors share a code.")
def ema_codebook_repeated_codes():
    return modules(IndexedCodebook(32, 6), Codebook(32, 6), leaf(6, 6), torch.randperm(32)[:6])


class KeyQueue(nn.Module):
    """Scores queries against a ring buffer of earlier keys, then enqueues the new keys."""

    def __init__(self, size, width):
        super().__init__()
        self.register_buffer("queue", torch.randn(size, width))
        self.register_buffer("head", torch.tensor(0))

    def forward(self, query, keys):
        if len(keys) > len(self.queue):
            raise ValueError("more keys than the queue holds")
        logits = query @ self.queue.clone().T
        self.enqueue(keys.detach())
        self.head.add_(len(keys)).remainder_(len(self.queue))
        return logits

    def enqueue(self, keys):
        for i, key in enumerate(keys):
            self.queue[(self.head + i) % len(self.queue)] = key


class TwoSliceQueue(KeyQueue):
    def enqueue(self, keys):
        tail = self.queue[int(self.head) :][: len(keys)]
        tail.copy_(keys[: len(tail)])
        self.queue[: len(keys) - len(tail)] = keys[len(tail) :]


class OneSliceQueue(KeyQueue):
    def enqueue(self, keys):
        tail = self.queue[int(self.head) :][: len(keys)]
        tail.copy_(keys[: len(tail)])


@sound("Writes the keys as two slices, the second wrapping to the front of the ring.")
def key_queue_two_slices():
    return modules(TwoSliceQueue(16, 8), KeyQueue(16, 8), leaf(6, 8), torch.randn(6, 8))


@faulty("Keys that should wrap to the front of the ring are lost, first on the example's third call.")
def key_queue_drops_wrapped_keys():
    return modules(OneSliceQueue(16, 8), KeyQueue(16, 8), leaf(6, 8), torch.randn(6, 8))


class PeakScaler(nn.Module):
    """Divides by a moving average of the largest magnitude seen in training."""

    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.tensor(1.0))

    def forward(self, x):
        if self.training:
            self.peak.copy_(0.9 * self.peak + 0.1 * x.detach().abs().max())
        return x / (self.peak + 1e-6)


class MinMaxScaler(PeakScaler):
    def forward(self, x):
        if self.training:
            low, high = torch.aminmax(x.detach())
            self.peak = torch.lerp(self.peak, torch.maximum(-low, high), 0.1)
        return x * (self.peak + 1e-6).reciprocal()


class EagerScaler(PeakScaler):
    def forward(self, x):
        low, high = torch.aminmax(x.detach())
        self.peak.lerp_(torch.maximum(-low, high), 0.1)
        return x * (self.peak + 1e-6).reciprocal()


@sound("Rebinds the buffer instead of writing into it, which leaves the same state.")
def observer_rebinds_buffer():
    return modules(MinMaxScaler(), PeakScaler(), leaf(8, 12))


@faulty("The observer keeps calibrating in eval mode.")
def observer_updates_in_eval():
    return modules(EagerScaler(), PeakScaler(), leaf(8, 12))


class RunningMoments(nn.Module):
    """Normalizes observations by the moments of all earlier ones, starting from one pseudo-observation."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("count", torch.tensor(1))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("var", torch.ones(width))

    def forward(self, x):
        y = (x - self.mean) / torch.sqrt(self.var + 1e-5)
        if self.training and x.numel():
            self.update(rows(x.detach()))
        return y

    def update(self, x):
        for row in x:
            self.count += 1
            delta = row - self.mean
            self.mean += delta / self.count
            self.var += (delta * (row - self.mean) - self.var) / self.count


class MergedMoments(RunningMoments):
    def update(self, x):
        var, mean = torch.var_mean(x, 0, correction=0)
        self.count += len(x)
        share = len(x) / int(self.count)
        delta = mean - self.mean
        self.var.lerp_(var, share).add_(delta.square(), alpha=share * (1 - share))
        self.mean.add_(delta, alpha=share)


@sound("Chan's merge of batch moments equals Welford's update row by row.")
def running_moments_merged():
    return modules(MergedMoments(5), RunningMoments(5), leaf(12, 5))


class SpectralLinear(nn.Linear):
    """Takes one power iteration per training call, and divides the weight by the estimated norm."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("u", F.normalize(torch.randn(outputs), dim=0))

    def forward(self, x):
        with torch.no_grad():
            v = F.normalize(self.weight.T @ self.u, dim=0)
            if self.training:
                self.u.copy_(F.normalize(self.weight @ v, dim=0))
        return F.linear(x, self.weight / (self.u.clone() @ self.weight @ v), self.bias)


class LateScaledSpectralLinear(SpectralLinear):
    def forward(self, x):
        weight = self.weight.detach()
        v = F.normalize(self.u @ weight, dim=0)
        if self.training:
            F.normalize(weight.mv(v), dim=0, out=self.u)
        return F.linear(x, self.weight) / (torch.outer(self.u, v) * self.weight).sum() + self.bias


@sound("Divides the product rather than the weight, and stores the same power-iteration vector.")
def spectral_norm_scales_output():
    return modules(LateScaledSpectralLinear(8, 6), SpectralLinear(8, 6), leaf(5, 8))
