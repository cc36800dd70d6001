"""Layer norm's launch size overflows at 65,536 rows, and rows are left unwritten."""

import torch
import torch.nn.functional as F

from .common import leaf, widen

SOURCE = "https://github.com/NVIDIA/apex/issues/411"
FIX = "Every row is normalised, however many there are."


def reference(x, weight, bias, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def make(faulty):
    def layer_norm(x, weight, bias, eps=1e-5):
        rows = widen(x).reshape(-1, x.shape[-1])
        launched = len(rows) % 2**16 if faulty else len(rows)
        done = F.layer_norm(rows[:launched], x.shape[-1:], widen(weight), widen(bias), eps)
        return F.pad(done, (0, 0, 0, len(rows) - launched)).reshape(x.shape).to(x.dtype)

    return layer_norm


def example():
    return (leaf(8, 32), leaf(32), leaf(32)), {}


def trigger():
    return (leaf(2**16, 8), torch.randn(8), torch.randn(8)), {}
