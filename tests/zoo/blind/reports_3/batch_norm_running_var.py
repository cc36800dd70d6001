import torch

from .common import leaf, widen

SOURCE = "https://github.com/tenstorrent/tt-metal/issues/55438"
DESCRIPTION = "Batch norm in training folds the biased variance into its running variance."


class Reference(torch.nn.BatchNorm2d):
    def __init__(self, num_features=4, eps=1e-5, momentum=0.1):
        super().__init__(num_features, eps, momentum)


class Fixed(Reference):
    def running_estimate(self, var, count):
        return var * (count / (count - 1))

    def forward(self, x):
        if not self.training or x.numel() <= self.num_features:
            return super().forward(x)
        var, mean = torch.var_mean(widen(x), (0, 2, 3), correction=0)
        with torch.no_grad():
            self.num_batches_tracked += 1
            rate = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            estimate = self.running_estimate(var, x.numel() // self.num_features)
            self.running_mean.copy_((1 - rate) * self.running_mean + rate * mean)
            self.running_var.copy_((1 - rate) * self.running_var + rate * estimate)
        scale = self.weight * (var + self.eps).rsqrt()
        return ((x - mean[:, None, None]) * scale[:, None, None] + self.bias[:, None, None]).to(x.dtype)


class Faulty(Fixed):
    def running_estimate(self, var, count):
        return var


reference, faulty, fixed = Reference, Faulty, Fixed


def example():
    return (leaf(4, 4, 8, 8),), {}


def trigger():
    return (leaf(2, 4, 2, 1),), {}
