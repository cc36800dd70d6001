"""Example arguments. The defaults give the example that each entry is built with."""

import torch


def trained(*shape):
    return torch.randn(*shape, requires_grad=True)


def features(*shape):
    return lambda b=shape[0], n=shape[1]: (trained(b, n, *shape[2:]),)


def signal(channels, length):
    return lambda b=2, n=length: (trained(b, channels, n),)


def image(channels):
    return lambda b=2, n=6: (trained(b, channels, n, 5),)


def half_rows(b=2, n=5):
    return (torch.randn(b, n, 24).bfloat16().requires_grad_(),)


def lengths(b, n):
    return (n - 2 * torch.arange(b)).clamp_min(1)


def padded(dim):
    return lambda b=3, n=7: (trained(b, n, dim), lengths(b, n))


def memory(b=2, n=11):
    return trained(b, 5, 16), trained(b, n, 16), torch.arange(n) < lengths(b, n)[:, None]


def tokens(b=2, n=7):
    return trained(b, n, 12), torch.randint(37, (b, n))


def conditioned(b=2, n=4):
    return trained(b, 8, n, 5), trained(b, 6)


def boxes(b=5):
    corner = 10 * torch.rand(b, 2)
    anchors = torch.cat([corner, corner + 2 + torch.rand(b, 2)], 1)
    return trained(b, 6), anchors, anchors + 0.5 * torch.rand(b, 4)


def detections(b=2, n=7):
    return trained(b, n, 6), torch.rand(b, n, 5) < 0.3


def graph(b=2, n=6):
    edges = torch.randint(n, (2, b * n // 2))
    return trained(n, 5), torch.cat([edges, edges.flip(0)], 1)


def histories(b=3, n=5):
    items = torch.stack([torch.randperm(29)[torch.arange(n) % 29] + 1 for _ in range(b)])
    return (items * (torch.arange(n) < lengths(b, n)[:, None]),)


def fields(b=4, n=6):
    return (trained(b, 5, n),)


def pairs(b=6, n=8):
    return trained(b, n), trained(b, n)


def atoms(b=3, n=7):
    return ((4 * torch.rand(n, b)).requires_grad_(),)


def observations(b=2, n=3):
    return trained(b, n, 6), torch.randn(b, n, 3)


def patients(b=2, n=5):
    return trained(b * n, 5), 10 * torch.rand(b * n), torch.rand(b * n) < 0.7


def group(shape, make=torch.randn):
    """The tensors of one layer: a weight and a bias."""
    return [make(shape), make(shape[:1])]


def adamw(shape=(6, 8)):
    return (group(shape, trained), group(shape), group(shape), group(shape, torch.rand), 100), {}


def momentum(shape=(6, 8)):
    return (group(shape, trained), group(shape), group(shape)), {}


def amsgrad(shape=(6, 8)):
    return (trained(shape), torch.randn(shape), *[torch.zeros(shape) for _ in range(3)], 1), {}


def rmsprop(shape=(6, 8)):
    return (trained(shape), torch.randn(shape), torch.rand(shape), torch.randn(shape)), {}


def matrix(shape=(6, 8)):
    return (trained(shape), torch.randn(shape), 0.5 * torch.randn(shape)), {}


def adafactor(shape=(6, 8)):
    return (
        trained(shape),
        torch.randn(shape),
        torch.rand(shape[:-1]),
        torch.rand(*shape[:-2], shape[-1]),
        4,
    ), {}


def sparse(shape=(10, 4)):
    index = torch.randperm(shape[0])[:4]
    return (trained(shape), torch.rand(shape), index, torch.randn(len(index), *shape[1:])), {}


def mixed_precision(shape=(6, 8)):
    master = torch.randn(shape)
    grad = (128 * torch.randn(shape)).half()
    return (master.half().requires_grad_(), master, grad, torch.randn(shape), 128.0), {}


def gradients(shape=(6, 8)):
    return (group(shape), 1.0), {}


def units(shape=(6, 8)):
    return (trained(shape), 0.1 * torch.randn(shape)), {}


def per_example(shape=(6, 8)):
    return (group(shape, torch.zeros), [torch.randn(4, *shape), torch.randn(4, shape[0])]), {"limit": 1.0}


def ema(shape=(6, 8)):
    return (group(shape), group(shape, trained), 20), {"decay": 0.99}


def swa(shape=(6, 8)):
    return (group(shape), group(shape, trained), torch.tensor(3)), {}


def lookahead(shape=(6, 8)):
    return (group(shape, trained), group(shape), 10), {}


def federated(shape=(6, 8)):
    return (torch.randn(shape), [torch.randn(shape) for _ in range(3)], [40, 25, 60]), {}
