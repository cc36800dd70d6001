"""A dispatch mode that gives a float64 run the rounding errors that a kernel would have."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from harness import torch_private
from harness.backends.device_array import in_place
from harness.backends.torch_arrays import to_tensor
from harness.backends.torch_sparse import entries, is_sparse
from harness.model import allowances
from harness.model.dtypes import FLOAT32_ROUNDOFF, Array
from harness.oracles.op_log import ALLOCATING, WIDER, is_inexact, op_name, tensors_in
from harness.oracles.rounding.equal_terms import (
    LEAST_REPEATS,
    drift_of_equal_terms,
    finite_sizes,
    relative_drift,
)
from harness.oracles.rounding.native_dtypes import Keys, Native, is_cast
from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.precision import error_of
from harness.oracles.rounding.rules import DECOMPOSED, FUSED_NORMS, SMOOTH, rule_of, terms_of
from harness.torch_private import Mode, coo_parts, memory_of

# A float's bits, and numbers from outside torch.
_OPAQUE_VIEWS = {torch.ops.aten.view.dtype, torch.ops.aten.lift_fresh.default}
# Among the ops on sparse and nested tensors, those that add up a row or more.
_SUMMING = re.compile(r"mm|mv|matmul|linear|sum|softmax")


class _Origin(NamedTuple):
    # The roundoff of the narrowest input that a tensor depends on; zero if it depends on none.
    narrowest_input: float = 0.0
    # Its roundoff when the reference runs in its own dtypes.
    native: float = 0.0


class Rounding(Mode):
    """Gives every computed result the error that a kernel's would have."""

    def __init__(self, noise: Noise) -> None:
        super().__init__()
        self._noise, noise.smooth = noise, True
        self._origins: dict[int, _Origin] = {}
        self._keys = Keys()
        self._passes = 0

    def starting_from(self, given: Sequence[torch.Tensor | None]) -> "Rounding":
        """`given` holds the inputs before the forward, and the cotangents before a backward."""
        self._passes += 1
        if (native := self._noise.native) is not None:
            if self._passes == 1:
                origins = list(map(_Origin, native.given, (own.roundoff for own in native.inputs)))
            else:
                origins = [_Origin(roundoff, roundoff) for roundoff in native.cotangents]
            self._origins |= {memory_of(t): origin for t, origin in zip(given, origins) if t is not None}
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, noise = kwargs or {}, op_name(func), self._noise
        irregular = [tensor for tensor in tensors_in(args) if tensor.is_nested or is_sparse(tensor)]
        if any(tensor.layout == torch.jagged for tensor in irregular):
            # Its class then runs plain ops, which come back here.
            return NotImplemented
        if getattr(func, "is_view", True):
            noise.smooth &= hasattr(func, "is_view") and func not in _OPAQUE_VIEWS
            return func(*args, **kwargs)
        if irregular:
            return self._of_entries(func(*args, **kwargs), name, args)
        if name in DECOMPOSED and func in torch_private.decomposition_table:
            with self:
                return torch_private.decomposition_table[func](*args, **kwargs)
        noise.smooth = noise.smooth and _is_smooth(name, args, kwargs)
        pure = not torch_private.schema_of(func).is_mutable
        if rule_of(name) == "factorization" and pure:
            result = func(self._as_a_whole(args[0]), *args[1:], **kwargs)
            result = torch_private.tree_map_only(torch.Tensor, self._as_a_whole, result)
            self._trace(name, args, _floating(result))
            return result
        return self._rounded(partial(func, **kwargs), name, args, pure)

    def _of_entries(self, result: Any, name: str, args: Any) -> Any:
        """For an op on sparse or nested tensors. A sum has as many terms as the longest row has entries."""
        noise, outputs = self._noise, _floating(result)
        origin, noise.smooth = self._trace(name, args, outputs, keyed=False)[0], False
        given = {_entries(tensor).data_ptr() for tensor in tensors_in(args)}
        terms = max(map(_longest_row, tensors_in(args))) if _SUMMING.search(name) else 1
        roundoff = noise.held_in(origin.narrowest_input, origin.native)
        for values in map(_entries, outputs) if rule_of(name) != "exact" else ():
            if values.data_ptr() not in given and values.dtype in WIDER.values() and 0 not in values.stride():
                _change(values, lambda array: noise.stored(array, terms, 0.0, roundoff, in_place=True))
        return result

    def _rounded(self, op: Callable[..., Any], name: str, given: Any, pure: bool) -> Any:
        noise, args = self._noise, given
        if name.startswith("grid_sampler") and noise.grants(allowances.COORDINATES):
            # A coordinate is rounded once it is counted from the edge, not from the centre.
            at = 2 if name.endswith("backward") else 1
            args = (*args[:at], self._blurred(args[at], noise.accumulator), *args[at + 1 :])
        # With one dtype throughout, a product's errors are known beforehand, and it need not be run twice.
        is_product = rule_of(name) == "product" and all(map(torch.numel, tensors_in(args)))
        if ahead := is_product and pure and noise.native is None:
            args = self._with_summand(args, *terms_of(name, args, None), noise.roundoff) or args
        outputs = _floating(result := op(*args))
        origin, native = self._trace(name, given, outputs)
        if (roundoff := self._roundoff_of(name, args, outputs, origin, native)) is None:
            return result
        terms, summed = terms_of(name, args, outputs[0])
        if pure and not ahead and (changed := self._with_summand(args, terms, summed, roundoff)):
            outputs = _floating(result := op(*changed))
            self._origins.update((memory_of(output), origin) for output in outputs)
        extra = self._inside_fused_kernel(name, args, outputs, roundoff)
        for output in outputs:
            if output.layout == torch.strided and output.dtype in WIDER.values() and 0 not in output.stride():
                _change(output, lambda array: noise.stored(array, terms, extra, roundoff, in_place=True))
        return result

    def _roundoff_of(
        self, name: str, args: Any, outputs: list[torch.Tensor], origin: _Origin, native: Native | None
    ) -> float | None:
        """What a kernel may hold the outputs in. None if they are exact."""
        # An integer may not fit the floating dtype that it is cast to.
        exact = rule_of(name) == "exact" and not (name == "_to_copy" and not is_inexact(args[0]))
        if not (outputs and outputs[0].numel()) or (exact and not (native and native.narrowed)):
            return None
        # A mask or a table of small whole numbers loses nothing in a narrow dtype.
        if native and not origin.narrowest_input and _fits(outputs[0], native):
            return None
        return self._noise.held_in(origin.narrowest_input, origin.native)

    def _with_summand(self, args: Any, terms: float, summed: int | None, roundoff: float) -> Any:
        """The arguments of a long sum, with the errors of its partial sums. None if it is no such sum."""
        if summed is None or not is_inexact(args[summed]) or not self._noise.is_long(terms, roundoff):
            return None
        operand = _changed(args[summed], lambda array: self._noise.summand(array, terms))
        return (*args[:summed], operand, *args[summed + 1 :])

    def _trace(
        self, name: str, args: Any, outputs: Sequence[torch.Tensor], keyed: bool = True
    ) -> tuple[_Origin, Native | None]:
        """What the outputs depend on. In a backward, they are as narrow as their narrowest operand."""
        dtypes = self._noise.native
        if dtypes is None or not outputs:
            return _Origin(self._noise.precision.roundoff), None
        operands = () if name in ALLOCATING else filter(is_inexact, tensors_in(args))
        origins = [self._origins.get(memory_of(operand), _Origin()) for operand in operands]
        origin, native = _Origin(*map(max, zip(_Origin(), _Origin(), *origins))), None
        if keyed and self._passes == 1 and not is_cast(name, args):
            native = dtypes.results.get(self._keys.next(name, outputs[0]))
            origin = origin._replace(native=native.roundoff) if native else origin
        self._origins.update((memory_of(output), origin) for output in outputs)
        return origin, native

    def _inside_fused_kernel(self, name: str, args: Any, outputs: list[torch.Tensor], roundoff: float) -> Any:
        """Adds the absolute errors of steps that torch does not show, and gives their relative one."""
        noise = self._noise
        if name in ("_softmax", "_safe_softmax"):
            return noise.rebuilt_softmax(in_place(args[0].amax(args[1], keepdim=True)))
        if name == "_log_softmax":
            # Even where it is exactly 0, as for a single class, a logit and the logsumexp have cancelled.
            error = noise.rebuilt_softmax(in_place(args[0].amax(args[1], keepdim=True)))
            outputs[0].copy_(self._blurred(outputs[0], error))
        if name == "_ctc_loss_backward" and noise.grants(allowances.LOGSUMEXP):
            # Each probability is rebuilt from sums of logarithms, which are as large as the whole loss.
            cotangent, steps, loss = args[0], len(args[1]), args[5]
            error = finite_sizes(cotangent * loss)[:, None] * max(noise.summing(steps), noise.accumulator)
            outputs[0].copy_(self._blurred(outputs[0], in_place(error)))
        if (cancelling := _cancelling_terms(name, args, outputs)) and noise.grants(allowances.COORDINATES):
            output, size = cancelling
            output.copy_(self._blurred(output, size * noise.accumulator))
        if (drift := drift_of_equal_terms(noise, name, args, outputs[-1], roundoff)) is not None:
            outputs[-1].copy_(self._blurred(outputs[-1], drift))
        gives_its_mean = name in FUSED_NORMS and len(outputs) == 3 and outputs[1].numel()
        if gives_its_mean and noise.grants(allowances.FUSED_NORM):
            error = in_place(_shifts(name, *outputs)) * error_of(roundoff)
            outputs[0].copy_(self._blurred(outputs[0], error))
        if name == "native_batch_norm" and args[5]:
            self._in_batch_statistics(args, outputs, roundoff)
        return 0.0

    def _in_batch_statistics(self, args: Any, outputs: list[torch.Tensor], roundoff: float) -> None:
        """A batch's mean and variance are long sums. The error of each is shared by a whole channel."""
        noise, (x, weight, _, running_mean, running_var, _, momentum) = self._noise, args[:7]
        rows = x.transpose(0, 1).flatten(1)
        if not noise.is_long(terms := rows.shape[1], min(roundoff, FLOAT32_ROUNDOFF)):
            return
        # The zeros behind a dropout or a ReLU all add the same term to the variance.
        zeros = int((rows == 0).sum(1).max())
        steps = zeros if zeros >= LEAST_REPEATS else 0
        share = noise.summing(terms) + relative_drift(noise, steps, roundoff)
        output, mean, scale = outputs
        zero, shape = torch.zeros_like(mean), (-1, *[1] * (x.ndim - 2))
        shift = self._blurred(zero, in_place(share * finite_sizes(rows).mean(1)))
        stretch = self._blurred(zero, share / 2)
        gain = scale if weight is None else scale * weight
        output += ((x - mean.view(shape)) * stretch.view(shape) - shift.view(shape)) * gain.view(shape)
        if running_mean is not None:
            running_mean += momentum * shift
            running_var -= 2 * momentum * stretch * rows.var(1)
        mean += shift
        scale *= 1 + stretch

    def _blurred(self, tensor: torch.Tensor, error: Any) -> torch.Tensor:
        return _changed(tensor, lambda array: self._noise.absolute(array, error))

    def _as_a_whole(self, tensor: torch.Tensor) -> torch.Tensor:
        return _changed(tensor, self._noise.as_a_whole) if is_inexact(tensor) and tensor.numel() else tensor


