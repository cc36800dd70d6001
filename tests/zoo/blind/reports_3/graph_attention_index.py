import torch

from .common import leaf, segment_softmax, segment_softmax_by_loop, widen

SOURCE = "https://github.com/pyg-team/pytorch_geometric/issues/224"
DESCRIPTION = "Graph attention normalises over the edges that leave a node, but sums those that enter it."


def aggregate(x, scores, edges, group_by):
    messages = segment_softmax(widen(scores), group_by, len(x))[:, None] * widen(x)[edges[0]]
    return messages.new_zeros(x.shape).index_add(0, edges[1], messages).to(x.dtype)


def reference(x, scores, edges):
    source, target = edges
    messages = segment_softmax_by_loop(scores, target)[:, None] * x[source]
    return torch.zeros_like(x).index_add(0, target, messages)


def faulty(x, scores, edges):
    return aggregate(x, scores, edges, edges[0])


def fixed(x, scores, edges):
    return aggregate(x, scores, edges, edges[1])


def example():
    return (leaf(6, 8), leaf(16), torch.randint(6, (2, 16))), {}


trigger = example
