"""A small vision transformer on ready-made patches, for the pairs that change the optimizer or the loop."""

import torch
import torch.nn.functional as F
from torch import nn

from .common import stream

WIDTH, HEADS, PATCHES = 16, 2, 5


class ManualLayer(nn.Module):
    """A pre-norm encoder layer with its parameters in PyTorch's order, under other names."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.proj = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))
        self.ln1 = nn.LayerNorm(WIDTH)
        self.ln2 = nn.LayerNorm(WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.ln1(x)).unflatten(-1, (3, HEADS, -1)).unbind(2)
        weights = (torch.einsum("bihd,bjhd->bhij", q, k) / q.shape[-1] ** 0.5).softmax(-1)
        x = x + self.proj(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))
        return x + self.mlp(self.ln2(x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(0.1 * torch.randn(PATCHES, WIDTH))
        self.patch = nn.Linear(12, WIDTH)
        self.layer = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 32, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 6)

    def forward(self, patches):
        return self.head(self.norm(self.layer(self.patch(patches) + self.position)).mean(1))


def manual_encoder():
    model = Encoder()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        layer = ManualLayer()
        for target, source in zip(layer.parameters(), model.layer.parameters()):
            target.copy_(source)
    model.layer = layer
    return model


def loss(model, step, rows=slice(None)):
    generator = stream(step)
    patches = torch.randn(8, PATCHES, 12, generator=generator)
    labels = torch.randint(6, (8,), generator=generator)
    return F.cross_entropy(model(patches[rows]), labels[rows])
