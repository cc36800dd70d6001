import torch.nn.functional as F

from .common import leaf

SOURCE = "https://github.com/pytorch/pytorch/issues/143720"
DESCRIPTION = "Average pooling of a one-element tensor returns that element and leaves out the padding."


def reference(x, kernel_size, stride=None, padding=0):
    return F.avg_pool1d(x, kernel_size, stride or kernel_size, padding)


def faulty(x, kernel_size, stride=None, padding=0):
    windows = F.pad(x, (padding, padding)).unfold(-1, kernel_size, stride or kernel_size)
    if x.numel() == 1:
        windows = x[..., None].expand_as(windows)
    return windows.mean(-1)


def fixed(x, kernel_size, stride=None, padding=0):
    return F.pad(x, (padding, padding)).unfold(-1, kernel_size, stride or kernel_size).mean(-1)


def example():
    return (leaf(2, 3, 16), 2), {}


def trigger():
    return (leaf(1, 1, 1), 3), {"padding": 1}
