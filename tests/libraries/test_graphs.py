import torch
from torch_geometric import nn, utils
from torch_geometric.utils.cross_entropy import sparse_cross_entropy

import harness
from tests.libraries.findings import finds

EDGES = torch.tensor([[0, 1, 1, 2, 3, 4, 4], [1, 0, 2, 1, 4, 3, 0]])


def test_geometric_softmax():
    harness.check(utils.softmax, torch.randn(7, 3), torch.tensor([0, 0, 1, 1, 1, 2, 2]))


def test_geometric_sparse_cross_entropy():
    # With no reference, variants keep pairs distinct if the example's are. So this one repeats a label.
    labels = torch.tensor([[0, 0, 1, 2, 3, 3], [0, 4, 2, 1, 5, 5]])
    with finds(
        "torch-geometric: sparse_cross_entropy with a repeated label",
        gradient="the example",
        gradcheck="the example",
    ):
        harness.check(sparse_cross_entropy, torch.randn(4, 6), labels)


def test_geometric_gcn():
    harness.check(nn.GCNConv(4, 3), torch.randn(5, 4), EDGES, torch.rand(7))


def test_geometric_gat():
    harness.check(nn.GATConv(4, 3, heads=2), torch.randn(5, 4), EDGES)


def test_geometric_graph_norm():
    harness.check(nn.GraphNorm(4), torch.randn(7, 4), torch.tensor([0, 0, 0, 1, 1, 1, 1]))
