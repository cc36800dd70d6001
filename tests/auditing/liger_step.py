"""A training script with Liger's Triton kernels. Its argument is the error to plant in a norm's backward."""

import os
import sys

# Triton reads this as it is imported.
os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
import triton.language as tl
from liger_kernel.ops import layer_norm, rms_norm, swiglu
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.transformers import (
    LigerCrossEntropyLoss,
    LigerFusedLinearCrossEntropyLoss,
    LigerLayerNorm,
    LigerRMSNorm,
)
from torch import nn

WIDTH, CLASSES = 16, 11
# The interpreter has no libdevice.
rms_norm.rsqrt = layer_norm.rsqrt = lambda x: tl.rsqrt(x)


class Scalar(float):
    """The interpreter leaves a float argument as it is, and SwiGLU's kernels cast theirs."""

    def to(self, _):
        return float(self)


swiglu.float = Scalar


@triton.jit
def halve(pointer, SIZE: tl.constexpr):
    at = pointer + tl.arange(0, SIZE)
    tl.store(at, tl.load(at) / 2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES, bias=False)
        self.norm, self.last_norm = LigerRMSNorm(WIDTH), LigerLayerNorm(WIDTH, bias=True)
        self.gate, self.up = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.loss, self.fused_loss = LigerCrossEntropyLoss(), LigerFusedLinearCrossEntropyLoss()

    def forward(self, tokens):
        x = self.norm(self.embedding(tokens))
        angles = torch.outer(torch.arange(4.0), torch.linspace(0.1, 1, 4)).repeat(1, 1, 2)
        heads = (each(x).view(1, 4, 2, 8).transpose(1, 2) for each in (self.gate, self.up))
        turned = LigerRopeFunction.apply(*heads, angles.cos(), angles.sin())
        x = swiglu.LigerSiLUMulFunction.apply(*(each.transpose(1, 2).reshape(4, WIDTH) for each in turned))
        x = self.last_norm(x)
        return self.loss(self.head(x), tokens) + self.fused_loss(self.head.weight, x, tokens)


def plain_rms_norm(x, weight, eps, *_):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def plain_halve(tensor, size):
    tensor /= 2


def plant(error):
    sound = rms_norm.rms_norm_backward

    def backward(*args, **kwargs):
        to_x, to_weight = sound(*args, **kwargs)
        return to_x, to_weight * (1 + error)

    rms_norm.rms_norm_backward = backward


if __name__ == "__main__":
    plant(float(sys.argv[1]))
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.tensor([3, 1, 4, 9])).backward()
    halve[(1,)](model.gate.bias.grad, WIDTH)
    optimizer.step()
    print("checksum", sum(each.double().square().sum().item() for each in model.parameters()).hex())
