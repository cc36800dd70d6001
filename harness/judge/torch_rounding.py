"""A dispatch mode that gives a float64 run the rounding errors that a kernel would have."""

import math
import re
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_map_only

from harness.backends.torch_arrays import to_array, to_tensor
from harness.judge.noise import Noise
from harness.oracles.torch_modes import ALLOCATING, MOVING, WIDER, Mode, is_inexact, op_name, tensors_in

_UNROUNDED = (
    MOVING
    | ALLOCATING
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
_NORMS = ("native_layer_norm", "native_group_norm", "native_batch_norm")
# Their errors are small beside the whole matrix, not beside each element.
_FACTORIZING = re.compile(
    r"_?linalg_(?!vector_norm|cross|check)|cholesky|lu_solve|triangular_solve|geqrf|ormqr"
)
# Fused backward kernels in which terms cancel. They are taken apart, so that each term is rounded.
_TAKEN_APART = frozenset(
    """native_layer_norm_backward native_group_norm_backward native_batch_norm_backward
    _softmax_backward_data _log_softmax_backward_data gelu_backward silu_backward mish_backward
    glu_backward softplus_backward log_sigmoid_backward elu_backward _fused_rms_norm_backward""".split()
)


class Rounding(Mode):
    """Gives every computed result the error that a kernel's would have."""

    def __init__(self, noise: Noise) -> None:
        super().__init__()
        self._noise = noise

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op_name(func)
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
        outputs = [each for each in tensors_in(result) if is_inexact(each) and each.numel()]
        if not outputs:
            return result
        terms, summed = _terms(name, args, outputs[0])
        if (
            summed is not None
            and self._noise.is_long(terms)
            and is_inexact(args[summed])
            and not func._schema.is_mutable
        ):
            operand = args[summed]
            noisy = to_tensor(self._noise.summand(to_array(operand), terms), str(operand.device))
            result = func(*args[:summed], noisy, *args[summed + 1 :], **kwargs)
            outputs = list(filter(is_inexact, tensors_in(result)))
        extra = self._rebuilt_from_logsumexp(args) if name in ("_softmax", "_safe_softmax") else 0.0
        if cancelling := _cancelling_terms(name, args, outputs):
            output, size = cancelling
            output.copy_(self._blurred(output, size * self._noise.precision.accumulator))
        if name in _NORMS and len(outputs) == 3:
            outputs[0].copy_(
                self._blurred(outputs[0], _shifts(name, *outputs) * self._noise.precision.roundoff)
            )
        for output in outputs:
            if output.layout == torch.strided and output.dtype not in WIDER and 0 not in output.stride():
                self._store(output, terms, extra)
        return result

    def _store(self, output: torch.Tensor, terms: float, extra: Any) -> None:
        if output.is_cpu and not (output.is_conj() or output.is_neg() or output._is_zerotensor()):
            self._noise.store(output.detach().numpy(), terms, extra)
        else:
            output.copy_(torch.from_numpy(np.asarray(self._noise.stored(to_array(output), terms, extra))))

    def _blurred(self, tensor: torch.Tensor, size: torch.Tensor | float) -> torch.Tensor:
        """With an absolute error of up to `size`."""
        errors = self._noise.draw(tuple(tensor.shape), tensor.is_complex()) * self._noise.scale
        return tensor.clone().add_(to_tensor(np.asarray(errors), str(tensor.device)) * size)

    def _rounded_as_a_whole(self, tensor: torch.Tensor) -> torch.Tensor:
        if not (is_inexact(tensor) and tensor.numel()):
            return tensor
        # A copy keeps the strides, on which LAPACK's callers rely.
        return tensor.clone().copy_(torch.from_numpy(self._noise.as_a_whole(to_array(tensor))))

    def _rebuilt_from_logsumexp(self, args: Any) -> Any:
        """A fused kernel may compute exp(x - logsumexp), whose error grows with the row's peak."""
        peak = args[0].amax(args[1], keepdim=True).abs().nan_to_num(0, 0, 0)
        return to_array(peak) * self._noise.precision.accumulator


def _cancelling_terms(name: str, args: Any, outputs: list[torch.Tensor]) -> tuple[torch.Tensor, Any] | None:
    """An output of a fused kernel that keeps the rounding of larger terms, and the size of those."""

    def typical(tensor: torch.Tensor) -> float:
        return float(tensor.abs().nan_to_num(0, 0, 0).mean())

    if "upsample" in name and "nearest" not in name:
        return outputs[0], max(*args[0].shape[2:], *outputs[0].shape[2:]) * typical(outputs[0])
    if name.startswith("grid_sampler") and name.endswith("backward"):
        cotangent, image = args[:2]
        reach = max(image.shape[2:]) * math.sqrt(image.shape[1])
        return outputs[-1], reach * typical(cotangent) * typical(image)
    return None


def _shifts(name: str, output: torch.Tensor, mean: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """The size of what a fused norm subtracts from each element. A kernel rounds that on its own."""
    shifts = (mean * scale).abs().nan_to_num(0, 0, 0)
    if name == "native_layer_norm":
        return shifts
    if name == "native_group_norm":
        shifts = shifts.repeat_interleave(output.shape[1] // shifts.shape[1], 1)
    return shifts.reshape(-1, output.shape[1], *[1] * (output.ndim - 2))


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
    if name.startswith("grid_sampler") and name.endswith("backward"):
        return math.prod(args[0].shape[2:]), 0
    if name == "embedding_dense_backward":
        return args[1].numel(), 0
    if name in ("index_add", "scatter_add", "index_put", "_index_put_impl"):
        source = 2 if "put" in name else 3
        return args[source].numel() / result.numel(), source
    return 1, None
