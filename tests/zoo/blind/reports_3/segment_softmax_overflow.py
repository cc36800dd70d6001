import torch

from .common import leaf, segment_softmax, segment_softmax_by_loop

SOURCE = "https://github.com/pyg-team/pytorch_geometric/issues/53"
DESCRIPTION = "Softmax over segments exponentiates without subtracting the maximum, so large scores give NaN."


def count_segments(index):
    return int(index.max()) + 1 if index.numel() else 0


def reference(scores, index):
    return segment_softmax_by_loop(scores, index)


def faulty(scores, index):
    return segment_softmax(scores, index, count_segments(index), shift=False)


def fixed(scores, index):
    return segment_softmax(scores, index, count_segments(index))


def example():
    return (leaf(16, 2), torch.randint(5, (16,))), {}


def trigger():
    return (leaf(16, 2, scale=100.0), torch.randint(5, (16,))), {}
