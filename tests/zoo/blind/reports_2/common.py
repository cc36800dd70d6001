"""The entry type, and the plain-torch comparison behind each witness."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Entry:
    name: str
    faulty: bool
    source: str
    description: str
    build: Callable[[], tuple]
    witness: Callable[[], bool] | None = None


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def widen(x):
    """Half-precision inputs are computed in float32, as kernels do."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def seeded(make_inputs):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make_inputs()


def close(actual, expected):
    if actual.shape != expected.shape:
        return False
    tolerance = 2e-2 if actual.element_size() == 2 else 1e-4
    return torch.allclose(actual.double(), expected.double(), rtol=tolerance, atol=tolerance)


def _observe(fn, args, kwargs, order):
    """The outputs, the inputs after the call, and the gradients up to `order`."""
    generator = torch.Generator().manual_seed(1)
    tensors = [arg for arg in args if torch.is_tensor(arg)]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    result = fn(*args, **kwargs)
    values = result if isinstance(result, tuple) else (result,)
    seen = [*values, *tensors]
    for _ in range(order if leaves else 0):
        # Rounded to bfloat16, the cotangents are the same numbers in every dtype.
        loss = sum(
            (v * torch.randn(v.shape, generator=generator).bfloat16().to(v.dtype)).sum() for v in values
        )
        values = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
        seen.extend(values)
    return seen


def _to_float64(arg):
    if torch.is_tensor(arg) and arg.is_floating_point():
        return arg.detach().to(torch.float64, copy=True).requires_grad_(arg.requires_grad)
    return arg


def agrees(fn, reference, args, kwargs, order=1):
    """Whether `fn` matches `reference`, run in float64, on these inputs."""
    expected = _observe(reference, [_to_float64(arg) for arg in args], kwargs, order)
    actual = _observe(fn, args, kwargs, order)
    return len(actual) == len(expected) and all(map(close, actual, expected))


def agrees_on_trigger(report, faulty):
    compare = getattr(report, "compare", agrees)
    return compare(report.make(faulty), report.reference, *seeded(report.trigger))


def entries(report):
    """The faulty entry and its fixed twin, from a report's module.

    The module's docstring describes the fault. It defines SOURCE, FIX, `reference`, `make(faulty)`,
    `example()` and `trigger()`, and `compare` if outputs and first gradients do not show the fault.
    """
    name = report.__name__.rpartition(".")[2]

    def builder(faulty):
        return lambda: (report.make(faulty), report.reference, *seeded(report.example))

    def witness():
        return not agrees_on_trigger(report, faulty=True)

    return [
        Entry(name, True, report.SOURCE, report.__doc__, builder(True), witness),
        Entry(f"{name}_fixed", False, report.SOURCE, report.FIX, builder(False)),
    ]
