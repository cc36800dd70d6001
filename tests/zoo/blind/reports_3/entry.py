"""Turn a report's module into entries.

A module gives SOURCE, DESCRIPTION, `reference`, `faulty`, `fixed`, and two sets of arguments: `example()`,
the ordinary first test, and `trigger()`, which shows the fault. A class is instantiated without arguments.
An optional `trigger_cotangent` rearranges the incoming gradient for the trigger.
"""

from dataclasses import dataclass, field
from types import ModuleType

import torch


@dataclass(frozen=True)
class Entry:
    name: str
    faulty: bool
    source: str
    description: str
    report: ModuleType = field(repr=False, compare=False)

    @classmethod
    def from_report(cls, report, faulty):
        name = report.__name__.rpartition(".")[2]
        if faulty:
            return cls(name, True, report.SOURCE, report.DESCRIPTION, report)
        return cls(f"{name}_fixed", False, report.SOURCE, f"The corrected version of {name}.", report)

    def build(self):
        """Return a fresh (fn, reference, args, kwargs) for the ordinary example."""
        return self._build(self.report.example)

    def witness(self):
        """Return whether the function departs from its reference on the triggering input."""
        return not self.agrees(self.report.trigger, getattr(self.report, "trigger_cotangent", torch.clone))

    def agrees(self, make_inputs, arrange=torch.clone):
        """Compare outputs, gradients and buffers with the reference's."""
        fn, reference, args, kwargs = self._build(make_inputs)
        pairs = zip(
            observe(fn, args, kwargs, arrange), observe(reference, args, kwargs, arrange), strict=True
        )
        return all(
            a.shape == b.shape and a.dtype == b.dtype and torch.allclose(a, b, rtol=1e-4, atol=1e-5)
            for a, b in pairs
        )

    def _build(self, make_inputs):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            args, kwargs = make_inputs()
            pair = (self.report.faulty if self.faulty else self.report.fixed, self.report.reference)
            fn, reference = (f() if isinstance(f, type) else f for f in pair)
        return fn, reference, args, kwargs


def observe(fn, args, kwargs, arrange=torch.clone):
    """Return the outputs, the gradients under a seeded cotangent, and any buffers."""
    result = fn(*args, **kwargs)
    outputs = list(result) if isinstance(result, tuple) else [result]
    leaves = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]
    if isinstance(fn, torch.nn.Module):
        leaves += fn.parameters()
        outputs += fn.buffers()
    if not leaves:
        return outputs
    cotangent = torch.randn(result.shape, dtype=result.dtype, generator=torch.Generator().manual_seed(1))
    return [*outputs, *torch.autograd.grad(result, leaves, arrange(cotangent), materialize_grads=True)]
