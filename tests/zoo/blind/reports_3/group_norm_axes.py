import torch
import torch.nn.functional as F

from .common import leaf, widen

SOURCE = "https://github.com/brainpy/BrainPy/issues/765"
DESCRIPTION = "Channels-last group norm also reduces over the group axis, so all groups share statistics."


def group_norm(x, num_groups, weight, bias, eps, last_axis):
    grouped = widen(x).unflatten(-1, (num_groups, x.shape[-1] // num_groups))
    var, mean = torch.var_mean(grouped, (*range(1, last_axis), -1), correction=0, keepdim=True)
    return (((grouped - mean) * (var + eps).rsqrt()).flatten(-2) * weight + bias).to(x.dtype)


def reference(x, num_groups, weight, bias, eps=1e-5):
    return F.group_norm(x.movedim(-1, 1).contiguous(), num_groups, weight, bias, eps).movedim(1, -1)


def faulty(x, num_groups, weight, bias, eps=1e-5):
    return group_norm(x, num_groups, weight, bias, eps, x.ndim)


def fixed(x, num_groups, weight, bias, eps=1e-5):
    return group_norm(x, num_groups, weight, bias, eps, x.ndim - 1)


def example():
    return (leaf(2, 10, 12), 3, leaf(12), leaf(12)), {}


trigger = example
