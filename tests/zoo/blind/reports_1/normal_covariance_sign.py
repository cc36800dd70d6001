"""The multivariate normal log density has a covariance gradient of the wrong sign."""

import math

import torch

from .common import leaf, widen

SOURCE = "https://github.com/HIPS/autograd/pull/412"
FIX = "The covariance gradient has the right sign."


def reference(x, mean, cov):
    cov = (cov + cov.T) / 2
    offset = x - mean
    distance = (offset * torch.linalg.solve(cov, offset.T).T).sum(1)
    return -(distance + cov.logdet() + len(cov) * math.log(2 * math.pi)) / 2


def make(faulty):
    class LogDensity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, offset, cov):
            ctx.save_for_backward(offset, cov)
            distance = (offset * torch.linalg.solve(cov, offset.T).T).sum(1)
            return -0.5 * (distance + cov.logdet() + len(cov) * math.log(2 * math.pi))

        @staticmethod
        def backward(ctx, grad):
            offset, cov = ctx.saved_tensors
            solved = torch.linalg.solve(cov, offset.T).T
            weighted = grad[:, None] * solved
            grad_cov = 0.5 * (solved.T @ weighted - grad.sum() * cov.inverse())
            return -weighted, -grad_cov if faulty else grad_cov

    def normal_log_density(x, mean, cov):
        cov = widen(cov)
        return LogDensity.apply(widen(x) - widen(mean), (cov + cov.T) / 2).to(x.dtype)

    return normal_log_density


def example():
    factor = torch.randn(4, 4)
    return (leaf(8, 4), leaf(4), (factor @ factor.T + torch.eye(4)).requires_grad_()), {}


trigger = example