def _floating(result: Any) -> list[torch.Tensor]:
    return list(filter(is_inexact, tensors_in(result)))


def _entries(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_sparse:
        return coo_parts(tensor)[1]
    return tensor.values() if tensor.is_nested or is_sparse(tensor) else tensor


def _longest_row(tensor: torch.Tensor) -> int:
    """Or column. A dense operand counts with its shorter side, as a sampled product sums over that."""
    if tensor.is_nested:
        return max((max(part.shape, default=1) for part in tensor.unbind()), default=1)
    if not is_sparse(tensor):
        return min(tensor.shape[-2:], default=1)
    rows = entries(tensor)[0]
    return max((int(row.unique(return_counts=True)[1].max()) for row in rows if len(row)), default=1)


def _is_smooth(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a small change of the floating operands can only change the result a little."""
    # A blank tensor may be for a kernel that torch does not see.
    if "empty" in name:
        return False
    if not any(map(is_inexact, tensors_in(args))):
        return True
    target = args[0].dtype if name == "copy" else kwargs.get("dtype")
    return name in SMOOTH and target in (None, *WIDER.values()) and not kwargs.get("rounding_mode")


def _changed(tensor: torch.Tensor, change: Callable[[Array], Array]) -> torch.Tensor:
    """A new tensor, with the old one's order of strides, on which LAPACK's callers rely."""
    array = change(in_place(tensor))
    changed = to_tensor(array.astype(array.dtype, order="C", copy=False), str(tensor.device))
    return changed if tensor.is_contiguous() else torch.empty_like(tensor).copy_(changed)


def _change(tensor: torch.Tensor, overwrite: Callable[[Array], Array]) -> None:
    # Forward mode and some backward formulas hand on a zero that has no memory.
    if not tensor.data_ptr():
        return
    array = overwrite(in_place(tensor))
    if tensor.is_conj() or tensor.is_neg():
        tensor.copy_(to_tensor(array, str(tensor.device)))


def _fits(tensor: torch.Tensor, native: Native) -> bool:
    dtype = native.narrowed or native.dtype
    return dtype in WIDER and bool((tensor.to(dtype) == tensor).all())


def _cancelling_terms(name: str, args: Any, outputs: list[torch.Tensor]) -> tuple[torch.Tensor, Any] | None:
    """An output of a fused kernel that keeps the rounding of larger terms, and the size of those."""
    if "upsample" in name and "nearest" not in name:
        return outputs[0], max(*args[0].shape[2:], *outputs[0].shape[2:]) * _mean_size(outputs[0])
    if name.startswith("grid_sampler") and name.endswith("backward"):
        cotangent, image = args[:2]
        reach = max(image.shape[2:]) * math.sqrt(image.shape[1])
        return outputs[-1], reach * _mean_size(cotangent) * _mean_size(image)
    return None


def _mean_size(tensor: torch.Tensor) -> float:
    return float(finite_sizes(tensor).mean())


def _shifts(name: str, output: torch.Tensor, mean: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """The size of what a fused norm subtracts from each element. A kernel rounds that on its own."""
    shifts = finite_sizes(mean * scale)
    if name == "native_layer_norm":
        return shifts
    if name == "native_group_norm":
        shifts = shifts.repeat_interleave(output.shape[1] // shifts.shape[1], 1)
    return shifts.reshape(-1, output.shape[1], *[1] * (output.ndim - 2))
