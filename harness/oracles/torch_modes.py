"""Dispatch modes that watch a torch function, keep it in float64, or round its intermediate results."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from harness.backends.torch_arrays import to_array, to_tensor
from harness.numerics.noise import Noise

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex32: torch.complex128,
    torch.complex64: torch.complex128,
}
_ROUNDOFFS = {dtype: torch.finfo(dtype).eps / 2 for dtype in _WIDER}
_MOVING = frozenset(
    """clone copy _to_copy _unsafe_view cat stack index index_select gather take embedding flip
    roll repeat repeat_interleave where masked_fill masked_select masked_scatter tril triu
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d diag_embed slice_scatter select_scatter index_copy
    index_fill pixel_shuffle pixel_unshuffle im2col fill zero _local_scalar_dense lift_fresh
    scalar_tensor""".split()
)
_ALLOCATING = frozenset(
    """empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones
    ones_like new_ones full full_like new_full""".split()
)
_UNROUNDED = (
    _MOVING
    | _ALLOCATING
    | frozenset(
        """neg abs sign floor ceil trunc round relu threshold threshold_backward hardtanh
        hardtanh_backward clamp clamp_min clamp_max maximum minimum fmax fmin amax amin aminmax
        max min sort topk kthvalue median nanmedian mode cummax cummin max_pool2d_with_indices
        max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d slice_backward
        select_backward diagonal_backward copysign _conj_physical conj_physical resize set eye
        nan_to_num complex""".split()
    )
)
_REDUCING = frozenset(
    """sum nansum mean var std var_mean std_mean linalg_vector_norm prod trace logsumexp""".split()
)
# By name, the position of the left factor.
_PRODUCTS = {
    "mm": 0,
    "bmm": 0,
    "mv": 0,
    "dot": 0,
    "vdot": 0,
    "addmm": 1,
    "baddbmm": 1,
    "addmv": 1,
    "addbmm": 1,
}
# Their errors are small beside the whole matrix, not beside each element.
_FACTORIZING = re.compile(
    r"_?linalg_(?!vector_norm|cross|check)|cholesky|lu_solve|triangular_solve|geqrf|ormqr"
)
# Fused backward kernels in which terms cancel. They are taken apart, so that each term is rounded.
_TAKEN_APART = frozenset(
    """native_layer_norm_backward native_group_norm_backward native_batch_norm_backward
    _softmax_backward_data _log_softmax_backward_data gelu_backward silu_backward mish_backward
    _fused_rms_norm_backward""".split()
)


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The guard that this asks for imports the compiler, which takes seconds.
        return False


def _name(func: Any) -> str:
    return str(func.__name__).partition(".")[0].removesuffix("_")


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class Watch(Mode):
    """What kind of work a function does."""

    def __init__(self) -> None:
        super().__init__()
        self.only_moves = True
        self.attends = False
        # Whether it makes blank tensors, as it would for a kernel that torch does not see.
        self.allocates = False
        # The coarsest roundoff of any result that it computed or cast.
        self.roundoff = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = _name(func)
        self.attends |= "attention" in name
        self.allocates |= name in _ALLOCATING or name == "lift_fresh"
        if not getattr(func, "is_view", False) and name not in _ALLOCATING:
            for tensor in filter(_is_inexact, _tensors(result)):
                self.only_moves &= name in _MOVING
                if tensor.dtype in _WIDER:
                    self.roundoff = max(self.roundoff, _ROUNDOFFS[tensor.dtype])
        return result


class Widening(Mode):
    """Turns casts to narrower dtypes, and narrow tensors that the function holds itself, into float64."""

    def __init__(self) -> None:
        super().__init__()
        self.needed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "is_view", True):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            if "out" in kwargs or any(each.dtype in _WIDER for each in _tensors(args[:1])):
                return func(*args, **kwargs)
            return func(args[0], *map(self._widened, args[1:]), **kwargs)
        return func(*map(self._widened, args), **{key: self._widened(value) for key, value in kwargs.items()})

    def _widened(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._widened(each) for each in value]
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not isinstance(dtype, torch.dtype) or dtype not in _WIDER:
            return value
        self.needed = True
        return _WIDER[dtype] if value is dtype else value.to(_WIDER[dtype])


class Rounding(Mode):
    """Gives every computed result the error that a kernel's would have."""

    def __init__(self, noise: Noise) -> None:
        super().__init__()
        self._noise = noise

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        if name in _TAKEN_APART and func in decomposition_table:
            with self:
                return decomposition_table[func](*args, **kwargs)
        if _FACTORIZING.match(name) and not func._schema.is_mutable:
            result = func(self._rounded_as_a_whole(args[0]), *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, self._rounded_as_a_whole, result)
        if name.startswith("grid_sampler"):
            # A coordinate is rounded once it is counted from the edge, not from the centre.
            at = 2 if name.endswith("backward") else 1
            args = (*args[:at], self._blurred(args[at], self._noise.precision.accumulator), *args[at + 1 :])
        result = func(*args, **kwargs)
        if name in _UNROUNDED or getattr(func, "is_view", True):
            return result
        outputs = [each for each in _tensors(result) if _is_inexact(each) and each.numel()]
        if not outputs:
            return result
        terms, summed = _terms(name, args, outputs[0])
        if (
            summed is not None
            and self._noise.is_long(terms)
            and _is_inexact(args[summed])
            and not func._schema.is_mutable
        ):
            operand = args[summed]
            noisy = to_tensor(self._noise.summand(to_array(operand), terms), str(operand.device))
            result = func(*args[:summed], noisy, *args[summed + 1 :], **kwargs)
            outputs = list(filter(_is_inexact, _tensors(result)))
        extra = self._rebuilt_from_logsumexp(args) if name in ("_softmax", "_safe_softmax") else 0.0
        if "upsample" in name and "nearest" not in name:
            # So is a source coordinate here, which moves a weight by as much as it is long.
            length = max(*args[0].shape[2:], *outputs[0].shape[2:])
            size = length * self._noise.precision.accumulator * outputs[0].abs().mean().nan_to_num(0, 0, 0)
            outputs[0].copy_(self._blurred(outputs[0], size))
        for output in outputs:
            if output.layout == torch.strided and output.dtype not in _WIDER and 0 not in output.stride():
                output.copy_(torch.from_numpy(np.asarray(self._noise.stored(to_array(output), terms, extra))))
        return result

    def _blurred(self, tensor: torch.Tensor, size: torch.Tensor | float) -> torch.Tensor:
        """With an absolute error of up to `size`."""
        errors = self._noise.draw(tuple(tensor.shape), tensor.is_complex()) * self._noise.scale
        return tensor.clone().add_(to_tensor(np.asarray(errors), str(tensor.device)) * size)

    def _rounded_as_a_whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """Each non-zero element is off by a rounding of the norm of a row or a column."""
        if not (_is_inexact(tensor) and tensor.numel()):
            return tensor
        self._noise.sizes.append(tensor.numel())
        size = tensor.abs().nan_to_num(0, 0, 0)
        if tensor.ndim > 1:
            size = (size.square().mean((-2, -1), keepdim=True) * max(tensor.shape[-2:])).sqrt() * (size > 0)
        return self._blurred(tensor, size * self._noise.precision.accumulator)

    def _rebuilt_from_logsumexp(self, args: Any) -> Any:
        """A fused kernel may compute exp(x - logsumexp), whose error grows with the row's peak."""
        peak = args[0].amax(args[1], keepdim=True).abs().nan_to_num(0, 0, 0)
        return to_array(peak) * self._noise.precision.accumulator


def _terms(name: str, args: Any, result: torch.Tensor) -> tuple[float, int | None]:
    """How many terms each element of the result sums, and the position of an operand that holds them."""
    if name in _PRODUCTS:
        return args[_PRODUCTS[name]].shape[-1], _PRODUCTS[name]
    if name in _REDUCING:
        return args[0].numel() / result.numel(), None if name == "prod" else 0
    if name in ("cumsum", "cumprod", "logcumsumexp", "_softmax", "_log_softmax", "_safe_softmax"):
        return (args[0].shape[args[1]] if args[0].ndim else 1), 0 if name == "cumsum" else None
    if name.startswith("_fft_"):
        return math.prod(max(args[0].shape[axis], result.shape[axis]) for axis in args[1]), 0
    if name == "convolution":
        return math.prod(args[1].shape[1:]), 0
    if name == "convolution_backward":
        return max(
            args[0].numel() / max(args[0].shape[1], 1), math.prod(args[2].shape[2:]) * args[0].shape[1]
        ), 0
    if name == "embedding_dense_backward":
        return args[1].numel(), 0
    if name in ("index_add", "scatter_add", "index_put", "_index_put_impl"):
        source = 2 if "put" in name else 3
        return args[source].numel() / result.numel(), source
    return 1, None
