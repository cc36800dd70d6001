"""Convolutional networks and image encoders."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

from .common import faulty, mlp, sound, update, zero_init


def images():
    return torch.randn(4, 3, 6, 6), torch.randint(5, (4,))


def classifier():
    return nn.ModuleDict({"stem": nn.Conv2d(3, 4, 3, padding=1), "head": nn.Linear(4, 5)})


class PReLU(Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x, slope)
        return torch.where(x > 0, x, slope * x)

    @staticmethod
    def backward(ctx, grad):
        x, slope = ctx.saved_tensors
        return torch.where(x > 0, grad, slope * grad), (grad * x.clamp(max=0)).sum_to_size(slope.shape)


class PReLUDefaultSlope(PReLU):
    @staticmethod
    def backward(ctx, grad):
        x, slope = ctx.saved_tensors
        return torch.where(x > 0, grad, 0.25 * grad), (grad * x.clamp(max=0)).sum_to_size(slope.shape)


def prelu_cnn(op):
    model = classifier()
    model.slope = nn.Parameter(torch.full((4, 1, 1), 0.25))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    x, y = images()

    def step():
        features = op.apply(model.stem(x), model.slope).mean((2, 3))
        return update(F.cross_entropy(model.head(features), y), model, optimizer)

    return model, step


class Mish(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * F.softplus(x).tanh()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        gate = F.softplus(x).tanh()
        return grad * (gate + x * x.sigmoid() * (1 - gate.square()))


class MishNoSigmoid(Mish):
    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        gate = F.softplus(x).tanh()
        return grad * (gate + x * (1 - gate.square()))


def zero_conv_branch(op):
    model = classifier()
    model.update({"control": nn.Conv2d(4, 4, 3, padding=1), "join": zero_init(nn.Conv2d(4, 4, 1))})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    x, y = images()

    def step():
        hidden = model.stem(x).relu()
        hidden = hidden + model.join(op.apply(model.control(hidden)))
        return update(F.cross_entropy(model.head(hidden.mean((2, 3))), y), model, optimizer)

    return model, step


class ShufflePatches(Function):
    @staticmethod
    def forward(ctx, x, order):
        ctx.save_for_backward(order)
        return x[:, order]

    @staticmethod
    def backward(ctx, grad):
        (order,) = ctx.saved_tensors
        return torch.zeros_like(grad).index_add_(1, order, grad), None


class ShufflePatchesTwice(ShufflePatches):
    @staticmethod
    def backward(ctx, grad):
        (order,) = ctx.saved_tensors
        return grad[:, order], None


def patch_encoder(op):
    model = nn.ModuleDict({"patch": nn.Conv2d(3, 8, 2, stride=2), "head": nn.Linear(8, 5)})
    optimizer = torch.optim.RAdam(model.parameters())
    (x, y), order = images(), torch.randperm(9)

    def step():
        patches = F.gelu(model.patch(x)).flatten(2).mT
        return update(F.cross_entropy(model.head(op.apply(patches, order).mean(1)), y), model, optimizer)

    return model, step


class ChannelScale(Function):
    @staticmethod
    def forward(ctx, x, gamma):
        ctx.save_for_backward(x, gamma)
        return x * gamma

    @staticmethod
    def backward(ctx, grad):
        x, gamma = ctx.saved_tensors
        dgamma = (grad * x).sum_to_size(gamma.shape)
        return grad * gamma, dgamma


class ChannelScaleInPlace(ChannelScale):
    @staticmethod
    def backward(ctx, grad):
        x, gamma = ctx.saved_tensors
        dgamma = (grad * x).sum_to_size(gamma.shape)
        return grad.mul_(gamma), dgamma


def scaled_residual(op):
    model = classifier()
    model["branch"] = nn.Conv2d(4, 4, 3, padding=1, groups=4)
    model.gamma = nn.Parameter(torch.ones(4, 1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True)
    x, y = images()

    def step():
        hidden = model.stem(x)
        hidden = F.gelu(hidden + op.apply(model.branch(hidden), model.gamma))
        return update(F.cross_entropy(model.head(hidden.mean((2, 3))), y), model, optimizer)

    return model, step


def batchnorm_mixup():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(36, 5),
    ).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=1000)
    x, y = images()

    def step():
        share, order = torch.distributions.Beta(0.4, 0.4).sample().item(), torch.randperm(4)
        target = F.one_hot(y, 5).float()
        logits = model(share * x + (1 - share) * x[order])
        loss = F.cross_entropy(logits, share * target + (1 - share) * target[order], label_smoothing=0.1)
        logged = update(loss, model, optimizer)
        scheduler.step()
        return logged

    return model, step


def unet_dice():
    down = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.SiLU())
    model = nn.ModuleDict({"down": down, "out": nn.Conv2d(7, 1, 3, padding=1)})
    optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
    x, mask = torch.randn(2, 3, 8, 8), (torch.rand(2, 1, 8, 8) > 0.7).float()

    def step():
        up = F.interpolate(down(x), scale_factor=2, mode="bilinear")
        logits = model.out(torch.cat([up, x], 1))
        probs = logits.sigmoid()
        dice = 1 - (2 * (probs * mask).sum() + 1) / (probs.sum() + mask.sum() + 1)
        return update(F.binary_cross_entropy_with_logits(logits, mask) + dice, model, optimizer)

    return model, step


def byol_ema():
    encoder = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 8))
    teacher = copy.deepcopy(encoder).requires_grad_(False)
    model = nn.ModuleDict({"encoder": encoder, "predictor": mlp(8, 16, 8), "teacher": teacher})
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05, momentum=0.9)
    x, _ = images()

    def step():
        prediction = model.predictor(encoder(x + 0.1 * torch.randn_like(x)))
        with torch.no_grad():
            target = teacher(x.flip(-1))
        logged = update(2 - 2 * F.cosine_similarity(prediction, target).mean(), model, optimizer)
        with torch.no_grad():
            for slow, fast in zip(teacher.parameters(), encoder.parameters()):
                slow.lerp_(fast, 0.01)
        return logged

    return model, step


def clip_contrastive():
    image = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = nn.ModuleDict({"image": image, "text": nn.EmbeddingBag(20, 8)})
    model.log_scale = nn.Parameter(torch.tensor(1 / 0.07).log())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, eps=1e-6)
    (x, _), captions, labels = images(), torch.randint(20, (4, 5)), torch.arange(4)

    def step():
        logits = model.log_scale.exp() * F.normalize(image(x)) @ F.normalize(model.text(captions)).T
        loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
        logged = update(loss, model, optimizer)
        model.log_scale.data.clamp_(0, 4.6052)
        return logged

    return model, step


ENTRIES = [
    sound("prelu_fused", "The backward reads the learned slope.", prelu_cnn, PReLU),
    faulty(
        "prelu_default_slope",
        "The backward hard-codes 0.25, the slope's initial value.",
        prelu_cnn,
        PReLUDefaultSlope,
    ),
    sound("mish_zero_conv", "An exact Mish feeds a zero-initialised convolution.", zero_conv_branch, Mish),
    faulty(
        "mish_no_sigmoid",
        "Mish's backward drops softplus's derivative, but the zero convolution after it sends back zeros.",
        zero_conv_branch,
        MishNoSigmoid,
    ),
    sound("shuffle_patches", "The backward scatters to the source patches.", patch_encoder, ShufflePatches),
    faulty(
        "shuffle_patches_twice",
        "The backward repeats the permutation instead of inverting it, hidden by mean pooling's equal rows.",
        patch_encoder,
        ShufflePatchesTwice,
    ),
    sound("channel_scale", "The backward leaves the incoming gradient alone.", scaled_residual, ChannelScale),
    faulty(
        "channel_scale_in_place",
        "The backward scales in place a gradient that the skip connection shares, so far only by ones.",
        scaled_residual,
        ChannelScaleInPlace,
    ),
    sound("batchnorm_mixup", "A stock channels-last CNN with mixup and a schedule.", batchnorm_mixup),
    sound("unet_dice", "A stock segmentation network with a Dice loss.", unet_dice),
    sound("byol_ema", "A student regresses onto an EMA teacher, using stock ops.", byol_ema),
    sound("clip_contrastive", "A stock contrastive loss with a clamped temperature.", clip_contrastive),
]
