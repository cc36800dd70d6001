"""A backend for a new framework, here the toy one in tape.py. It uses only what docs/backends.md describes.

harness run --backend examples/new_framework/backend.py:Tape         passes
harness run --backend examples/new_framework/backend.py:WrongTape    fails
"""

import numpy as np
from tape import Tensor, gradient

import harness


def like(x, operand):
    """In PyTorch's signatures an operand may be a plain number."""
    return operand if isinstance(operand, Tensor) else Tensor(np.asarray(operand, x.value.dtype))


class Tape(harness.Backend):
    dtypes = ("float64", "float32")
    # Each entry is called with PyTorch's arguments.
    ops = {
        "add": lambda x, other, *, alpha=1: x + like(x, other) * like(x, alpha),
        "mul": lambda x, other: x * like(x, other),
        "exp": Tensor.exp,
        "tanh": Tensor.tanh,
        "softmax": lambda x, *, dim: x.softmax(dim),
    }

    def forward(self, fn, call):
        tensors = [Tensor(array) for array in call.arrays]
        (output,) = call.apply(fn, tensors)

        def pullback(cotangents):
            return [gradient(output, cotangents[0], tensors[index]) for index in call.wrt]

        return [output.value], pullback


class WrongTape(Tape):
    ops = Tape.ops | {"softmax": lambda x, *, dim: x.wrong_softmax(dim)}
