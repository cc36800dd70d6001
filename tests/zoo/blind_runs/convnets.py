"""Pairs that train a residual convolutional net with batch norm."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .common import faulty, run, sgd, sound, stream, swapped

CHANNELS = 8


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(CHANNELS)
        self.conv2 = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(CHANNELS)

    def forward(self, x):
        return F.relu(x + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))


class CheckpointedResidual(Residual):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, CHANNELS, 3, padding=1), nn.BatchNorm2d(CHANNELS), nn.SiLU())
        self.pool = nn.AvgPool2d(3, stride=2, padding=1, count_include_pad=False)
        self.block = Residual()
        self.classifier = nn.Linear(CHANNELS, 5)

    def forward(self, x):
        return self.classifier(self.block(self.pool(self.stem(x))).mean((2, 3)))


class ManualBatchNorm(nn.BatchNorm2d):
    def __init__(self, unbiased=True):
        super().__init__(CHANNELS)
        self.unbiased = unbiased

    def forward(self, x):
        var, mean = torch.var_mean(x, (0, 2, 3), correction=0)
        count = x.numel() // CHANNELS
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(var * count / (count - 1) if self.unbiased else var, self.momentum)
            self.num_batches_tracked += 1
        scale = self.weight * (var + self.eps).rsqrt()
        return x * scale[:, None, None] + (self.bias - mean * scale)[:, None, None]


class UnfoldedConv(nn.Conv2d):
    def __init__(self):
        super().__init__(CHANNELS, CHANNELS, 3, padding=1, bias=False)

    def forward(self, x):
        return (self.weight.flatten(1) @ F.unfold(x, 3, padding=1)).view_as(x)


def loss(model, step, memory_format=torch.contiguous_format):
    generator = stream(step)
    images = torch.randn(6, 3, 8, 8, generator=generator)
    labels = torch.randint(5, (6,), generator=generator)
    images = images.to(model.classifier.weight.dtype, memory_format=memory_format)
    return F.cross_entropy(model(images), labels, label_smoothing=0.1)


def frozen_stem():
    model = ResNet()
    model.stem.requires_grad_(False).eval()
    return model


def loss_with_epochs(model, step, refreeze):
    """Start a new epoch every two steps, with the usual call to `train`."""
    if step and step % 2 == 0:
        model.train()
        if refreeze:
            model.stem.eval()
    return loss(model, step)


plain = run(ResNet, loss, sgd)

ENTRIES = [
    sound(
        "resnet_channels_last",
        "The weights and images are stored channels last.",
        run(
            lambda: ResNet().to(memory_format=torch.channels_last),
            partial(loss, memory_format=torch.channels_last),
            sgd,
        ),
        plain,
    ),
    sound(
        "resnet_manual_batch_norm",
        "Batch norm is written by hand as one scale and shift.",
        run(swapped(ResNet, ManualBatchNorm, "stem.1", "block.bn1", "block.bn2"), loss, sgd),
        plain,
    ),
    sound(
        "resnet_im2col",
        "The residual convolutions are matrix products over unfolded patches.",
        run(swapped(ResNet, UnfoldedConv, "block.conv1", "block.conv2"), loss),
        run(ResNet, loss),
    ),
    sound(
        "resnet_float32",
        "A float32 run is compared with a float64 one.",
        plain,
        run(lambda: ResNet().double(), loss, sgd),
    ),
    faulty(
        "resnet_biased_running_var",
        "A hand-written batch norm tracks the biased variance.",
        run(swapped(ResNet, partial(ManualBatchNorm, unbiased=False), "block.bn2"), loss, sgd),
        plain,
        step=1,
        place="block.bn2.running_var",
    ),
    faulty(
        "resnet_checkpoint_counts_twice",
        "Checkpointing a block updates its batch statistics twice a step.",
        run(swapped(ResNet, CheckpointedResidual, "block"), loss, sgd),
        plain,
        step=1,
        place="block",
    ),
    faulty(
        "resnet_frozen_norm_thaws",
        "The second epoch's call to train puts the frozen stem's batch norm back in training mode.",
        run(frozen_stem, partial(loss_with_epochs, refreeze=False), sgd),
        run(frozen_stem, partial(loss_with_epochs, refreeze=True), sgd),
        step=3,
        place="stem.1",
    ),
    faulty(
        "resnet_pool_counts_padding",
        "The average pool counts the padding in its divisor.",
        run(swapped(ResNet, partial(nn.AvgPool2d, 3, stride=2, padding=1), "pool"), loss, sgd),
        plain,
        step=1,
        place="pool",
    ),
]
