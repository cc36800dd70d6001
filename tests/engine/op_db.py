"""PyTorch's own samples through the harness, each op as its own reference.

`python -m tests.engine.op_db [NAME...]` prints every alarm. The samples are imported, never copied.
"""

import sys
import warnings

import torch

import harness

# Their results differ from call to call, or are left unwritten.
_NOT_DETERMINISTIC = (
    "empty",
    "rand",
    "dropout",
    "bernoulli",
    "normal",
    "rrelu",
    "fractional",
    "lowrank",
    "multinomial",
)


def differentiable_ops():
    from torch.testing._internal.common_methods_invocations import op_db

    return [
        info
        for info in op_db
        if info.supports_autograd and torch.float32 in info.supported_backward_dtypes("cpu")
        if not any(word in info.name for word in _NOT_DETERMINISTIC)
    ]


def alarm(info, most=None):
    """The first failure or refusal among the op's float32 samples, or `most` evenly spaced ones."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        samples = list(info.sample_inputs("cpu", torch.float32, requires_grad=True))
        for sample in samples[:: 1 + len(samples) // (most + 1) if most else 1]:
            fn = _as_sampled(info, sample)
            try:
                harness.check(
                    fn,
                    sample.input,
                    *sample.args,
                    kwargs=sample.kwargs,
                    reference=fn,
                    checks=["output", "gradient"],
                    strict=False,
                )
            except harness.VerificationError as error:
                return str(error)
            except harness.UsageError as error:
                return f"refused: {error}"
    return None


def _as_sampled(info, sample):
    """Samples say which of an op's outputs are determined, such as |U| for an SVD."""

    def fn(*args, **kwargs):
        return sample.output_process_fn_grad(info.op(*args, **kwargs))

    return fn


if __name__ == "__main__":
    ops = [info for info in differentiable_ops() if not sys.argv[1:] or info.full_name in sys.argv]
    flagged = 0
    for info in ops:
        if message := alarm(info):
            flagged += 1
            print(f"{info.full_name}: {message}", flush=True)
    print(f"{flagged} of {len(ops)} ops flagged")
