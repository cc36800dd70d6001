"""A C library as a backend: explicit forward and backward functions, no autograd and no float64.

harness run --backend examples/c_library/backend.py:CLibrary         passes
harness run --backend examples/c_library/backend.py:WrongCLibrary    fails
"""

import ctypes
import math
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import harness

FLOATS = np.ctypeslib.ndpointer(np.float32, flags="C_CONTIGUOUS")


def build(*flags):
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("layer_norm.c"), Path(folder, "layer_norm.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", *flags, source, "-o", built, "-lm"], check=True)
        library = ctypes.CDLL(str(built))
    library.layer_norm_forward.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_double] + [FLOATS] * 6
    library.layer_norm_backward.argtypes = [ctypes.c_size_t] * 2 + [FLOATS] * 7
    return library


def layer_norm(library, x, *, normalized_shape, weight=None, bias=None, eps=1e-5):
    """The output, and a function from its cotangent to each tensor argument paired with its gradient."""
    shape = tuple(normalized_shape)
    weight = np.ones(shape, np.float32) if weight is None else weight
    bias = np.zeros(shape, np.float32) if bias is None else bias
    if not shape or not x.shape[-len(shape) :] == weight.shape == bias.shape == shape:
        raise ValueError(f"x, weight and bias must end in normalized_shape {shape}")
    rows, width = math.prod(x.shape[: -len(shape)]), math.prod(shape)
    y, unit, scale = np.empty_like(x), np.empty_like(x), np.empty(rows, np.float32)
    library.layer_norm_forward(rows, width, eps, x, weight, bias, y, unit, scale)

    def backward(g):
        dx, dweight, dbias = np.empty_like(x), np.zeros_like(weight), np.zeros_like(bias)
        library.layer_norm_backward(rows, width, g, weight, unit, scale, dx, dweight, dbias)
        return [(x, dx), (weight, dweight), (bias, dbias)]

    return y, backward


class CLibrary(harness.Backend):
    ops = {"layer_norm": layer_norm}
    dtypes = ("float32",)
    flags = ()

    def __init__(self):
        self.library = build(*self.flags)

    def forward(self, fn, call):
        args, kwargs = call.bind(call.arrays)
        y, backward = fn(self.library, *args, **kwargs)

        def pullback(cotangents):
            # One array may be passed as two arguments, and then gets the sum of their gradients.
            pairs = backward(cotangents[0])
            return [sum(each for given, each in pairs if given is call.arrays[index]) for index in call.wrt]

        return [y], pullback

    def echo(self, array, device):
        # The library reads NumPy's own memory, and ctypes refuses any dtype but the declared one.
        FLOATS.from_param(array)
        return array, "cpu"


class WrongCLibrary(CLibrary):
    """Its gradient to the weight comes from the last row alone."""

    flags = ("-DWRONG",)
