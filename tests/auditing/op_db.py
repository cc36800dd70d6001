"""PyTorch's own samples under an audit. Stock ops are sound, so this tests our references.

`python -m tests.auditing.op_db [DTYPE] [NAME...]` prints every alarm, and all that is unproved.
"""

import itertools
import sys
import warnings
from collections import Counter
from contextlib import suppress

import torch

import harness
from harness.auditing.schemas import tensors_in

SAMPLES = 6


def infos(dtype, names=()):
    from torch.testing._internal.common_methods_invocations import op_db

    wanted = (info for info in op_db if not names or info.full_name in names)
    dense = (info for info in wanted if "sparse" not in info.name and "jiterator" not in info.name)
    return [info for info in dense if dtype in info.supported_dtypes("cpu")]


def audited(info, dtype):
    torch.manual_seed(0)
    differentiable = dtype.is_floating_point and dtype in info.supported_backward_dtypes("cpu")
    differentiable &= info.supports_autograd
    with warnings.catch_warnings(action="ignore"):
        samples = list(itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=differentiable), 200))
        with suppress(harness.VerificationError), harness.audit() as audit:
            for sample in samples[:: len(samples) // SAMPLES + 1]:
                with suppress(RuntimeError):
                    outputs = sample.output_process_fn_grad(info(sample.input, *sample.args, **sample.kwargs))
                    tracked = [each for each in tensors_in(outputs) if each.requires_grad]
                    torch.autograd.backward(tracked, [torch.randn_like(each) for each in tracked])
    return audit


if __name__ == "__main__":
    dtype = getattr(torch, sys.argv[1] if sys.argv[1:] else "float32")
    counts = Counter()
    for info in infos(dtype, sys.argv[2:]):
        audit = audited(info, dtype)
        counts[audit.result.status] += 1
        if audit.result.status == "failed" or audit.result.warnings:
            print(f"{info.full_name}: {audit.result.message}", flush=True)
    print(dict(counts))
