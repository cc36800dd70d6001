"""Tensors that each show a trait, from a number that their size is in proportion to."""

import math

import torch
import torch.nn.functional as F


def side(rows):
    return 4 * math.isqrt(rows)


def definite(rows):
    a = torch.randn(rows // 16, 16, 16)
    return a @ a.mT / 16 + torch.eye(16)


def poses(rows):
    pose = torch.eye(4).repeat(rows, 1, 1)
    pose[:, :3, :3], pose[:, :3, 3] = torch.linalg.qr(torch.randn(rows, 3, 3))[0], torch.randn(rows, 3)
    return pose


def skew(rows):
    a = torch.randn(side(rows), side(rows))
    return a - a.T


STRUCTURED = {
    "positions": lambda rows: torch.arange(16 * rows),
    "a permutation": lambda rows: torch.randperm(16 * rows),
    "segment ids": lambda rows: torch.randint(64, (16 * rows,)).sort().values,
    "a choice of the top k": lambda rows: torch.randn(rows, 32).topk(8).indices,
    "a padding mask": lambda rows: torch.arange(64) < torch.randint(1, 65, (rows, 1)),
    "one-hot rows": lambda rows: F.one_hot(torch.randint(64, (rows,)), 64).bool(),
    "a causal mask": lambda rows: torch.ones(2 * side(rows), 2 * side(rows)).tril().bool(),
    "an additive mask": lambda rows: torch.full((side(rows), side(rows)), -torch.inf).triu(1),
    "zeros and ones": lambda rows: (torch.randn(rows, 32) > 0).float(),
    "whole numbers": lambda rows: torch.randint(-9, 9, (rows, 32)).float(),
    "log-probabilities": lambda rows: torch.randn(rows, 32).log_softmax(-1),
    "a rotary table": lambda rows: torch.randn(rows, 16).cos().repeat(1, 2),
    "a grid": lambda rows: torch.linspace(-3, 3, 16 * rows),
    "sorted rows": lambda rows: torch.randn(rows, 128).sort().values,
    "a missing value": lambda rows: torch.rand(16 * rows).index_fill(0, torch.tensor(3), torch.nan),
    "definite matrices": definite,
    "Cholesky factors": lambda rows: torch.linalg.cholesky(definite(rows)).contiguous(),
    "a skew matrix": skew,
    "poses": poses,
}
