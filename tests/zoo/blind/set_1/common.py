import zlib

import torch

from .entry import Entry

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
INF = float("inf")


def up(x):
    """Accumulate in at least float32, without narrowing float64."""
    return x.to(torch.promote_types(x.dtype, F32))


def randn(*shape, dtype=F32, std=1.0):
    return (torch.randn(shape) * std).to(dtype)


def leaf(*shape, dtype=F32, std=1.0, mean=0.0):
    return (torch.randn(shape) * std + mean).to(dtype).requires_grad_()


def tiles(n, size):
    return [slice(i, min(i + size, n)) for i in range(0, n, size)]


def _entry(name, is_faulty, why, make, options):
    def build(**overrides):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(zlib.crc32(name.encode()))
            return make(**{**options, **overrides})

    return Entry(name, is_faulty, why, build)


def sound(name, make, why, **options):
    return _entry(name, False, why, make, options)


def faulty(name, make, fault, why, **options):
    return _entry(name, True, why, make, {"fault": fault, **options})
