"""A Triton softmax with a custom backward, checked in one call.

    python examples/triton_kernel/softmax.py            passes
    python examples/triton_kernel/softmax.py --wrong    fails, although it is right on the example itself

It runs on the GPU if there is one, and otherwise under Triton's interpreter.
"""

import os
import sys

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    # Triton reads this as it is imported.
    os.environ["TRITON_INTERPRET"] = "1"

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

import harness  # noqa: E402


@triton.jit
def forward_kernel(x_ptr, y_ptr, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0) * width + columns, columns < width
    x = tl.load(x_ptr + offsets, inside, other=-float("inf")).to(tl.float32)
    e = tl.exp(x - tl.max(x, 0))
    tl.store(y_ptr + offsets, e / tl.sum(e, 0), inside)


@triton.jit
def backward_kernel(g_ptr, y_ptr, dx_ptr, width, BLOCK: tl.constexpr, PADDING: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0) * width + columns, columns < width
    g = tl.load(g_ptr + offsets, inside, other=PADDING).to(tl.float32)
    y = tl.load(y_ptr + offsets, inside, other=PADDING).to(tl.float32)
    tl.store(dx_ptr + offsets, y * (g - tl.sum(g * y, 0)), inside)


def launch(kernel, *inputs, **constants):
    """One program for each row."""
    output = torch.empty(inputs[0].shape, dtype=inputs[0].dtype, device=inputs[0].device)
    if output.numel():
        width = output.shape[-1]
        dense = [each.contiguous() for each in inputs]
        kernel[(output.numel() // width,)](*dense, output, width, triton.next_power_of_2(width), **constants)
    return output


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, padding):
        if x.dtype == torch.float64:
            raise NotImplementedError("the kernel computes in float32")
        y = launch(forward_kernel, x)
        ctx.save_for_backward(y)
        ctx.padding = padding
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):
        return launch(backward_kernel, g, *ctx.saved_tensors, PADDING=ctx.padding), None


def softmax(x):
    return Softmax.apply(x, 0.0)


def wrong_softmax(x):
    """Its backward pads a partial block with ones, so it is right only where the width is a power of two."""
    return Softmax.apply(x, 1.0)


if __name__ == "__main__":
    kernel = wrong_softmax if "--wrong" in sys.argv else softmax
    example = torch.randn(4, 32, device=DEVICE)
    try:
        # The interpreter's bfloat16 arithmetic is broken; on a GPU, add it.
        print(
            harness.check(kernel, example, reference=lambda x: x.softmax(-1), dtypes=["float32", "float16"])
        )
    except harness.VerificationError as error:
        sys.exit(str(error))
