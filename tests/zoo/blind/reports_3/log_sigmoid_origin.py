import torch

from .common import leaf

SOURCE = "https://github.com/jax-ml/jax/issues/2140"
DESCRIPTION = "The two kinks in a stable log-sigmoid break their tie differently, so its slope at 0 is 0."


def reference(x):
    return torch.nn.functional.logsigmoid(x)


def faulty(x):
    magnitude = torch.where(x <= 0, -x, x)
    return torch.minimum(x, torch.zeros_like(x)) - torch.log1p(torch.exp(-magnitude))


def fixed(x):
    magnitude = torch.where(x <= 0, -x, x)
    return torch.where(x <= 0, x, 0) - torch.log1p(torch.exp(-magnitude))


def example():
    return (leaf(4, 8),), {}


def trigger():
    return (torch.tensor([-1.0, 0.0, 2.0], requires_grad=True),), {}
