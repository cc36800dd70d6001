import torch
import torch.nn.functional as F

from .common import leaf, read_ignoring_strides

SOURCE = "https://github.com/pytorch/pytorch/issues/192212"
DESCRIPTION = "Convolution reads a strided weight as though it were contiguous."


def reference(x, weight, bias=None, stride=1, padding=0):
    return F.conv2d(x, weight, bias, stride, padding)


def faulty(x, weight, bias=None, stride=1, padding=0):
    return F.conv2d(x, read_ignoring_strides(weight), bias, stride, padding)


def fixed(x, weight, bias=None, stride=1, padding=0):
    return F.conv2d(x, read_ignoring_strides(weight.contiguous()), bias, stride, padding)


def example():
    return (leaf(2, 3, 8, 8), leaf(4, 3, 3, 3)), {}


def trigger():
    return (leaf(2, 3, 8, 8), torch.randn(4, 3, 2, 3, 3)[:, :, 0]), {}
