"""How each operation rounds, by its name in ATen, NumPy or JAX. Any that is not listed rounds once."""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

from harness.oracles.op_log import ALLOCATING, MOVING

Rule = Literal[
    "exact", "sum", "scan", "product", "contraction", "scatter", "factorization", "transform", "once"
]

_NAMES: dict[Rule, str] = {
    "exact": """neg negative positive conjugate _conj_physical conj_physical abs absolute fabs sign copysign
        heaviside floor ceil trunc round rint relu threshold threshold_backward hardtanh hardtanh_backward
        clip clamp clamp_min clamp_max maximum minimum fmax fmin amax amin aminmax max min sort topk
        kthvalue median nanmedian mode cummax cummin max_pool2d_with_indices max_pool3d_with_indices
        adaptive_max_pool2d adaptive_max_pool3d slice_backward select_backward diagonal_backward resize set
        eye nan_to_num complex""",
    "sum": """sum nansum mean nanmean var std var_mean std_mean norm linalg_vector_norm prod trace logsumexp
        bincount""",
    "scan": "cumsum cumprod logcumsumexp _softmax _log_softmax _safe_softmax",
    "product": "matmul vecdot mm bmm mv addmm baddbmm addmv addbmm",
    "contraction": "einsum tensordot dot vdot inner convolve correlate",
    "scatter": "index_add scatter_add index_put _index_put_impl",
    "factorization": """svd svdvals eigh eigvalsh qr solve inv pinv det slogdet lu_solve triangular_solve
        geqrf ormqr""",
    "transform": "fftn ifftn rfftn irfftn _fft_c2c _fft_r2c _fft_c2r",
}
_RULES: dict[str, Rule] = {name: rule for rule, names in _NAMES.items() for name in names.split()}
# For the primitives that NumPy does not run. Some of these names mean another op in ATen.
_JAX_NAMES: dict[Rule, str] = {
    "exact": """gather scatter scatter-max scatter-min sort top_k cummax cummin round reduce_window_max
        reduce_window_min select_and_gather_add bitcast_convert_type nextafter reduce_precision complex
        device_put tile stack unstack optimization_barrier""",
    "factorization": "cholesky eig eigh lu qr geqrf householder_product svd triangular_solve",
}
JAX_RULES = {name: rule for rule, names in _JAX_NAMES.items() for name in names.split()}
# Unlike a ufunc, a function of NumPy's only moves data unless it has a rule or is one of these.
NUMPY_ARITHMETIC = frozenset("outer kron cross diff sinc interp angle i0 polyval trapezoid".split())
FUSED_NORMS = ("native_layer_norm", "native_group_norm", "native_batch_norm")
# Fused kernels in which terms cancel, or that only a GPU has. Decomposed, each of their terms is rounded.
DECOMPOSED = frozenset(
    """native_layer_norm_backward native_group_norm_backward native_batch_norm_backward
    _softmax_backward_data _log_softmax_backward_data gelu_backward silu_backward mish_backward
    glu_backward softplus_backward log_sigmoid_backward elu_backward _fused_rms_norm_backward
    _fused_rms_norm""".split()
)
_FACTORIZING = re.compile(r"_?linalg_(?!vector_norm|cross|check)|cholesky")
# Their terms are not summed as they stand, so errors laid on them would mean something else.
_NOT_LINEAR = frozenset("prod cumprod logcumsumexp _softmax _log_softmax _safe_softmax".split())
# These have no kink, and move no number out of torch's sight. An op that is left out only costs time.
SMOOTH = frozenset(
    """add sub rsub mul div neg reciprocal pow sqrt rsqrt exp expm1 log log1p sin cos tanh erf sigmoid silu
    gelu tanh_backward sigmoid_backward sum mean var var_mean cumsum logsumexp _softmax _log_softmax
    _safe_softmax mm bmm mv dot addmm baddbmm addcmul convolution convolution_backward native_layer_norm
    native_group_norm nll_loss_forward nll_loss_backward clone copy _to_copy _unsafe_view cat stack
    index index_select gather embedding embedding_dense_backward index_add index_put scatter_add flip
    roll repeat where masked_fill tril triu constant_pad_nd slice_backward select_backward fill zero
    zeros_like new_zeros ones_like""".split()
)


@cache
def rule_of(name: str) -> Rule:
    if name in _RULES:
        return _RULES[name]
    if name in MOVING or name in ALLOCATING:
        return "exact"
    return "factorization" if _FACTORIZING.match(name) else "once"


def terms_of(name: str, args: Sequence[Any], result: Any) -> tuple[float, int | None]:
    """How many terms each element of the result sums, and the position of an operand that holds them."""
    rule, count = rule_of(name), _count(result)
    held: int | None = None if name in _NOT_LINEAR else 0
    if rule == "sum":
        return max(map(_count, args)) / count, held if name != "bincount" else None
    if rule == "scan":
        axis = args[1] if len(args) > 1 and isinstance(args[1], int) and result.ndim > 1 else None
        return max(result.shape, default=1) if axis is None else result.shape[axis], held
    if rule == "product":
        left = int(name.startswith(("add", "badd")))
        # Either operand holds every term, and the smaller is cheaper to change.
        return args[left].shape[-1], min(left, left + 1, key=lambda at: _count(args[at]))
    if rule == "contraction":
        first, *others = (at for at, arg in enumerate(args) if hasattr(arg, "shape"))
        terms = _count(args[first]) / count
        return math.sqrt(terms * _count(args[others[0]])) if others else terms, first
    if rule == "scatter":
        source = 2 if "put" in name else 3
        return _count(args[source]) / count, source
    if rule == "transform":
        axes = args[1] if name.startswith("_") else args[2] if len(args) > 2 else None
        axes = range(result.ndim) if axes is None else axes
        return math.prod(max(args[0].shape[axis], result.shape[axis]) for axis in axes), 0
    if name == "convolution":
        weight, transposed, groups = args[1].shape, args[6], args[8]
        return math.prod(weight[2:]) * (weight[0] // groups if transposed else weight[1]), 0
    if name == "convolution_backward":
        channels = max(args[0].shape[1], 1)
        return max(_count(args[0]) / channels, math.prod(args[2].shape[2:]) * channels), 0
    if name.startswith("grid_sampler") and name.endswith("backward"):
        return math.prod(args[0].shape[2:]), 0
    if name == "embedding_dense_backward" or name.startswith("_embedding_bag"):
        return _count(args[1]), 0
    return 1, None


def terms_of_equation(equation: Any, operands: Sequence[Any]) -> tuple[float, int]:
    """As `terms_of`, for an equation of a jaxpr."""
    params, size = equation.params, max(equation.outvars[0].aval.size, 1)
    match equation.primitive.name:
        case "conv_general_dilated":
            features = operands[1].shape[params["dimension_numbers"].rhs_spec[0]]
            return operands[1].size / max(features, 1), 0
        case "fft":
            return math.prod(params["fft_lengths"]), 0
        case "reduce_window_sum":
            return math.prod(params["window_dimensions"]), 0
        case "scatter-add":
            return operands[2].size / size, 2
    return 1, 0


def _count(value: Any) -> int:
    return math.prod(getattr(value, "shape", ()))
